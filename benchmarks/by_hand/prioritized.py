"""Double DQN with a 1-step and a 3-step loss, drawn by priority from a tree of two levels."""

import jax
import jax.numpy as jnp
import jax.random as jr
from common.sizes import DQN

from . import dqn
from .parts import descend, write

WIDTH = 200  # It divides the capacity.


def begin(key):
    key, params, target, moments, store, *rest = dqn.begin(key)
    store += [jnp.zeros(DQN.capacity, bool), jnp.zeros(DQN.capacity)]  # Truncations and priorities.
    return key, params, target, moments, store, *rest, jnp.zeros(DQN.capacity // WIDTH), 1.0


def choose(key, priorities):
    ends = priorities.cumsum(-1)
    point = jr.uniform(key, (DQN.batch, 1)) * ends[..., -1:]
    return ((ends <= point) & (ends < ends[..., -1:])).sum(-1)


def resum(sums, priorities, slots):
    rows = slots // WIDTH
    return sums.at[rows].set(priorities.reshape(-1, WIDTH)[rows].sum(1))


def n_steps(store, slots, later):
    """The reward, next observation and discount after one step, and after up to three."""
    _, _, reward, next_obs, terminated, truncated, _ = store
    total, discount, last = reward[slots], 0.99 * ~terminated[slots], slots
    one = total, next_obs[slots], discount
    for n in (1, 2):
        goes_on = ~(terminated[last] | truncated[last]) & (later >= n)
        last = jnp.where(goes_on, (last + DQN.envs) % DQN.capacity, last)
        total += goes_on * discount * reward[last]
        discount *= jnp.where(goes_on, 0.99 * ~terminated[last], 1)
    return one, (total, next_obs[last], discount)


def step(carry):
    key, params, target, moments, store, obs, state, t, sums, most = carry
    key, coin_key, action_key, env_key, row_key, slot_key = jr.split(key, 6)
    action, start = dqn.act(coin_key, action_key, params, obs), t * DQN.envs % DQN.capacity
    new_obs, state, reward, *ends, next_obs = dqn.envs.step(env_key, state, action)
    store = write(store, (obs, action, reward, next_obs, *ends, jnp.full(DQN.envs, most)), start)
    sums = resum(sums, store[-1], start[None])
    rows = choose(row_key, sums)
    slots = rows * WIDTH + choose(slot_key, store[-1].reshape(-1, WIDTH)[rows])
    weights = (store[-1][slots].min() / store[-1][slots]) ** 0.4
    aheads = n_steps(store, slots, (start + DQN.envs - 1 - slots) % DQN.capacity // DQN.envs)

    def loss(params):
        each = sum(dqn.losses(params, target, store[0][slots], store[1][slots], *x) for x in aheads)
        return (weights * each).mean(), each

    grads, errors = jax.grad(loss, has_aux=True)(params)
    params, moments = descend(dqn.adam, params, moments, grads)
    priorities = (errors + 1e-6) ** 0.6
    store[-1] = store[-1].at[slots].set(priorities)
    sums, most = resum(sums, store[-1], slots), jnp.maximum(most, priorities.max())
    target = dqn.follow(target, params, t)
    return key, params, target, moments, store, new_obs, state, t + 1, sums, most
