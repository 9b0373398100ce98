"""Double DQN from uniform replay."""

import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from common.sizes import DQN

from .parts import Envs, columns, descend, layers, mlp, write

envs, adam = Envs(DQN.env, DQN.envs), optax.adam(DQN.rate)


def losses(params, target, obs, action, reward, next_obs, discount):
    rows = jnp.arange(DQN.batch)
    best = mlp(jax.lax.stop_gradient(params), next_obs).argmax(1)
    goal = reward + discount * mlp(target, next_obs)[rows, best]
    return optax.huber_loss(mlp(params, obs)[rows, action], goal)


def begin(key):
    key, env_key, net_key = jr.split(key, 3)
    params, store = layers(net_key, 4, *DQN.hidden, 2), columns(DQN.capacity, (4,), ((), int))
    return key, params, params, adam.init(params), store, *envs.reset(env_key), jnp.int32(0)


def act(coin_key, action_key, params, obs):
    explore = jr.uniform(coin_key, (DQN.envs,)) < DQN.epsilon
    return jnp.where(explore, jr.randint(action_key, (DQN.envs,), 0, 2), mlp(params, obs).argmax(1))


def follow(target, params, t):
    due = t % DQN.target_period == 0
    return jax.tree.map(lambda new, old: jnp.where(due, new, old), params, target)


def step(carry):
    key, params, target, moments, store, obs, state, t = carry
    key, coin_key, action_key, env_key, sample_key = jr.split(key, 5)
    action = act(coin_key, action_key, params, obs)
    new_obs, state, reward, terminated, _, next_obs = envs.step(env_key, state, action)
    store = write(store, (obs, action, reward, next_obs, terminated), t * DQN.envs % DQN.capacity)
    slots = jr.randint(sample_key, (DQN.batch,), 0, jnp.minimum((t + 1) * DQN.envs, DQN.capacity))
    *batch, ended = (column[slots] for column in store)
    grads = jax.grad(lambda params: losses(params, target, *batch, 0.99 * ~ended).mean())(params)
    params, moments = descend(adam, params, moments, grads)
    return key, params, follow(target, params, t), moments, store, new_obs, state, t + 1
