"""Real brax. Its physics compiles slowly, so what can be is checked by tracing alone."""

import base64
import json
import re
import zlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, assert_close, assert_slopes, train


@pytest.fixture(scope="module")
def brax():
    import brax.envs

    with jax.numpy_rank_promotion("allow"):
        yield brax


def reacher(**settings):
    return rl.BraxEnv("reacher", backend="spring", **settings)


def pole(**settings):
    return rl.BraxEnv("inverted_pendulum", backend="spring", **settings)


def test_the_contract_holds():
    rl.check_env(pole(), steps=30)
    assert rl.stack([pole(max_steps=5), pole(max_steps=6)]).max_steps.tolist() == [5, 6]


@pytest.mark.slow
def test_episodes_are_those_of_brax_with_their_ends_apart(brax):
    @jax.jit
    @jax.vmap
    def play(max_steps):
        env = pole(max_steps=max_steps)
        return rl.rollout(rl.OpenLoop([[1.0]]), env, steps=30, key=KEY)[0]

    falls, cut = (rl.member(play(jnp.array([1000, 2])), i) for i in range(2))
    assert cut.truncated.tolist() == [False, True] * 15 and not cut.terminated.any()
    assert len(np.unique(cut.obs[::2, 0])) == 15
    fallen = np.abs(falls.next_obs[:, 1]) > 0.2
    assert fallen.sum() > 1 and (falls.terminated == fallen).all() and not falls.truncated.any()
    assert np.abs(falls.obs[1:][fallen[:-1]]).max() < 0.02

    raw = brax.envs.get_environment("inverted_pendulum", backend="spring")
    state, obs = pole().reset(key=KEY)
    assert_close(obs, jax.jit(raw.reset)(KEY).obs)
    step = pole().step(state, jnp.ones(1), key=KEY)[1]
    assert_close(step.obs, jax.jit(raw.step)(state[0], jnp.ones(1)).obs)


@pytest.mark.slow
def test_reacher_gradients_agree_with_finite_differences():
    def total(weights, actions, gear, speed):
        env = reacher(params={"actuator.gear": gear})
        (state, steps), obs = env.reset(key=KEY)
        physics = state.pipeline_state
        physics = physics.replace(xd_i=physics.xd_i.replace(vel=physics.xd_i.vel + speed))
        carry = rl.Carry((state.replace(pipeline_state=physics), steps), obs)
        steps, _ = rl.rollout(
            lambda obs, key: weights @ obs + actions, env, carry, steps=6, key=KEY
        )
        return steps.next_obs[:, -3:-1].sum() + steps.reward.sum()

    point = jnp.full((2, 11), 0.02), jnp.array([0.1, -0.2]), jnp.array([25.0, 20.0]), 0.1
    assert_slopes(total, *point, step=2e-2, tolerance=0.03)


@pytest.mark.slow
def test_gradients_that_do_not_exist_are_errors():
    def gradient(env):
        def total(action):
            return env.step(env.reset(key=KEY)[0], action, key=KEY)[1].reward

        return jax.eval_shape(jax.grad(total), jnp.zeros(env.action_space.shape))

    with pytest.raises(TypeError, match="reward is a constant"):
        gradient(pole())
    with pytest.raises(RuntimeError, match="mjx back end"):
        gradient(rl.BraxEnv("reacher", backend="mjx"))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["generalized", "positional"])
def test_other_back_ends_start_and_can_be_planned_on(backend):
    env = rl.BraxEnv("reacher", backend=backend)
    policy = rl.MPC(rl.CEM(env.action_space, horizon=3, num_samples=4, num_elites=2), env)
    steps, _ = jax.eval_shape(lambda: rl.rollout(policy, rl.ObserveState(env), steps=2, key=KEY))
    assert steps.action.shape == (2, 2) and env.system.num_links() == 3


def test_a_task_that_writes_into_its_state():
    env = rl.BraxEnv("ant", backend="spring")
    policy = rl.OpenLoop(jnp.zeros((1, 8)))
    steps, _ = jax.eval_shape(lambda: rl.rollout(policy, env, steps=2, key=KEY))
    assert steps.next_obs.shape == (2, 27)


@pytest.mark.parametrize("name", ["sac", "td3", "pets", "muzero", "shac"])
@pytest.mark.slow
def test_continuous_agents_trace_a_step(name):
    def step():
        return getattr(rl.presets, name)(reacher(), hidden=(4,), key=KEY).step()[1]

    assert "loss" in (metrics := jax.eval_shape(step).metrics) or "grad_norm" in metrics


@pytest.mark.slow
def test_a_population_of_physical_parameters_trains(optimized):
    @eqx.filter_jit
    @eqx.filter_vmap
    def make(gravity):
        env = pole(params={"gravity": jnp.array([0, 0, -1]) * gravity})
        return rl.presets.ppo(env, hidden=(16,), learning_rate=3e-3, num_envs=16, key=KEY)

    _, history = train(make(jnp.array([9.81, 30.0])), 25_000, records=10)
    first, last = history.episode_return[:, [0, -1]].T
    assert (last > 3 * first).all() and first[0] > first[1]  # One key: only gravity differs.


def test_a_users_own_instance(brax):
    class Doubled(brax.envs.Wrapper):
        def step(self, state, action):
            return self.env.step(state, 2 * action)

    raw = brax.envs.get_environment("inverted_pendulum", backend="spring")
    env = rl.BraxEnv(Doubled(raw), params={"actuator.gear": [50]})
    assert env.system.actuator.gear == 50 and raw.sys.actuator.gear == 100
    state, _ = pole().reset(key=KEY)
    ours, theirs = (x.step(state, jnp.array([0.3]), key=KEY)[1] for x in (env, pole()))
    assert_close(ours, theirs)
    with pytest.raises(ValueError, match=r"AutoResetWrapper .* Pass `env\.unwrapped`"):
        rl.BraxEnv(Doubled(brax.envs.training.AutoResetWrapper(raw)))
    with pytest.raises(ValueError, match="go with a name"):
        rl.BraxEnv(raw, backend="spring")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Reacher-v4", {}, "Did you mean 'reacher'"),
        ("reacher", {"backend": "springs"}, "Did you mean 'spring'"),
        ("reacher", {"params": {"gravty": 1}}, "Did you mean 'gravity'"),
        ("reacher", {"params": {"gravity": -9.8}}, r"shape \(\), but \(3,\)"),
        ("reacher", {"options": {"gravity": 1}}, "go in `params`"),
        ("reacher", {"max_steps": 0}, "at least 1"),
        (3, {}, "a name or a `brax.envs.Env`"),
    ],
)
def test_bad_arguments_are_named(name, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rl.BraxEnv(name, **settings)


@pytest.mark.slow
def test_an_episode_is_rendered_for_the_viewer(tmp_path):
    policy, env = rl.OpenLoop([[0.0]]), rl.TimeLimit(pole(), 4)
    rl.render(policy, env, tmp_path / "pole.html", key=KEY, max_steps=6)
    packed = max(re.findall(r'"([\w+/=]+)"', (tmp_path / "pole.html").read_text()), key=len)
    scene = json.loads(zlib.decompress(base64.b64decode(packed)))
    assert len(scene["states"]["x"]) == 4 and scene["opt"]["timestep"] == pytest.approx(0.02)
    with pytest.raises(ValueError, match=r"\.html"):
        rl.render(policy, env, tmp_path / "pole.gif", key=KEY, max_steps=6)
