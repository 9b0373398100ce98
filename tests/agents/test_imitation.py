"""The log-probabilities of given actions, and the agents that learn from them."""

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqx_rl as rl
from eqx_rl.networks._distribution_actor import with_method

from ..helpers import KEY, Aim, Lock, assert_close, batch_of, keys, recorded, train, window

OBS, SEEN, BOX = jnp.ones(1), rl.Box(0, 1, (1,)), rl.Box(np.array([0, -3]), np.array([5, 1]))


class Squashed(eqx.Module):
    mean: jax.Array

    def __call__(self, obs):
        return distrax.Transformed(distrax.Normal(self.mean, 0.5), distrax.Tanh())


def test_a_gaussian_actors_density_is_that_of_its_samples_and_integrates_to_one():
    actor = rl.GaussianActor(SEEN, BOX, hidden=(4,), key=KEY)
    actions, expected = jax.vmap(lambda key: actor.sample(OBS, key=key))(keys(9))
    assert_close(jax.vmap(actor.log_prob, (None, 0))(OBS, actions), expected, 1e-3)
    actor, grid = (
        rl.GaussianActor(SEEN, rl.Box(0, 4, ()), std=0.5, key=KEY),
        jnp.linspace(0, 4, 999),
    )
    density = jnp.exp(jax.vmap(actor.log_prob, (None, 0))(OBS, grid))
    np.testing.assert_allclose(np.trapezoid(density, grid / 2), 1, rtol=1e-3)


def test_a_composite_actors_is_the_sum_of_its_parts():
    space = {"gear": rl.Discrete(3), "lamps": rl.Box(1, 2, (2,), int), "pedal": rl.Box(0, 2, ())}
    actor = rl.CompositeActor(SEEN, space, std=0.5, key=KEY)
    action, (_, draw), log_prob = actor.propose(OBS, key=KEY)
    assert_close(actor.log_prob(OBS, action), log_prob - jnp.log(1 - jnp.tanh(draw[0]) ** 2))
    actor = rl.CategoricalActor(SEEN, rl.Discrete(3), key=KEY)
    assert actor.log_prob(OBS, 2) == actor.log_probs(OBS)[2]


@pytest.mark.parametrize(
    "kind", [rl.GaussianActor, rl.CompositeActor, rl.DeterministicActor, Squashed]
)
def test_cloning_actions_at_the_bounds_moves_towards_them(kind):
    space = rl.Box(-1, 1, (2,))
    actor = Squashed(jnp.zeros(2)) if kind is Squashed else kind(SEEN, space, hidden=(), key=KEY)
    action, agent = jnp.array([1.0, -1.0]), rl.BC(actor, learning_rate=0.1)
    new, info = eqx.filter_jit(agent.update)(batch_of(window([0], obs=OBS, action=action)), key=KEY)
    before, after = (x.act(OBS, key=KEY, explore=False) for x in (agent, new))
    assert np.isfinite(info.loss) and ((after - before) * action > 0).all()
    assert space.contains(new.act(OBS, key=KEY))


def test_a_distribution_far_from_0_has_a_finite_density_at_its_bounds():
    def actor(obs):
        return distrax.Transformed(Squashed(jnp.zeros(2))(obs), distrax.ScalarAffine(1050.0, 50.0))

    assert np.isfinite(with_method(actor, "log_prob").log_prob(OBS, jnp.array([1000.0, 1100.0])))


class Constant(eqx.Module):
    value: jax.Array = eqx.field(converter=jnp.asarray)

    def __call__(self, obs):
        return self.value

    def perturb(self, action, noise):
        return action + noise


class Slopes(eqx.Module):
    slopes: jax.Array = eqx.field(converter=jnp.asarray)

    def __call__(self, obs, action):
        return self.slopes * action


def two_steps():
    return batch_of(*(window([1.0], action=x) for x in (1.0, -2.0)))


def test_an_iql_update_by_hand():
    settings = {
        "learning_rate": 0.1,
        "gamma": 0.5,
        "expectile": 0.9,
        "beta": 2.0,
        "max_weight": 2.5,
    }
    agent = rl.IQL(
        Constant(0.0), Slopes([1.0, 2.0]), Constant(0.4), **settings, tau=0.0, optimizer=optax.sgd
    )
    new, info = agent.update(two_steps(), key=KEY)
    # The target is 1.2. The least values are 1 and -4, so the advantages are 0.6 and -4.4.
    assert_close(info.priorities, np.float32([(0.2 + 0.8) / 2, (3.2 + 5.2) / 2]))
    assert_close(new.value_network.value, np.float32(0.4 + 0.1 * (0.9 * 0.6 - 0.1 * 4.4)))
    assert_close(new.actor.value, np.float32(0.1 * (2.5 * 1 + np.exp(-8.8) * -2)))


def test_the_loss_of_td3_with_cloning_by_hand():
    agent = rl.TD3(
        Constant(0.5), Slopes([4.0, 9.0]), bc_alpha=2.5, learning_rate=0.1, optimizer=optax.sgd
    )
    new, info = agent.update_actor(two_steps(), key=KEY)
    assert_close(info.loss, np.float32((0.5**2 + 2.5**2) / 2 - 2.5))
    assert_close(new.actor.value, np.float32(0.5 - 0.1 * (2 * (0.5 + 0.5) - 2.5 * 4 / 2)))
    settings = {"bc_alpha": 2.5, "learning_rate": 0.1, "optimizer": optax.sgd}
    agent = rl.TD3(agent.actor, agent.critics, **settings, normalize_bc=True)
    new, _ = agent.update_actor(two_steps(), key=KEY)
    assert_close(new.actor.value, np.float32(0.5 - 0.1 * (2 / 3.25 - 2.5 * 4 / 2)))


def test_a_clone_keeps_to_the_mask():
    steps = rl.rollout(lambda obs, key: (obs.obs["digit"] + 1) % 3, Lock(), steps=6, key=KEY)[0]
    data = rl.ReplayBuffer(rl.example_transition(Lock()), 6).extend(steps)
    run, _ = train(
        rl.presets.bc(Lock(), data, hidden=(), learning_rate=0.1, batch_size=8, key=KEY), 30
    )
    assert rl.evaluate(run.agent, Lock(), episodes=1, key=KEY) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, low, high", [("bc", -0.9, -0.45), ("iql", -0.15, 0), ("td3_bc", -0.15, 0)]
)
def test_only_those_that_see_the_rewards_improve_on_random_play(name, low, high, optimized):
    data, preset = recorded(Aim(), 2_000), getattr(rl.presets, name)
    runs = eqx.filter_vmap(lambda key: preset(Aim(), data, batch_size=64, key=key))(keys(2))
    scores = rl.evaluate(train(runs, 1_500)[0].agent, Aim(), episodes=200, key=KEY).mean(1)
    assert ((low < scores) & (scores < high)).all(), scores
