"""Environments are called from inside the compiled loop, and cannot tell."""

import itertools
import signal
import threading
import time

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.backend._kernels import tracing_for
from eqx_rl.backend._layout import Layout
from eqx_rl.host import _pools
from eqx_rl.host._channel import Channel, call_host
from eqx_rl.host._objects import is_plain
from eqx_rl.host._session import HostSource
from eqx_rl.training._plan import ChunkSize

from ..helpers import KEY, QUICK, assert_close, assert_same, keys, run_code, train
from .test_gymnasium import SMALL, Counting


def with_hook(hook):
    """Environments that call `hook()` at each step."""

    class Hooked(Counting):
        def step(self, action):
            hook()
            return super().step(action)

    return rl.GymnasiumEnv(Hooked, num_envs=2)


def population(env):
    return eqx.filter_jit(eqx.filter_vmap(lambda key: rl.presets.dqn(env, **SMALL, key=key)))(
        keys(3)
    )


def test_all_steps_are_on_the_callers_thread_and_may_use_jax():
    """An OpenGL context belongs to the thread that made it."""
    threads, square = set(), jax.jit(lambda x: (x @ x).sum())

    def hook():
        threads.add(threading.get_ident())
        assert square(jnp.ones((256, 256))) == 256**3

    env = with_hook(hook)
    runs, _ = train(population(env), 40)
    rl.evaluate(runs.agent, env, episodes=1, key=KEY)
    assert threads == {threading.get_ident()}


def test_only_a_librarys_own_task_may_leave_the_callers_thread():
    def cartpole(**options):
        return gym.make("CartPole-v1", **options)

    patched = cartpole()
    patched.unwrapped.step = lambda action: None
    assert is_plain(cartpole()) and is_plain(gym.make_vec("FrozenLake-v1", 2, "sync"))
    assert is_plain(gym.wrappers.NormalizeReward(cartpole()))
    assert not is_plain(cartpole(render_mode="rgb_array"))
    assert not is_plain(gym.wrappers.TransformReward(cartpole(), lambda reward: reward))
    assert not is_plain(gym.vector.SyncVectorEnv([cartpole, lambda: patched]))
    assert not is_plain(Counting())


def test_only_a_librarys_task_by_its_name_gets_every_device():
    def devices(env):
        return len(HostSource(1).layout(env, (jax.device_count(),), 1).devices)

    assert devices(rl.GymnasiumEnv("CartPole-v1", num_envs=2)) == jax.device_count()
    assert devices(rl.GymnasiumEnv(Counting)) < jax.device_count()


def test_a_librarys_task_trains_alike_on_any_thread(monkeypatch):
    def trained():
        return train(population(rl.GymnasiumEnv("CartPole-v1", num_envs=2)), 80)

    in_place, history = trained()
    monkeypatch.setattr(_pools, "is_plain", lambda env: False)
    handed_over, expected = trained()
    assert_same(in_place, handed_over)
    assert_same(history.episodes, expected.episodes)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_all_members_stop_at_the_last_whole_step(kind, in_place, monkeypatch, terminal):
    monkeypatch.setattr(_pools, "is_plain", lambda env: in_place)
    # Three members on two devices, so that one stands twice.
    monkeypatch.setattr(HostSource, "layout", lambda self, env, *how: Layout.of(*how))
    calls = iter(range(10**6))

    def hook():
        if next(calls) == 6 * 12 + 5:  # In the last member's environment, at the 13th step.
            if kind is KeyboardInterrupt and not in_place:
                # The second one does not wait for the chunk's end.
                signal.raise_signal(signal.SIGINT)
                signal.raise_signal(signal.SIGINT)
            raise kind

    with pytest.raises(kind) as caught:
        train(population(with_hook(hook)), 400, donate=True, records=1)
    expected, history = train(population(with_hook(lambda: None)), 24, records=1)
    assert caught.value.run.steps.tolist() == [24] * 3
    assert_same(caught.value.run.agent, expected.agent)
    assert_same(caught.value.run.buffer, expected.buffer)
    assert_same(caught.value.history.episodes, history.episodes)


@pytest.mark.parametrize("members", [None, 3])
def test_a_second_ctrl_c_stops_a_loop_that_is_answered_in_place(members, monkeypatch, terminal):
    monkeypatch.setattr(_pools, "is_plain", lambda env: True)
    monkeypatch.setattr(ChunkSize, "next", lambda self, done, limit: limit - done)
    calls = itertools.count()

    def hook():
        if next(calls) in (100, 110):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)

    env = with_hook(hook)
    run = population(env) if members else rl.presets.dqn(env, **SMALL, key=KEY)
    with pytest.raises(KeyboardInterrupt) as caught:
        train(run, 10_000, records=1)
    # The step under way is finished, and all members have it.
    made = next(calls)
    assert made < 1_000 and (caught.value.run.steps == made // (members or 1)).all()


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_both_forms_of_a_call_bring_each_member_its_own_answer(platform, shape, in_place):
    layout = Layout.of(shape)
    given = np.arange(layout.members, dtype=np.float32).reshape(shape)

    def ask(member):
        address, x = member
        return call_host(address, "plus", x, jax.ShapeDtypeStruct((), jnp.float32))

    with tracing_for(platform):
        channel = Channel(layout, on_any_thread=in_place)
        placed = layout.place((channel.addresses(), given), consume=False)
        program = eqx.filter_jit(lambda placed: layout.map(ask, placed)).lower(placed).compile()
        result, error = channel.serve(program, (placed,), {"plus": lambda x: [x[0] + x[0].sum()]})
    assert error is None and np.array_equal(layout.to_host(result), given + given.sum())


@pytest.mark.slow
def test_devices_can_share_the_work_of_one_member():
    def trained(**how):
        env = rl.GymnasiumEnv("CartPole-v1", num_envs=2)
        run = rl.presets.ppo(env, hidden=(4,), horizon=8, num_minibatches=2, key=KEY)
        return train(run, 32, **how)[0].agent

    assert_close(trained(data_devices=2), trained())


@pytest.mark.slow
def test_an_environment_that_uses_jax_is_refused_where_it_would_wait_for_ever():
    env = with_hook(lambda: jnp.ones(()) + 1)
    run = rl.presets.pqn(env, hidden=(), horizon=2, num_minibatches=1, normalize=False, key=KEY)
    with pytest.raises(ValueError, match="leaves it no CPU device"):
        train(run, 4, data_devices=jax.device_count())


def test_a_channel_waits_for_the_devices_of_its_own_process_alone(monkeypatch):
    layout = Layout.of((), 2)
    monkeypatch.setattr(jax, "local_devices", lambda: layout.devices[:1])
    assert Channel(layout)._callers == 1


@pytest.mark.slow
def test_a_program_ends_although_it_leaves_its_workers_open():
    code = """
        import faulthandler, jax, equinox as eqx, eqx_rl as rl
        faulthandler.dump_traceback_later(200, exit=True)
        env = rl.GymnasiumEnv("CartPole-v1", vectorization="async")
        make = eqx.filter_vmap(lambda key: rl.presets.pqn(env, hidden=(), horizon=2, key=key))
        rl.train(eqx.filter_jit(make)(jax.random.split(jax.random.key(0))), 2, progress=False)
    """
    run_code(code, **QUICK)
