"""Soft actor-critic with a learned temperature."""

import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from common.sizes import SAC

from .parts import Envs, columns, descend, layers, mlp, write

envs, adam = Envs(SAC.env, 1), optax.adam(3e-4)


def sample(actor, obs, key):
    mean, log_std = mlp(actor, obs).T
    log_std, noise = jnp.clip(log_std, -20, 2), jr.normal(key, mean.shape)
    draw = mean + jnp.exp(log_std) * noise
    log_slope = 2 * (jnp.log(2) - draw - jax.nn.softplus(-2 * draw))
    return jnp.tanh(draw)[:, None], jax.scipy.stats.norm.logpdf(noise) - log_std - log_slope


def values(critics, obs, action):
    return jax.vmap(mlp, (0, None))(critics, jnp.concatenate([obs, action], 1))[..., 0]


def begin(key, sizes=SAC):
    key, env_key, actor_key, critic_key = jr.split(key, 4)
    actor = layers(actor_key, 3, *sizes.hidden, 2)
    critics = jax.vmap(lambda key: layers(key, 4, *sizes.hidden, 1))(
        jr.split(critic_key, sizes.critics)
    )
    learners = [(x, adam.init(x)) for x in (actor, critics, jnp.zeros(()))]
    store = columns(sizes.capacity, (3,), ((1,), float))
    return key, *learners, critics, store, *envs.reset(env_key), jnp.int32(0)


def step(carry, sizes=SAC):
    key, actor, critics, log_temperature, target, store, obs, state, t = carry
    key, act_key, env_key, slot_key, next_key, actor_key = jr.split(key, 6)
    action, _ = sample(actor[0], obs, act_key)
    new_obs, state, reward, terminated, _, next_obs = envs.step(env_key, state, 2 * action)
    store = write(store, (obs, action, reward, next_obs, terminated), t % sizes.capacity)
    slots = jr.randint(slot_key, (sizes.batch,), 0, jnp.minimum(t + 1, sizes.capacity))
    obs, action, reward, next_obs, terminated = (column[slots] for column in store)
    temperature = jnp.exp(log_temperature[0])
    next_action, log_prob = sample(actor[0], next_obs, next_key)
    next_value = values(target, next_obs, next_action).min(0) - temperature * log_prob
    goal = reward + 0.99 * ~terminated * next_value
    grads = jax.grad(lambda x: optax.l2_loss(values(x, obs, action) - goal[None]).mean())(
        critics[0]
    )
    critics = descend(adam, *critics, grads)

    def actor_loss(params):
        action, log_prob = sample(params, obs, actor_key)
        loss = temperature * log_prob - values(critics[0], obs, action).min(0)
        return loss.mean(), -log_prob.mean()

    grads, entropy = jax.grad(actor_loss, has_aux=True)(actor[0])
    actor = descend(adam, *actor, grads)
    log_temperature = descend(adam, *log_temperature, temperature * (entropy + 1))
    target = optax.incremental_update(critics[0], target, 0.005)
    return key, actor, critics, log_temperature, target, store, new_obs, state, t + 1
