"""Environments are called from inside the compiled loop, and cannot tell."""

import signal
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.backend._kernels import tracing_for
from eqx_rl.backend._layout import Layout
from eqx_rl.host._channel import Channel, call_host
from eqx_rl.host._session import HostSource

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


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_all_members_stop_at_the_last_whole_step(kind, monkeypatch):
    # Three members on two devices, so that one stands twice.
    monkeypatch.setattr(HostSource, "layout", lambda self, shape, data: Layout.of(shape, data))
    calls = iter(range(10**6))

    def hook():
        if next(calls) == 6 * 12 + 5:  # In the last member's environment, at the 13th step.
            if kind is KeyboardInterrupt:  # The second one does not wait for the chunk's end.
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


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_both_forms_of_a_call_bring_each_member_its_own_answer(platform, shape):
    layout = Layout.of(shape)
    given = np.arange(layout.members, dtype=np.float32).reshape(shape)

    def ask(member):
        address, x = member
        return call_host(address, "plus", x, jax.ShapeDtypeStruct((), jnp.float32))

    with tracing_for(platform):
        channel = Channel(layout)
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
