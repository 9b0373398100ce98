"""SAC, TD3 and XQC with a memory, against what their own `step` gives one step at a time."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqx_rl as rl

from ..helpers import KEY, assert_close, assert_same, differ, keys, train
from .test_recurrent import Noise, memory, stepping, update

ENV = rl.MapAction(Noise(), lambda action: (action[0] > 0).astype(int), rl.Box(-1, 1, (1,)))
SPACES = ENV.observation_space, ENV.action_space
SEQUENCES = {"sequence_length": 6, "burn_in": 4, "n_steps": 3}


def networks(kind, of_actor, of_critics):
    actor = kind(*SPACES, encoder=of_actor, hidden=(4,), key=KEY)
    return actor, rl.CriticEnsemble(*SPACES, encoder=of_critics, hidden=(4,), key=KEY)


@eqx.filter_jit
def sampled(agent, real=None):
    """Steps `[steps, 4]` from the middle of episodes, their first memory, and them as a batch."""

    def one(key):
        _, carry = rl.rollout(agent, ENV, steps=3, key=key)
        steps, _ = rl.rollout(agent, ENV, carry, steps=agent.window, key=jax.random.fold_in(key, 1))
        return steps, carry.memory

    steps, first = jax.vmap(one, out_axes=(1, 0))(keys(4))
    buffer = rl.ReplayBuffer(rl.example_transition(ENV, agent), 100, num_envs=4)
    ring = buffer.extend(jax.tree.map(lambda x: x[:real], steps))._ring
    weights = jnp.array([1, 0.5, 0.2, 0.9])
    return steps, first, rl.Batch(*ring.read(jnp.arange(4), agent.window), weights, None)


def td3():
    shared = memory()
    settings = {"optimizer": optax.sgd, "learning_rate": 1.0, "gamma": 0.9, "target_noise": 0}
    return rl.TD3(*networks(rl.DeterministicActor, shared, shared), **SEQUENCES, **settings)


def recalled(agent, obs, memory):
    return agent.recall(obs, memory)[0]


def values(agent, obs):
    return agent.reading.critics(obs, agent.reading.actor(obs))


def at_each_step(f, *values):
    return jax.vmap(jax.vmap(f))(*values)


def test_td3_descends_the_gradients_through_time_of_each_step_after_the_burn_in():
    agent = td3()
    steps, first, batch = sampled(agent)
    early, late = (jax.tree.map(lambda x, t=t: x[t], steps) for t in (slice(5), slice(4, None)))
    x = jax.device_get(late)
    assert x.terminated[:6].any() and (x.truncated & ~x.terminated)[:6].any()
    warm = jax.tree.map(lambda x: x[-1], stepping(agent, lambda a, o, m: m, early, first)[0])
    obs, next_obs = stepping(agent, recalled, late, warm)
    worth = np.asarray(at_each_step(lambda obs: values(agent, obs).min(), next_obs))

    def n_step(t, i, n):
        if x.terminated[t, i]:
            return x.reward[t, i]
        stops = n == 1 or x.truncated[t, i]
        return x.reward[t, i] + 0.9 * (worth[t, i] if stops else n_step(t + 1, i, n - 1))

    targets = np.array([[n_step(t, i, 3) for i in range(4)] for t in range(6)])

    def critic_loss(agent):
        obs, _ = stepping(agent, recalled, late, warm)
        errors = at_each_step(agent.reading.critics, obs, late.action)[:6] - targets[..., None]
        return jnp.mean((errors**2 / 2).mean((0, 2)) * batch.weights), jnp.abs(errors).mean(2)

    def actor_loss(agent):
        return -at_each_step(lambda obs: values(agent, obs)[0], obs)[:6].mean()

    gradient, errors = eqx.filter_jit(eqx.filter_grad(critic_loss, has_aux=True))(agent)
    new, info = eqx.filter_jit(rl.TD3.update_critics)(agent, batch, key=KEY)
    assert differ(new.critics.encoder.cell, agent.critics.encoder.cell)
    assert_close(*(jax.tree.leaves(x.critics) for x in (new, descended(agent, gradient))))
    assert_close(info.priorities, 0.9 * errors.max(0) + 0.1 * errors.mean(0))

    gradient = eqx.filter_jit(eqx.filter_grad(actor_loss))(agent)
    new, _ = eqx.filter_jit(rl.TD3.update_actor)(agent, batch, key=KEY)
    assert_close(new.actor.mlp, descended(agent, gradient).actor.mlp)
    assert_same(new.actor.encoder, agent.actor.encoder)

    # Of windows that end in the burn-in, the critics learn nothing.
    cut = dataclasses.replace(batch, mask=batch.mask.at[:, 4:].set(False))
    new, _ = eqx.filter_jit(rl.TD3.update_critics)(agent, cut, key=KEY)
    assert_same(new.critics, agent.critics)


def descended(agent, gradient):
    return eqx.apply_updates(agent, jax.tree.map(jnp.negative, gradient))


@pytest.mark.slow
def test_steps_beyond_the_stored_data_do_not_reach_a_batch_norm():
    sizes = {"hidden": (4,), "num_atoms": 5, "recurrent": eqx.nn.GRUCell(4, 4, key=KEY)}
    agent = rl.presets.xqc(ENV, **sizes, **SEQUENCES, capacity=64, key=KEY).agent.unwrapped
    agent = eqx.tree_at(lambda x: x.since_actor, agent, agent.actor_period)
    _, _, batch = sampled(agent, real=8)
    beyond = jnp.where(batch.mask[..., None], batch.items.obs, 9)
    changed = eqx.tree_at(lambda x: (x.items.obs, x.items.next_obs), batch, (beyond, beyond))
    batch = eqx.tree_at(lambda x: x.items.next_obs, batch, batch.items.obs)
    new, _ = update(agent, batch)
    assert differ(new.actor.mlp, agent.actor.mlp)
    assert_same(update(agent, changed)[0].networks, new.networks)


def test_a_memory_that_is_not_one_for_both_is_refused():
    for encoders in (memory(), None), (None, memory()), (memory(), memory()):
        agent = rl.SAC(*networks(rl.GaussianActor, *encoders))
        with pytest.raises(TypeError, match="give the same `RecurrentEncoder` to both"):
            agent.check_spaces(*SPACES)
        with pytest.raises(TypeError, match="give the same `RecurrentEncoder` to both"):
            agent.step(jnp.zeros(2), agent.start(key=KEY), key=KEY)
    value_network = rl.ValueNetwork(SPACES[0], hidden=(), key=KEY)
    with pytest.raises(TypeError, match="IQL learns from single steps"):
        rl.IQL(*networks(rl.GaussianActor, None, memory()), value_network)
    with pytest.raises(TypeError, match="`burn_in` is for a network with a memory"):
        rl.presets.sac(ENV, burn_in=4, key=KEY)


class Sign(rl.AbstractEnv):
    """Shows a sign once, and two steps later pays the action times that."""

    observation_space = action_space = property(lambda self: rl.Box(-1, 1, (1,)))

    def reset(self, *, key):
        sign = jax.random.rademacher(key, (1,), float)
        return (sign, 0), sign

    def step(self, state, action, *, key):
        sign, time = state
        reward = (time == 2) * (sign * action).sum()
        return (sign, time + 1), rl.Step(jnp.zeros(1), reward, time == 2, False)


@pytest.mark.slow
def test_sac_learns_to_remember_with_attention():
    cell = rl.AttentionCell(8, 8, window=4, num_heads=2, latent_size=4, key=KEY)
    sizes = {"hidden": (16,), "sequence_length": 6, "burn_in": 0, "capacity": 2048}
    run = rl.presets.sac(Sign(), recurrent=cell, **sizes, temperature=0.05, key=KEY)
    run, _ = train(run, 1500, donate=True)
    assert (rl.evaluate(run.agent, Sign(), episodes=16, key=KEY) > 0.5).all()
