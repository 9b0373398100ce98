import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqx_rl as rl
from eqx_rl.agents._latent_model import LatentModel
from eqx_rl.losses._two_hot import compress, decompress
from eqx_rl.losses._unroll import unroll_targets

from ..helpers import KEY, Aim, Count, Lock, Table, batch_of, keys, train, window


def test_the_value_transform_and_its_inverse():
    assert compress(-99) == pytest.approx(-9.099)
    values = np.geomspace(1e-8, 1e8, 50) * np.resize([1, -1], 50)
    for eps in (0, 1e-3, 0.1):
        np.testing.assert_allclose(decompress(compress(values, eps), eps), values, rtol=1e-6)
    assert jax.grad(compress)(0.0) == pytest.approx(0.501)


@pytest.mark.parametrize(
    ("value", "weights"),
    [(3, {8: 1}), (-0.25, {4: 0.25, 5: 0.75}), (99, {10: 1}), (-np.inf, {0: 1})],
)
def test_two_hot(value, weights):
    assert rl.two_hot(value, np.arange(-5, 6)).tolist() == [weights.get(i, 0) for i in range(11)]


@pytest.mark.parametrize(
    ("ends", "stored_steps", "fresh", "values", "real", "known"),
    [
        # Step k stored the value 100 k, and its successor is worth 10 (k + 1).
        ({}, 5, False, [1 + 1 + 50, 2 + 2 + 75, 4 + 4 + 100], 3, 3),
        ({}, 5, True, [1 + 1 + 5, 2 + 2 + 7.5, 4 + 4 + 10], 3, 3),
        ({"terminated": [1]}, 5, False, [1 + 1, 2, 0], 2, 3),
        ({"terminated": [0]}, 1, False, [1, 0, 0], 1, 3),
        ({"truncated": [1]}, 5, False, [1 + 1 + 5, 2 + 10, 0], 2, 2),
        ({"truncated": [0], "terminated": [1]}, 5, False, [1 + 5, 0, 0], 1, 1),
        ({}, 2, False, [1 + 1 + 5, 2 + 10, 0], 2, 2),
        ({"terminated": [1]}, 1, False, [1 + 5, 0, 0], 1, 1),
        ({}, 3, False, [1 + 1 + 50, 2 + 2 + 7.5, 4 + 15], 3, 3),
    ],
)
def test_targets_by_hand_for_each_ending(ends, stored_steps, fresh, values, real, known):
    steps, mask = window([1, 2, 4, 8, 16], **ends), jnp.arange(5) < stored_steps
    settings = {"fresh": fresh, "gamma": 0.5, "n_steps": 2}
    targets = unroll_targets(steps, mask, 100.0 * jnp.arange(5), lambda obs: 10.0 * obs, **settings)
    assert targets.value.tolist() == values
    assert targets.reward.tolist() == [1, 2, 4][:real] + [0] * (3 - real)
    assert targets.real.tolist() == [k < real for k in range(3)]
    assert targets.known.tolist() == [k < known for k in range(3)]


class Dynamics(eqx.Module):
    """A user's own: it swaps the latent's entries, and has one set of logits for each action."""

    rewards: Table

    def __call__(self, latent, action):
        return latent[::-1], self.rewards(action)


class Prediction(eqx.Module):
    policy: jax.Array
    value: jax.Array

    def __call__(self, latent):
        return self.policy, self.value


def own_agent(**settings):
    """Its atoms stand for -3, 0 and 3. Its model pays for action 1."""
    rewards, values = np.log([[0.2, 0.7, 0.1], [0.1, 0.1, 0.8]]), jnp.log(jnp.array([1, 2, 1]) / 4)
    return rl.MuZero(
        Table([[1, -1]] * 9),
        Dynamics(Table(rewards)),
        Prediction(jnp.log(jnp.array([0.75, 0.25])), values),
        rl.TreeSearch(rl.Discrete(2), num_simulations=2),
        **{"gamma": 1, "unroll_steps": 2, "n_steps": 1, "max_reward": 3, "max_value": 3},
        **{
            "value_weight": 0.25,
            "consistency_weight": 0,
            "entropy_weight": 0,
            "fresh_values": False,
        }
        | {"optimizer": optax.sgd, "learning_rate": 1.0, "max_grad_norm": None}
        | settings,
    )


def stored(**ends):
    extras = {"policy": jnp.array([[1.0, 0.0]] * 4), "value": jnp.zeros(4)}
    return window([3, 0, 0, 0], extras=extras, **ends)


def test_the_loss_by_hand():
    agent = own_agent(value_weight=0.25, consistency_weight=0.5, entropy_weight=0.1)
    batch = batch_of(stored(terminated=[0]), stored(truncated=[0]), weights=[1, 0.5])
    _, info = eqx.filter_jit(agent.update)(batch, key=KEY)
    # The first position counts 1 and the two unrolled ones half each. Only a termination has them.
    reward = -np.array([np.log(0.1) + np.log(0.7), np.log(0.1)]) / 2
    value = -np.array([np.log(0.25) + np.log(0.5), np.log(0.25)])
    policy, consistency, entropy = -np.log(0.75), 4 / 2, -0.75 * np.log(0.75) + 0.25 * np.log(4)
    losses = reward + 0.25 * value + policy + 0.5 * consistency - 0.1 * entropy
    assert info.loss == pytest.approx((losses[0] + 0.5 * losses[1]) / 2, rel=1e-5)
    np.testing.assert_allclose(info.priorities, 3, rtol=1e-5)


def test_reanalysis_replaces_stale_policies():
    def change(reanalyze):
        agent, batch = own_agent(reanalyze=reanalyze), batch_of(stored(), stored())
        after, _ = eqx.filter_jit(agent.update)(batch, key=KEY)
        return after.prediction.policy[1] - agent.prediction.policy[1]

    # The stored policy never takes action 1. A new search gives it all but 3 parts in 3 + e**5.1.
    new = 1 / (1 + 3 * np.exp(-5.1))
    assert change(0) == pytest.approx(2 * -0.25)
    assert change(0.5) == pytest.approx(2 * (new / 2 - 0.25), rel=1e-3)


def test_latents_are_normalised_and_each_step_halves_their_gradient():
    def last_latent(obs, steps):
        networks = lambda x: x, lambda z, a: (z, z), lambda z: (z, z)
        model = LatentModel(networks, jnp.ones(()), jnp.ones(()))
        return model.unroll(obs, jnp.zeros(steps), KEY)[0][-1]

    obs = jnp.array([10.0, 20.0, 60.0])
    np.testing.assert_allclose(last_latent(obs, 1), (obs - 30) / obs.std(), rtol=1e-5)
    one, three = (jax.jacrev(last_latent)(obs, steps) for steps in (1, 3))
    np.testing.assert_allclose(three, one / 4, atol=1e-6)


SMALL = {"hidden": (32,), "latent_size": 8, "capacity": 1000, "batch_size": 32, "num_envs": 4}
SMALL |= {"unroll_steps": 2, "n_steps": 2, "warmup_steps": 200, "learning_rate": 5e-3}


def population(env, **settings):
    def make(key):
        return rl.presets.muzero(env, **SMALL, max_reward=5, max_value=5, **settings, key=key)

    return eqx.filter_jit(eqx.filter_vmap(make))(keys(4))


@pytest.mark.slow
def test_a_sharded_population_learns_within_its_masks(optimized):
    runs, history = train(population(Lock(), prioritized=True), 2000, donate=True)
    assert rl.evaluate(runs.agent, Lock(), episodes=2, key=KEY).tolist() == [[1, 1]] * 4
    assert runs.buffer._ring.items.reward.max() == 1 and not history.diverged.any()
    assert len(runs.agent.gamma.sharding.device_set) == len(jax.devices())
    agent = rl.member(runs.agent, 0)
    assert agent.agent.prior_action(agent.normalize(Lock().observe(0))) == 1


@pytest.mark.slow
def test_continuous_actions_are_learned(optimized):
    runs, _ = train(population(Aim(), num_bins=11, puct=True, fresh_values=False), 4000)
    assert rl.evaluate(runs.agent, Aim(), episodes=64, key=KEY).mean(1).min() > -0.3  # Of -0.5.


def test_parts_that_do_not_fit_are_named(without_type_checks):
    agent, env = own_agent(), Count()
    with pytest.raises(ValueError, match="needs the `extras`"):
        agent.update(batch_of(window([0] * 4)), key=KEY)
    with pytest.raises(ValueError, match="`reanalyze` must be"):
        own_agent(reanalyze=2)
    with pytest.raises(TypeError, match=r"must be an `rl\.TreeSearch`"):
        rl.MuZero(agent.representation, agent.dynamics, agent.prediction, None)
    with pytest.raises(ValueError, match="not over the environment's 3 actions"):
        agent.check_spaces(env.observation_space, rl.Discrete(3))
