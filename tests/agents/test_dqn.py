import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqx_rl as rl

from ..helpers import KEY, Count, Table, batch_of, keys, window

ONLINE = [[1, 0, 0], [9, 2, 1], [0, 5, 0]]
TARGET = [[0, 0, 0], [8, 4, 10], [6, 2, 0]]


def agent_with(**settings):
    settings = {
        "gamma": 0.5,
        "learning_rate": 1,
        "optimizer": optax.sgd,
        "huber_delta": 1,
    } | settings
    agent = rl.DQN(Table(ONLINE), **settings)
    return eqx.tree_at(lambda agent: agent.target_network, agent, Table(TARGET))


@pytest.mark.parametrize(
    ("settings", "steps", "loss"),
    [
        # Q(s, a) is 1. The one-step target is 1 + 0.5 * 8, the two-step one 1 + 1 + 0.25 * 2.
        ({}, window([1]), 3.5),
        ({"double": False}, window([1]), 4.5),
        ({"huber_delta": 10}, window([1]), 8),
        ({}, window([1], truncated=[0]), 3.5),
        ({}, window([1], terminated=[0]), 0),
        ({"n_steps": 2}, window([1, 2]), 1),
        ({"n_steps": (1, 2)}, window([1, 2]), 4.5),
        ({"n_steps": (1, 2)}, window([1, 2], truncated=[0]), 7),
    ],
)
def test_priorities_are_the_losses_worked_by_hand(settings, steps, loss):
    batch = batch_of(steps, weights=[0.5])
    _, info = eqx.filter_jit(agent_with(**settings).update)(batch, key=KEY)
    assert info.priorities.tolist() == [loss] and info.loss == loss / 2


def test_the_default_loss_is_squared_in_any_units():
    _, info = rl.DQN(Table(ONLINE)).update(batch_of(window([4_001], terminated=[0])), key=KEY)
    assert (info.loss, info.grad_norm) == (4_000**2 / 2, 4_000)


def test_only_the_actions_taken_move_and_by_their_weights():
    batch = batch_of(window([1]), window([-5], action=2), weights=[1, 0.25])
    agent, _ = agent_with(huber_delta=10).update(batch, key=KEY)
    assert agent.q_network.values.tolist() == [[1 + 4 / 2, 0, -1 * 0.25 / 2], *ONLINE[1:]]
    assert agent.gamma == 0.5 and agent.target_network.values.tolist() == TARGET


def test_the_target_is_copied_every_period():
    agent, same = agent_with(target_period=2, learning_rate=0.1), []
    for _ in range(4):
        agent, _ = agent.update(batch_of(window([1])), key=KEY)
        same.append(bool((agent.target_network.values == agent.q_network.values).all()))
    assert same == [False, True, False, True]


def chances(agent, obs, explore=True):
    actions = jax.vmap(lambda key: agent.act(obs, key=key, explore=explore))(keys(20_000))
    return np.bincount(actions, minlength=3) / 20_000


def test_epsilon_counts_updates_and_evaluation_is_greedy():
    agent = agent_with(epsilon=rl.LinearSchedule(0.9, 0.3, 1), learning_rate=0)
    np.testing.assert_allclose(chances(agent, 2), [0.3, 0.4, 0.3], atol=0.01)
    assert chances(agent, 2, explore=False).tolist() == [0, 1, 0]
    agent, _ = agent.update(batch_of(window([1])), key=KEY)
    np.testing.assert_allclose(chances(agent, 2), [0.1, 0.8, 0.1], atol=0.01)


def test_illegal_actions_are_neither_taken_nor_bootstrapped_from():
    agent, legal = agent_with(epsilon=0.1, huber_delta=10), jnp.array([False, True, True])
    seen = chances(agent, rl.Masked(1, legal))
    assert seen[0] == 0 and seen[1:] == pytest.approx([0.95, 0.05], abs=0.005)
    assert agent.act(rl.Masked(1, legal), key=KEY, explore=False) == 1
    steps = window([1], obs=rl.Masked(0, ~legal), next_obs=rl.Masked(jnp.array([1]), legal[None]))
    assert agent.update(batch_of(steps), key=KEY)[1].priorities.tolist() == [(3 - 1) ** 2 / 2]


def test_new_coefficients_cause_no_new_trace():
    traces = []

    @eqx.filter_jit
    def update(agent, batch):
        traces.append(agent)
        return agent.update(batch, key=KEY)[0]

    for rate in (1, 0.1, np.float64(0.01)):
        agent = agent_with(learning_rate=rate)
        for _ in range(3):
            agent = update(agent, batch_of(window([1])))
    frozen = eqx.tree_at(lambda agent: agent.learning_rate, agent, jnp.float32(0))
    assert (update(frozen, batch_of(window([1]))).q_network.values == agent.q_network.values).all()
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gamma": 1.5}, r"`gamma` must be in \[0, 1\], got 1.5"),
        ({"gamma": np.nan}, "`gamma` must be in"),
        ({"learning_rate": -1}, "`learning_rate` must be at least 0"),
        ({"learning_rate": np.ones(3)}, "filter_vmap"),
        ({"epsilon": rl.LinearSchedule(2, 0, 5)}, "`epsilon.start` must be in"),
        ({"n_steps": 0}, "`n_steps` must be at least 1"),
        ({"n_steps": ()}, "at least one"),
        ({"target_period": 0}, "`target_period` must be at least 1"),
    ],
)
def test_bad_coefficients_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        agent_with(**settings)


def test_a_bad_coefficient_of_one_member_is_seen_through_vmap():
    with pytest.raises(ValueError, match=r"got 1\.5"):
        eqx.filter_vmap(lambda gamma: agent_with(gamma=gamma))(jnp.array([0.9, 1.5]))


def test_bad_batches_and_spaces_are_named():
    batch = batch_of(window([1]), window([2]))
    with pytest.raises(ValueError, match=r"window=agent\.window"):
        agent_with(n_steps=3).update(batch, key=KEY)
    with pytest.raises(ValueError, match=r"batch\.weights` has shape \(2, 1\)"):
        agent_with().update(eqx.tree_at(lambda b: b.weights, batch, jnp.ones((2, 1))), key=KEY)
    with pytest.raises(ValueError, match="population of shape"):
        rl.stack([agent_with()] * 2).act(0, key=KEY)
    agent = rl.DQN(eqx.nn.MLP(1, 3, 4, 1, key=KEY))
    with pytest.raises(ValueError, match="values 3 actions, but the environment has 2"):
        agent.check_spaces(Count().observation_space, Count().action_space)
    with pytest.raises(TypeError, match="DQN needs a `Discrete`"):
        agent.check_spaces(Count().observation_space, rl.Box(0, 1, (3,)))


def test_each_sample_gets_a_dropout_mask_of_its_own():
    agent = rl.DQN(rl.MLP(1, 2, hidden=(64,), dropout=0.5, key=KEY))
    same = window([1], terminated=[0], obs=jnp.ones(1), next_obs=jnp.ones((1, 1)))
    _, info = agent.update(batch_of(*[same] * 200), key=KEY)
    assert len(np.unique(info.priorities)) > 150
