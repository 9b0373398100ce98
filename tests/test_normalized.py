import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl

from .helpers import KEY, Count, assert_close, assert_same, batch_of, train, window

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
    assert_same(updated._moments, agent._moments)


def test_a_run_feeds_it_each_collected_step_once():
    settings = {"hidden": (4,), "capacity": 100, "num_envs": 2, "warmup_steps": 10}
    run, _ = train(rl.presets.dqn(Count(), normalize=True, **settings, key=KEY), 60)
    stored, (moments,) = run.buffer._ring.items.obs[:60], run.agent._moments
    assert moments.count == 60 and stored.max() > 2
    assert_close((moments.mean, moments.variance), (stored.mean(0), stored.var(0)))
    assert eqx.tree_at(lambda a: a.gamma, run.agent, jnp.float32(0.5)).agent.gamma == 0.5
    with pytest.raises(AttributeError, match=r"agent\.normalize"):
        run.agent.q_values(np.zeros(1))
    with pytest.raises(ValueError, match=r"`obs` has shape \(2,\)"):
        run.agent.act(np.zeros(2), key=KEY)
