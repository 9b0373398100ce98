"""On-policy agents and populations on Gymnasium."""

import functools
import pickle
import sys

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import eqx_rl as rl

from ..helpers import KEY, ROOT, assert_close, assert_same, differ, keys, train
from .test_gymnasium import SMALL, Counting, stored, vector
from .test_gymnasium_edges import Dial

ON_POLICY = {"hidden": (8,), "horizon": 8, "num_minibatches": 2, "num_epochs": 1}


def cartpoles(**settings):
    return rl.GymnasiumEnv("CartPole-v1", num_envs=2, **settings)


def population(env, members=2, name="dqn", **settings):
    sizes = ON_POLICY if name in ("ppo", "pqn") else SMALL
    make = lambda key: getattr(rl.presets, name)(env, **sizes | settings, key=key)  # noqa: E731
    return eqx.filter_jit(eqx.filter_vmap(make))(keys(members))


class Stamping(rl.AbstractOnPolicyAgent):
    """Stamps each step with its own age, and keeps the last rollout."""

    age: jax.Array
    counts: jax.Array
    population_shape = property(lambda self: self.age.shape)

    def step(self, obs, memory, *, key, explore=True):
        return 0, None, self.age

    def update(self, steps, *, key):
        counts = jnp.concatenate([steps.obs["count"], steps.next_obs["count"]], -1)
        return Stamping(self.age + 1, counts), {"stale": (steps.extras != self.age).sum()}


@pytest.mark.parametrize("wrapped", [False, True])
def test_on_policy_learning_gets_only_real_steps_of_the_present_policy(wrapped):
    agent, env = (
        Stamping(jnp.int32(0), jnp.zeros((6, 2, 2))),
        vector(AutoresetMode.NEXT_STEP, wrapped),
    )
    run, history = train(rl.OnPolicyRun(agent, env, num_envs=2, horizon=6, key=KEY), 120, records=1)
    assert run.agent.age == 10 and history.metrics["stale"] == 0
    np.testing.assert_array_equal(np.diff(run.agent.counts), 1)
    # The episodes in steps that were not learned from count too.
    episodes = [x.steps // x.length for x in env.unwrapped.envs]
    assert history.episodes == sum(episodes)
    assert history.episode_return == pytest.approx(np.average([2, 5], weights=episodes))


@pytest.mark.parametrize(
    ("name", "members"), [("dqn", 2), pytest.param("ppo", 3, marks=pytest.mark.slow)]
)
def test_a_member_trains_and_scores_as_it_would_alone_however_the_calls_are_cut(name, members):
    env = cartpoles()
    runs = population(env, members, name)
    whole, history = train(runs, 96, records=2)
    half, _ = train(runs, 32)
    returns = rl.evaluate(whole.agent, env, episodes=3, key=KEY)  # It has environments of its own.
    assert_same(train(half, 64)[0], whole)
    alone, own = train(rl.member(runs, members - 1), 96, records=2)
    assert_close(alone, rl.member(whole, members - 1))
    assert_same(own.episode_return, history.episode_return[-1])
    assert_same(returns[-1], rl.evaluate(alone.agent, env, episodes=3, key=KEY))
    assert returns.shape == (members, 3) and differ(*history.episode_return[:2])


@pytest.mark.slow
@pytest.mark.parametrize("maker", [Dial, lambda: SyncVectorEnv([Dial] * 2)], ids=["one", "vector"])
def test_every_member_keeps_to_its_masks(maker):
    env = rl.GymnasiumEnv(maker, action_mask=True)
    runs, history = train(population(env, name="ppo"), 48, records=1)
    assert (history.episode_return == 3).all()
    assert (rl.evaluate(runs.agent, env, episodes=2, key=KEY) == 3).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("vectorization", ["async", "envpool"])
def test_other_vectorizations_store_real_physics_and_repeat(vectorization):
    if vectorization == "envpool":
        pytest.importorskip("envpool")
    env = cartpoles(vectorization=vectorization)
    runs, _ = train(population(env), 200)
    assert_same(train(population(env), 200)[0], runs)
    assert rl.evaluate(runs.agent, env, episodes=3, key=KEY).min() >= 8
    env.close()
    rows = runs.buffer._ring.items
    assert (
        (rows.terminated.sum(1) > 2).all() and (rows.reward == 1).all() and differ(*rows.obs[:, 0])
    )
    moved = rows.obs[..., 0] + 0.02 * rows.obs[..., 1]
    np.testing.assert_allclose(rows.next_obs[..., 0], moved, atol=1e-6)
    if vectorization == "async":
        assert_same(runs, train(population(cartpoles()), 200)[0])


def test_pbt_ends_the_stored_episodes_of_replaced_members_alone():
    runs = population(rl.GymnasiumEnv(functools.partial(Counting, 9)))
    score = lambda runs, key: np.array([1, 0])  # noqa: E731
    pbt = rl.PBT({"agent.learning_rate": (1e-4, 1e-2)}, every_steps=4, score=score, key=KEY)
    runs, history = train(runs, 8, pbt=pbt, records=2)
    assert history.parent[:, -1].tolist() == [0, 0]
    cuts = [np.flatnonzero(stored(rl.member(runs, i)).truncated).tolist() for i in range(2)]
    assert cuts == [[], [3]] and stored(rl.member(runs, 1)).obs["count"][-1] == 7


@pytest.mark.slow
def test_sweeps_pbts_own_scores_and_checkpoints(tmp_path):
    def make(key, learning_rate):
        return rl.presets.pqn(cartpoles(), **ON_POLICY, learning_rate=learning_rate, key=key)

    settings = {"seeds": 2, "key": KEY, "progress": False, "block_size": 2}
    agents, history = rl.sweep(make, {"learning_rate": [0.0, 0.1]}, 64, **settings)
    assert (agents.updates == 4).all() and np.isfinite(history.episode_return[..., -1]).all()

    def call(steps):
        runs = rl.stack([make(key, 0.1) for key in keys(2)])
        pbt = rl.PBT({"agent.learning_rate": (1e-3, 1)}, every_steps=32, key=KEY)
        return train(
            runs, steps, records=steps // 32, pbt=pbt, checkpoints=rl.Checkpoints(tmp_path)
        )

    (first, early), (resumed, history) = call(64), call(128)
    assert_same(history.metrics["loss"][:, :2], early.metrics["loss"])
    assert (resumed.agent.updates == 8).all() and differ(resumed.agent, first.agent)


@pytest.mark.slow
def test_a_diverged_member_harms_no_other():
    env = rl.GymnasiumEnv("Pendulum-v1")
    runs = population(env, name="td3")
    broken = eqx.tree_at(lambda run: run.agent.learning_rate, runs, jnp.array([1e-3, np.nan]))
    with pytest.warns(RuntimeWarning, match=r"Members \[1\] diverged"):
        broken, _ = train(broken, 40)
    assert_same(rl.member(broken, 0), rl.member(train(runs, 40)[0], 0))
    returns = rl.evaluate(broken.agent, env, episodes=1, key=KEY)
    assert np.isnan(returns[:, 0]).tolist() == [False, True]


def test_a_callback_can_move_a_run_to_another_environment():
    first, second = (rl.GymnasiumEnv(functools.partial(Counting, n)) for n in (3, 5))
    move = lambda run, _: eqx.tree_at(lambda run: run.env, run, second)  # noqa: E731
    run, _ = train(rl.presets.dqn(first, **SMALL, key=KEY), 12, records=3, callbacks=move)
    assert stored(run).obs["count"].ravel().tolist() == [0, 1, 2, 0, 0, 1, 2, 3, 4, 0, 1, 2]
    assert np.flatnonzero(stored(run).truncated).tolist() == [3]


def test_environments_that_cannot_be_copied_are_refused_for_a_population():
    changed, one = cartpoles(), Counting()
    changed.env.envs[0].unwrapped.gravity = 1.0
    causes = {
        "given as an object": rl.GymnasiumEnv(Counting()),
        "has been changed": changed,
        "cannot be joined": rl.GymnasiumEnv(lambda: vector(AutoresetMode.NEXT_STEP, wrapped=True)),
    }
    for cause, env in causes.items():
        with pytest.raises(ValueError, match=rf"{cause}.*GymnasiumEnv\(make, num_envs=n\)"):
            population(env)
    with pytest.raises(ValueError, match="given as an object"):
        train(rl.stack([rl.presets.dqn(one, **SMALL, key=KEY)] * 2), 4)
    with pytest.raises(ValueError, match="the same environment twice"):
        rl.GymnasiumEnv(lambda: one, num_envs=2)


def test_other_misfits_are_refused_when_the_run_is_built(monkeypatch):
    with pytest.raises(TypeError, match=r"SHAC differentiates.*`rl\.presets\.ppo`"):
        rl.presets.shac(gym.make("Pendulum-v1"), key=KEY)
    run = rl.presets.ppo(cartpoles(), key=KEY)
    assert (run.num_envs, run.horizon) == (2, 512)
    with pytest.raises(ValueError, match=r"`num_envs=env\.num_envs`"):
        rl.OnPolicyRun(run.agent, run.env, num_envs=4, horizon=8, key=KEY)
    with pytest.raises(ValueError, match="6 steps into 8 equal minibatches"):
        rl.OnPolicyRun(run.agent, run.env, num_envs=2, horizon=3, key=KEY)
    with pytest.raises(TypeError, match="no pure `step`"):
        run.step()
    with pytest.raises(ValueError, match='"sync", "async", "envpool" or "ale"'):
        cartpoles(vectorization="threads")
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(ImportError, match=r"\[envpool\]"):
        cartpoles(vectorization="envpool")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "observations", "actions"),
    [("ppo", "Dict", "Box"), ("pqn", "MultiDiscrete", "Discrete"), ("dqn", "Tuple", "Discrete")],
)
def test_agents_learn_to_repeat_their_observation(
    name, observations, actions, optimized, monkeypatch
):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from studies.identity_tasks import GOAL, scores

    assert scores(name, observations, actions, seeds=2).min() >= GOAL


def test_a_change_of_the_gymnasium_object_that_no_member_would_see_is_refused():
    change = lambda run, _: run.env.env.set_attr("gravity", 1.0)  # noqa: E731
    with pytest.raises(ValueError, match=r"has been changed.*callback return the run") as caught:
        train(population(cartpoles()), 8, records=2, callbacks=change)
    assert caught.value.run.steps.tolist() == [4, 4]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork", "ignore:.*(Worker|raising)")
@pytest.mark.parametrize("members", [1, 2])
def test_workers_that_died_start_anew_and_changes_in_them_are_noticed(members):
    env = rl.GymnasiumEnv(functools.partial(Counting, 3, fails_at=5), vectorization="async")
    with pytest.raises(OSError, match="fell over") as caught:
        train(population(env, members), 8)
    assert (train(caught.value.run, 4)[0].steps == 8).all()
    if members > 1:
        env.env.set_attr("length", 9)
        with pytest.raises(ValueError, match="has been changed"):
            train(caught.value.run, 4)
    env.close()


@pytest.mark.slow
def test_a_population_of_one_is_evaluated_apart_and_a_trained_run_can_be_copied():
    env = rl.GymnasiumEnv("CartPole-v1")
    score = lambda run: rl.evaluate(run.agent, env, episodes=1, key=KEY)  # noqa: E731
    scored, _ = train(population(env, 1), 40, records=4, evaluate=score)
    assert_same(scored, train(population(env, 1), 40)[0])
    assert train(pickle.loads(pickle.dumps(scored)), 4)[0].steps == 44


def test_options_that_differ_only_inside_a_large_array_do_not_stack():
    maps = np.full((2, 40, 40), "F")
    maps[:, 0, 0] = "S"
    maps[1, 20, 20] = "G"
    a, b, c = (rl.GymnasiumEnv("FrozenLake-v1", options={"desc": maps[i]}) for i in (0, 0, 1))
    assert a._recipe == b._recipe != c._recipe
