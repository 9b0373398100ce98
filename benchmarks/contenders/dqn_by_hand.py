"""The DQN workload as one hand-written loop, with `x @ W` weights and one device for each core."""

import itertools

from harness import serve, spread, use_all_cores

use_all_cores()

import gymnax  # noqa: E402
import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import jax.random as jr  # noqa: E402
import optax  # noqa: E402

ENVS, BATCH = 8, 64
env, env_params = gymnax.make("CartPole-v1")
adam = optax.adam(1e-3)


def q_values(params, x):
    for weight, bias in params[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return x @ params[-1][0] + params[-1][1]


def loss(params, target, obs, action, reward, next_obs, terminated):
    rows = jnp.arange(BATCH)
    best = q_values(jax.lax.stop_gradient(params), next_obs).argmax(1)
    goal = reward + 0.99 * ~terminated * q_values(target, next_obs)[rows, best]
    return optax.huber_loss(q_values(params, obs)[rows, action], goal).mean()


def setup(members, capacity, iterations):
    def begin(key):
        key, env_key, *layer_keys = jr.split(key, 5)
        params = [
            (jr.uniform(k, (a, b), minval=-1) / a**0.5, jnp.zeros(b))
            for (a, b), k in zip(itertools.pairwise((4, 64, 64, 2)), layer_keys)
        ]
        obs, state = jax.vmap(env.reset, (0, None))(jr.split(env_key, ENVS), env_params)
        kinds = [((4,), float), ((), int), ((), float), ((4,), float), ((), bool)]
        store = [jnp.zeros((capacity, *shape), dtype) for shape, dtype in kinds]
        return key, params, params, adam.init(params), store, obs, state, jnp.int32(0)

    def step(carry, _):
        key, params, target, moments, store, obs, state, t = carry
        key, coin_key, action_key, env_key, sample_key = jr.split(key, 5)
        explore = jr.uniform(coin_key, (ENVS,)) < 0.1
        random = jr.randint(action_key, (ENVS,), 0, 2)
        action = jnp.where(explore, random, q_values(params, obs).argmax(1))
        new_obs, state, reward, terminated, _, info = jax.vmap(env.step, (0, 0, 0, None))(
            jr.split(env_key, ENVS), state, action, env_params
        )
        rows = obs, action, reward, info["final_observation"], terminated
        store = [
            jax.lax.dynamic_update_slice_in_dim(column, new, t * ENVS % capacity, 0)
            for column, new in zip(store, rows)
        ]
        slots = jr.randint(sample_key, (BATCH,), 0, jnp.minimum((t + 1) * ENVS, capacity))
        grads = jax.grad(loss)(params, target, *(column[slots] for column in store))
        changes, moments = adam.update(grads, moments)
        params = optax.apply_updates(params, changes)
        target = jax.tree.map(lambda new, old: jnp.where(t % 50 == 0, new, old), params, target)
        return (key, params, target, moments, store, new_obs, state, t + 1), None

    carry = spread(begin, members)(jr.split(jr.key(0), members))
    advance = spread(lambda carry: jax.lax.scan(step, carry, length=iterations)[0], members)

    def work():
        nonlocal carry
        carry = jax.block_until_ready(advance(carry))
        return members * iterations

    return work


serve(setup)
