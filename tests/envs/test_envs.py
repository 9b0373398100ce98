import sys

import equinox as eqx
import gymnax
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, Count, assert_close, dqn_run, keys, slow_for, train

NAMES = [name for name in gymnax.registered_envs if name != "MNISTBandit-bsuite"]
# These give observations outside the bounds that gymnax declares for them.
LOOSE_BOUNDS = {"MemoryChain-bsuite", "MetaMaze-misc", "GaussianBandit-misc"}


@pytest.mark.parametrize("name", slow_for(NAMES, lambda name: not name.endswith(("-v0", "-v1"))))
def test_gymnax_environments_keep_the_contract(name):
    env = rl.GymnaxEnv(name)
    rl.check_env(env, steps=30, bounds=name not in LOOSE_BOUNDS)
    assert jax.tree.structure(env) == jax.tree.structure(rl.GymnaxEnv(name))


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "UmbrellaChain-bsuite"])
def test_steps_are_those_of_gymnax(name):
    ours, (theirs, params) = rl.GymnaxEnv(name), gymnax.make(name)
    (state, obs), (their_obs, their_state) = ours.reset(key=KEY), theirs.reset_env(KEY, params)
    assert_close(obs, their_obs)
    for key in keys(3):
        action = ours.action_space.sample(key=key)
        state, step = ours.step(state, action, key=key)
        their_obs, their_state, reward, *_ = theirs.step_env(key, their_state, action, params)
        assert_close(step.obs, their_obs)
        assert step.reward == pytest.approx(float(reward)) and step.reward.dtype == jnp.float32


@pytest.mark.parametrize(
    "make",
    [
        lambda: rl.GymnaxEnv("MountainCar-v0", params={"max_steps_in_episode": 3e0}),
        lambda: rl.TimeLimit(rl.GymnaxEnv("MountainCar-v0"), 3),
        lambda: rl.TimeLimit(rl.TimeLimit(Count(100), 3), 5),
    ],
)
def test_time_limits_truncate_and_do_not_terminate(make):
    steps, _ = rl.rollout(lambda obs, key: 0, make(), steps=7, key=KEY)
    assert np.flatnonzero(steps.truncated).tolist() == [2, 5] and not steps.terminated.any()


@pytest.mark.parametrize("changed_later", [False, True])
def test_derived_parameters_follow(changed_later):
    env = rl.GymnaxEnv("CartPole-v1", params={} if changed_later else {"masspole": 2})
    if changed_later:
        env = eqx.tree_at(lambda env: env.params["masspole"], env, jnp.float32(2))
    theirs, params = gymnax.make("CartPole-v1")
    params = params.replace(masspole=2.0, total_mass=3.0, polemass_length=1.0)
    state, _ = env.reset(key=KEY)
    assert_close(env.step(state, 1, key=KEY)[1].obs, theirs.step_env(KEY, state, 1, params)[0])


def test_members_may_differ_in_an_array_option():
    def action_map(key):
        env = rl.GymnaxEnv("DeepSea-bsuite", options={"size": 5, "action_mapping_key": key})
        return env.reset(key=KEY)[0].action_mapping

    first, second = jax.vmap(action_map)(keys(2))
    assert first.shape == (5, 5) and (first != second).any()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("cartpole", {}, "Did you mean 'CartPole-v1'"),
        ("Brekout-v5", {}, "Did you mean 'Breakout-MinAtar'"),
        ("CartPole-v1", {"params": {"gravty": 1}}, "Did you mean 'gravity'"),
        ("CartPole-v1", {"params": {"total_mass": 1}}, "`masscart` and `masspole`"),
        ("CartPole-v1", {"params": {"gravity": [1, 2]}}, r"gravity.*shape \(2,\)"),
        ("CartPole-v1", {"params": {"max_steps_in_episode": 0}}, "at least 1"),
        ("CartPole-v1", {"params": {"max_steps_in_episode": 2.5}}, "dtype float32"),
        ("CartPole-v1", {"options": {"gravity": 1}}, "go in `params`"),
    ],
)
def test_bad_gymnax_arguments_are_named(name, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rl.GymnaxEnv(name, **settings)


def faulty(**methods):
    return type("Faulty", (Count,), methods)()


def answering(answer):
    return faulty(step=lambda self, state, action, *, key: answer(state))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (faulty(action_space=property(lambda self: 2)), "`action_space` is not a space"),
        (faulty(reset=lambda self, *, key: jnp.zeros(2)), r"must return `\(state, obs\)`"),
        (faulty(reset=lambda self, *, key: (0.0, jnp.zeros(2))), r"\(2,\), but \(1,\)"),
        (faulty(reset=lambda self, *, key: (np.random.rand(1),) * 2), "two results for the same"),
        (answering(lambda s: (s, s, 1.0, False)), r"must return `\(state, rl.Step"),
        (answering(lambda s: (s, rl.Step(s, s, False, False))), r"step.reward` has shape \(1,\)"),
        (answering(lambda s: (s, rl.Step(s, 0.0, 0.0, False))), "step.terminated` has dtype"),
        (answering(lambda s: (s[0], rl.Step(s, 0.0, False, False))), r"float32\[\] after `step`"),
        (answering(lambda s: (s, rl.Step(s, 1.0 if s > 0 else 0.0, False, False))), "jnp.where"),
        (answering(lambda s: (s, rl.Step(s, jnp.nan, False, False))), "reward that is not finite"),
        (answering(lambda s: (s, rl.Step(s / 0, 0.0, False, False))), "`obs` that is not finite"),
        (answering(lambda s: (s + 1, rl.Step(s, 0.0, False, False))), "outside its space"),
    ],
)
def test_check_env_explains_a_fault(env, message):
    with pytest.raises(ValueError, match=message):
        rl.check_env(env)


def test_environments_get_ordinary_keys():
    def step(self, state, action, *, key):
        return state, rl.Step(state, jr.poisson(key, 50.0), False, False)

    steps, _ = rl.rollout(lambda obs, key: 0, faulty(step=step), steps=100, key=KEY)
    assert 45 < steps.reward.mean() < 55


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "brax.envs", None)
    with pytest.raises(ImportError, match=r"needs the extra `brax`"):
        rl.BraxEnv("reacher")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda s: (s, 1.0, False, {}), r"Faulty\.step` must return two values.*returned 4"),
        (lambda s: (s, rl.Step(s, None, False, False)), "gave `None` as its `reward`"),
    ],
)
def test_a_rollout_names_a_faulty_step_too(answer, message, without_type_checks):
    with pytest.raises(TypeError, match=message):
        rl.rollout(lambda obs, key: 0, answering(answer), steps=2, key=KEY)


def test_the_discounting_chain_terminates_unless_it_is_cut_short():
    whole = rl.GymnaxEnv("DiscountingChain-bsuite")
    steps, _ = rl.rollout(lambda obs, key: 4, whole, steps=100, key=KEY)
    assert np.flatnonzero(steps.terminated).tolist() == [99] and not steps.truncated.any()
    assert steps.reward[99] > 0
    short = rl.GymnaxEnv("DiscountingChain-bsuite", params={"max_steps_in_episode": 50})
    steps, _ = rl.rollout(lambda obs, key: 4, short, steps=100, key=KEY)
    assert np.flatnonzero(steps.truncated).tolist() == [49, 99] and not steps.terminated.any()


def test_the_point_robots_reward_has_a_gradient_only_if_it_is_dense():
    def slope(env):
        def reward(action):
            state, _ = env.step(env.reset(key=KEY)[0], action, key=KEY)
            return env.step(state, jnp.zeros(2), key=KEY)[1].reward  # It pays a step late.

        return jax.grad(reward)(jnp.full(2, 0.01))

    sparse, dense = (rl.GymnaxEnv("PointRobot-misc", params={"dense_reward": x}) for x in (0, 1))
    assert np.linalg.norm(slope(dense)) == pytest.approx(1, 1e-3)  # That of a distance.
    assert_close(eqx.filter_jit(slope)(dense), slope(dense))
    with pytest.raises(TypeError, match="dense_reward"):
        slope(sparse)
    with pytest.raises(RuntimeError, match="dense_reward"):
        jax.block_until_ready(eqx.filter_jit(slope)(sparse))


def test_a_users_own_gymnax_environment_trains(tmp_path):
    class Generous(type(gymnax.make("CartPole-v1")[0])):
        def step_env(self, key, state, action, params):
            obs, state, reward, *rest = super().step_env(key, state, action, params)
            return obs, state, params.gravity * reward, *rest

    own = Generous()
    params = [{"gravity": g, "max_steps_in_episode": 5} for g in (2, 3)]
    runs = rl.stack([dqn_run(KEY, rl.GymnaxEnv(own, params=x)) for x in params])
    runs, history = train(runs, 400, records=1)
    np.testing.assert_allclose(history.episode_return, [[10], [15]], 1e-5)
    rl.save(tmp_path / "runs.safetensors", runs)
    assert_close(rl.load(tmp_path / "runs.safetensors", runs), runs)
    with pytest.raises(TypeError, match="pass the first"):
        rl.GymnaxEnv(gymnax.make("CartPole-v1"))
