import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqx_rl as rl

from ..helpers import KEY, Count, Table, assert_same, batch_of, keys, window


def two_heads(**settings):
    """In observation 1, the heads with their priors value the actions at [4, 0] and [0, 6]."""
    networks = Table([[[0, 0], [2, 0]], [[0, 0], [0, 2]]])
    priors = Table([[[0, 0], [1, 0]], [[0, 0], [0, 2]]])
    return rl.BootstrappedDQN(networks, priors, prior_scale=2, gamma=0.5, **settings)


def test_the_head_in_memory_explores_and_the_mean_exploits():
    agent = two_heads()
    assert [agent.step(1, head, key=KEY)[0] for head in (0, 1)] == [0, 1]
    assert agent.step(1, 0, key=KEY, explore=False)[0] == 1
    assert agent.q_values(1).tolist() == [2, 3] and agent.uncertainty(1).tolist() == [2, 3]
    assert agent.step(rl.Masked(1, jnp.array([False, True])), 0, key=KEY)[0] == 1
    with pytest.raises(TypeError, match="memory"):
        agent.act(1, key=KEY)


@pytest.mark.parametrize(("mask", "moved"), [([1, 1], [3, 4]), ([0, 1], [0, 4]), ([0, 0], [0, 0])])
def test_each_head_learns_from_its_own_target_where_its_mask_allows(mask, moved):
    agent = two_heads(optimizer=optax.sgd, learning_rate=2, huber_delta=99)
    updated, _ = agent.update(batch_of(window([1], extras=jnp.array([mask], bool))), key=KEY)
    assert updated.q_network.values[:, 0, 0].tolist() == moved
    assert_same(updated.priors, agent.priors)


def test_one_head_acts_for_a_whole_episode_and_masks_are_fresh_at_each_step():
    networks = eqx.filter_vmap(lambda key: eqx.nn.Linear(1, 2, key=key))(keys(2))
    networks = eqx.tree_at(lambda n: n.bias, networks, 100 * jnp.eye(2))
    agent = rl.BootstrappedDQN(networks, mask_probability=0.25)
    steps, _ = rl.rollout(agent, Count(3), steps=3000, key=KEY)
    episodes = steps.action.reshape(-1, 3)
    assert (episodes == episodes[:, :1]).all() and episodes.mean() == pytest.approx(0.5, abs=0.05)
    np.testing.assert_allclose(steps.extras.mean(0), 0.25, atol=0.03)
    assert steps.extras.all(1).mean() == pytest.approx(1 / 16, abs=0.02)


def test_bad_ensembles_are_named():
    with pytest.raises(ValueError, match="must be a stack"):
        rl.BootstrappedDQN(eqx.nn.MLP(1, 2, 4, 1, key=KEY))
    with pytest.raises(ValueError, match="2 heads but 3 `priors`"):
        rl.BootstrappedDQN(Table(np.zeros((2, 1, 2))), Table(np.zeros((3, 1, 2))))
    with pytest.raises(ValueError, match=r"example_transition\(env, agent\)"):
        two_heads().update(batch_of(window([1])), key=jax.random.key(0))
