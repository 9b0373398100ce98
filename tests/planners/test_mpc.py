import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, Count, assert_close, assert_same, differ, keys, train

SMALL = {"horizon": 20, "num_samples": 32, "num_iterations": 2}


@pytest.fixture(scope="module")
def pendulum():
    return rl.GymnaxEnv("Pendulum-v1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"), [(rl.CEM, {"num_elites": 6}), (rl.iCEM, {}), (rl.MPPI, {})]
)
def test_mpc_swings_the_pendulum_up(pendulum, kind, settings):
    policy = rl.MPC(kind(pendulum.action_space, **SMALL, **settings), pendulum)
    returns = rl.evaluate(policy, rl.ObserveState(pendulum), episodes=8, key=KEY)
    assert returns.mean() > -350  # Random gets -1200.


@pytest.mark.slow
def test_mpc_balances_with_discrete_actions():
    env = rl.GymnaxEnv("CartPole-v1", params={"max_steps_in_episode": 100})
    policy = rl.MPC(rl.CEM(env.action_space, horizon=25, num_samples=64, num_elites=8), env)
    rl.check_env(rl.ObserveState(env), steps=5)
    assert rl.evaluate(policy, rl.ObserveState(env), episodes=4, key=KEY).tolist() == [100] * 4


def test_the_plan_is_kept_within_an_episode_and_forgotten_at_a_reset(pendulum):
    env = rl.TimeLimit(pendulum, 2)
    policy = rl.MPC(rl.iCEM(env.action_space, **SMALL), env)
    step = eqx.filter_jit(rl.rollout)
    _, carry = step(policy, rl.ObserveState(env), steps=1, key=KEY)
    assert differ(carry.memory, policy.planner.init())
    _, carry = step(policy, rl.ObserveState(env), carry, steps=1, key=KEY)
    assert_same(carry.memory, policy.planner.init())


def test_mpc_maps_over_states_and_planners_and_new_models_cause_no_trace():
    traces = []

    def make(gravity, temperature):
        env = rl.GymnaxEnv("Pendulum-v1", params={"g": gravity})
        return rl.MPC(rl.MPPI(env.action_space, **SMALL, temperature=temperature), env)

    def act(policy, key):
        traces.append(1)
        return policy.step(policy.model.reset(key=key)[0], policy.start(key=key), key=key)[0]

    policies, one = [make(10, 1), make(2, 5)], eqx.filter_jit(act)
    alone = jnp.stack([jnp.stack([one(policy, key) for key in keys(3)]) for policy in policies])
    assert len(traces) == 1 and len(np.unique(alone)) == 6
    together = eqx.filter_vmap(lambda policy: jax.vmap(lambda key: act(policy, key))(keys(3)))
    assert_close(together(rl.stack(policies)), alone, 1e-3)


def test_mpc_without_the_state_points_to_the_wrapper(pendulum):
    policy = rl.MPC(rl.iCEM(pendulum.action_space, **SMALL), pendulum)
    with pytest.raises(ValueError, match="ObserveState"):
        rl.rollout(policy, pendulum, steps=1, key=KEY)


class Slide(rl.AbstractEnv):
    """A point, observed in large units, that pays for being near 0 and moves with known noise."""

    observation_space = property(lambda self: {"x": rl.Box(-3e3, 3e3)})
    action_space = property(lambda self: rl.Box(-1, 1, (1,)))

    def reset(self, *, key):
        obs = {"x": jax.random.uniform(key, minval=-1e3, maxval=1e3)}
        return obs, obs

    def step(self, state, action, *, key):
        obs = {"x": state["x"] + 400 * action[0] + 20 * jax.random.normal(key)}
        return obs, rl.Step(obs, closeness(state, action, obs), False, False)


def closeness(obs, action, next_obs):
    return -abs(next_obs["x"]) / 1e3


@pytest.mark.parametrize("reward", [None, closeness])
@pytest.mark.slow
def test_pets_learns_the_dynamics_their_noise_and_the_task(reward, optimized):
    env = rl.TimeLimit(Slide(), 8)
    settings = {"horizon": 3, "hidden": (32,), "num_models": 3, "num_samples": 32, "capacity": 600}
    make = eqx.filter_vmap(lambda key: rl.presets.pets(env, reward=reward, **settings, key=key))
    runs, _ = train(eqx.filter_jit(make)(keys(2)), 600)
    assert rl.evaluate(runs.agent, env, episodes=16, key=KEY).mean(1).min() > -0.8  # Idle gets -4.
    model, obs = rl.member(runs.agent, 0).model, {"x": jnp.array(300.0)}
    steps = jax.vmap(lambda key: model.step(obs, jnp.array([-0.25]), key=key)[1])(keys(2000))
    assert steps.obs["x"].mean() == pytest.approx(200, abs=15)
    assert steps.obs["x"].std() == pytest.approx(20, rel=0.3)
    assert steps.reward.mean() == pytest.approx(-0.2, abs=0.05)


def test_the_log_variance_stays_bounded_far_from_any_data():
    model = rl.DynamicsEnsemble(rl.Box(0, 1, (2,)), rl.Discrete(2), key=KEY)
    inputs = 1e6 * jax.random.normal(KEY, (100, 4))
    _, log_variance = jax.vmap(rl.member(model.networks, 0))(inputs)
    assert (log_variance.min(), log_variance.max()) == pytest.approx((-10, 0.5), abs=1e-3)
    rl.check_env(model, steps=3, bounds=False)


@pytest.mark.slow
def test_a_population_does_not_plan_during_its_warm_up():
    plans = []

    def reward(obs, action, next_obs):
        jax.debug.callback(lambda: plans.append(1))
        return 0.0

    settings = {"horizon": 2, "hidden": (4,), "capacity": 10, "warmup_steps": 2, "reward": reward}
    runs = eqx.filter_vmap(lambda key: rl.presets.pets(Count(), **settings, key=key))(keys(2))
    step, planned = eqx.filter_jit(eqx.filter_vmap(lambda run: run.step()[0])), []
    for _ in range(3):
        runs = jax.block_until_ready(step(runs))
        jax.effects_barrier()
        planned.append(bool(plans))
    assert planned == [False, False, True]


def test_discrete_observations_cannot_be_modelled():
    with pytest.raises(TypeError, match="`Box` of floats"):
        rl.DynamicsEnsemble(rl.Discrete(3), rl.Discrete(2), key=KEY)


def test_an_input_that_never_varied_is_left_unscaled():
    space = rl.Box(-9, 9, (2,))
    obs = jnp.stack([jnp.linspace(-1, 1, 50), jnp.full(50, 0.3)], 1)
    steps = rl.Transition(obs, obs, obs[:, 0], 2 * obs, *jnp.zeros((2, 50), bool))
    model = rl.DynamicsEnsemble(space, space, hidden=(8,), key=KEY).observe(steps)
    usual, moved = (model.step(obs[0] + d, obs[0], key=KEY)[0] for d in (0, jnp.array([0, 0.1])))
    assert 0 < abs(moved[0] - usual[0]) < 0.1
