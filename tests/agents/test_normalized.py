import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, Aim, Count, assert_close, assert_same, batch_of, train, window

SPACE = {"x": rl.Box(-np.inf, np.inf, (2,)), "n": rl.Discrete(3)}


def observed(values, sizes):
    agent = rl.DQN(rl.QNetwork(SPACE, rl.Discrete(2), hidden=(4,), key=KEY))
    agent = rl.Normalized(agent, SPACE)
    for part in np.split(values, np.cumsum(sizes)[:-1]):
        obs = {"x": jnp.asarray(part), "n": jnp.zeros(len(part), int)}
        agent = agent.observe(
            eqx.tree_at(lambda t: t.obs, window([0] * len(part), next_obs=obs), obs)
        )
    return agent


def test_statistics_are_those_of_all_steps_even_far_from_zero():
    values = np.random.default_rng(0).normal([1e3, 0], [1, 1e-2], (100, 2))
    agent = observed(values, [1, 49, 50])
    seen = agent.normalize({"x": values[7], "n": 2})
    np.testing.assert_allclose(seen["x"], (values[7] - values.mean(0)) / values.std(0), atol=2e-3)
    assert seen["n"] == 2 and agent.normalize({"x": np.zeros(2), "n": 0})["x"][0] == -10


def test_an_update_sees_normalised_steps_and_leaves_the_statistics_alone():
    agent = observed(np.array([[0.0, 0], [4, 2]]), [2])

    def steps(x):
        obs = {"x": jnp.array(x), "n": jnp.array(1)}
        return batch_of(window([1], obs=obs, next_obs={k: v[None] for k, v in obs.items()}))

    updated, info = agent.update(steps([6.0, 0]), key=KEY)
    assert_close((updated.agent, info), agent.agent.update(steps([2.0, -1]), key=KEY))
    assert_same(updated._obs, agent._obs)


def test_a_run_feeds_it_each_collected_step_once():
    settings = {"hidden": (4,), "capacity": 100, "num_envs": 2, "warmup_steps": 10}
    run, _ = train(rl.presets.dqn(Count(), normalize=True, **settings, key=KEY), 60)
    stored, (moments,) = run.buffer._ring.items.obs[:60], run.agent._obs._moments
    assert moments.count == 60 and stored.max() > 2
    assert_close((moments.mean, moments.variance), (stored.mean(0), stored.var(0)))
    assert eqx.tree_at(lambda a: a.gamma, run.agent, jnp.float32(0.5)).agent.gamma == 0.5
    seen = run.agent.normalize(np.zeros(1))
    assert_close(run.agent.q_values(np.zeros(1)), run.agent.agent.q_values(seen))
    with pytest.raises(AttributeError, match=r"agent\.normalize"):
        rl.presets.sac(Aim(), hidden=(), capacity=8, key=KEY).agent.update_critics(None, key=KEY)
    with pytest.raises(ValueError, match=r"`obs` has shape \(2,\)"):
        run.agent.act(np.zeros(2), key=KEY)


COUNTS = {"stock": rl.Box(0, 10**6, (1,), np.int32), "pixels": rl.Box(0, 255, (1,), np.uint8)}


def test_integer_boxes_are_normalised_on_request_and_large_ones_are_pointed_out():
    agent = rl.DQN(rl.QNetwork(COUNTS, rl.Discrete(2), hidden=(), key=KEY))
    obs = {"stock": jnp.array([[1000], [5000]]), "pixels": jnp.array([[1], [9]], jnp.uint8)}
    steps = eqx.tree_at(lambda t: t.obs, window([0, 0], next_obs=obs), obs)
    whole = rl.Normalized(agent, COUNTS).observe(steps)
    seen = whole.normalize(rl.member(obs, 1))
    assert seen["stock"] == pytest.approx(1) and seen["pixels"] == 9
    assert whole.act(rl.member(obs, 1), key=KEY) == agent.act(seen, key=KEY)
    floats = rl.Normalized(agent, COUNTS, parts="floats").observe(steps)
    assert floats.normalize(rl.member(obs, 1))["stock"] == 5000


def test_a_preset_trains_on_normalised_counts():
    class Stock(Count):
        observation_space = property(lambda self: COUNTS["stock"])

        def reset(self, *, key):
            return jnp.array([1000]), jnp.array([1000])

        def step(self, state, action, *, key):
            return state + 1000, rl.Step(state + 1000, 1.0, state[0] == 3000, False)

    settings = {"hidden": (4,), "capacity": 100, "num_envs": 2, "warmup_steps": 10}
    run, _ = train(rl.presets.dqn(Stock(), normalize=True, **settings, key=KEY), 60)
    assert run.agent.normalize(jnp.array([3000])) == pytest.approx(1.5**0.5, 1e-4)


def test_an_entry_that_never_varied_is_not_blown_up_when_it_does():
    agent = observed(np.array([[0.3, 0], [0.3, 2], [0.3, 1]]), [1, 2])
    assert agent.normalize({"x": np.array([0.8, 1]), "n": 0})["x"][0] == pytest.approx(0.5)
