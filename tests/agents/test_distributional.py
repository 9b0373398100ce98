import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.networks._mlp import NoisyLinear

from ..helpers import KEY, Table, batch_of, keys, window

ATOMS = np.array([-1.0, 0, 1])


@pytest.mark.parametrize(
    ("target_atoms", "projected"),
    [
        (ATOMS, [0.2, 0.3, 0.5]),
        (0.25 + 0.5 * ATOMS, [0.05, 0.5, 0.45]),
        (ATOMS + 1.5, [0, 0.1, 0.9]),
        (ATOMS * 0 - 7, [1, 0, 0]),
    ],
)
def test_categorical_loss_projects_as_worked_by_hand(target_atoms, projected):
    loss = jax.value_and_grad(rl.categorical_loss, (0, 2))
    value, (slope, target_slope) = loss(
        jnp.zeros(3), ATOMS, jnp.array([0.2, 0.3, 0.5]), target_atoms
    )
    np.testing.assert_allclose(1 / 3 - slope, projected, atol=1e-6)
    assert value == pytest.approx(sum(p * np.log(3 * p) for p in projected if p), abs=1e-6)
    assert not target_slope.any()


@pytest.mark.parametrize(("delta", "loss"), [(1, 0.25 * 1.5 + 0.25 * 0.125), (0, 0.5 + 0.125)])
def test_quantile_loss_as_worked_by_hand(delta, loss):
    assert rl.quantile_loss(np.array([0, 2.5]), np.array([2.0]), delta) == pytest.approx(loss)


def test_quantile_loss_is_least_at_the_quantiles():
    slopes = jax.grad(rl.quantile_loss)(jnp.array([24.5, 74.5]), jnp.arange(100.0), 0)
    np.testing.assert_allclose(slopes, 0, atol=1e-6)


def with_target(agent, values):
    return eqx.tree_at(lambda agent: agent.target_network, agent, Table(values))


@pytest.mark.parametrize(
    ("ends", "target"), [({}, [0, 1, 0]), ({"terminated": [0]}, [0, 0.5, 0.5])]
)
def test_categorical_dqn_takes_the_targets_view_of_the_online_choice(ends, target):
    low, high, guess = [0, -99, -99], [-99, -99, 0], np.array([0.1, 0.2, 0.7])
    agent = rl.CategoricalDQN(
        Table([[np.log(guess), low], [low, high]]), v_min=-1, v_max=1, gamma=0.5
    )
    agent = with_target(agent, [[low, low], [high, low]])
    _, info = agent.update(batch_of(window([0.5], **ends)), key=KEY)
    expected = sum(p * np.log(p / q) for p, q in zip(target, guess) if p)
    assert info.priorities[0] == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(agent.q_values(0), [0.6, -1], rtol=1e-5)


def test_quantile_dqn_takes_the_targets_view_of_the_online_choice():
    agent = rl.QuantileDQN(Table([[[0, 2.5], [0, 0]], [[1, 1], [-4, 8]]]), gamma=0.5, huber_delta=0)
    agent = with_target(agent, [[[0, 0], [0, 0]], [[9, 9], [2, 2]]])
    assert agent.update(batch_of(window([1])), key=KEY)[1].priorities[0] == pytest.approx(0.625)


def test_noisy_weights_have_the_spread_of_factorised_noise():
    layer, x = NoisyLinear(4, 2, key=KEY), jnp.array([1.0, -2, 0, 2])
    outputs = jax.vmap(lambda key: layer(x, key=key))(keys(40_000))
    np.testing.assert_allclose(outputs.mean(0), layer(x), atol=0.02)
    square = np.sqrt(2 / np.pi)  # The mean square of sign(e) * sqrt(|e|).
    np.testing.assert_allclose(outputs.var(0), 0.25**2 * square * (9 * square + 1), rtol=0.04)


@pytest.mark.slow
def test_a_noisy_agent_explores_and_learns_its_noise_but_is_evaluated_without_it():
    network = rl.QNetwork(rl.Discrete(3), rl.Discrete(4), hidden=(8,), noisy=True, key=KEY)
    agent = rl.DQN(network, epsilon=0)

    def actions(explore):
        return np.unique(jax.vmap(lambda key: agent.act(0, key=key, explore=explore))(keys(200)))

    assert len(actions(True)) > 1 and len(actions(False)) == 1
    updated, _ = eqx.filter_jit(agent.update)(batch_of(window([1])), key=KEY)
    assert (updated.q_network.mlp.layers[1].scale.bias != network.mlp.layers[1].scale.bias).any()


def test_bad_distributions_are_named():
    with pytest.raises(ValueError, match="`v_min` must be below `v_max`"):
        rl.CategoricalDQN(Table([0]), v_min=1, v_max=1)
    with pytest.raises(ValueError, match="num_atoms"):
        rl.QuantileDQN(Table([[0, 1]])).act(0, key=jr.key(0))
    with pytest.raises(ValueError, match="vmap"):
        rl.quantile_loss(np.zeros((2, 3)), np.zeros((2, 3)))
