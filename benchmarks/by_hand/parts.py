"""What the hand-written loops share: `x @ W` networks, environments, and columns of replay."""

import itertools

import gymnax
import jax
import jax.numpy as jnp
import jax.random as jr
import optax


def layers(key, *sizes):
    shapes = list(itertools.pairwise(sizes))
    return [
        (jr.uniform(k, (a, b), minval=-1) / a**0.5, jnp.zeros(b))
        for (a, b), k in zip(shapes, jr.split(key, len(shapes)))
    ]


def mlp(params, x):
    for weight, bias in params[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return x @ params[-1][0] + params[-1][1]


def descend(optimizer, params, moments, grads):
    changes, moments = optimizer.update(grads, moments)
    return optax.apply_updates(params, changes), moments


class Envs:
    """Copies of a gymnax task, which reset by themselves."""

    def __init__(self, name, count):
        (self.env, self.params), self.count = gymnax.make(name), count

    def reset(self, key):
        return jax.vmap(self.env.reset, (0, None))(jr.split(key, self.count), self.params)

    def step(self, key, state, action):
        """The next observation and state, the reward, both kinds of end, and the true successor."""
        step = jax.vmap(self.env.step, (0, 0, 0, None))
        *outcome, info = step(jr.split(key, self.count), state, action, self.params)
        return *outcome, info["final_observation"]


def columns(capacity, obs, action):
    """Of observations, actions, rewards, next observations and terminations."""
    kinds = [(obs, float), action, ((), float), (obs, float), ((), bool)]
    return [jnp.zeros((capacity, *shape), dtype) for shape, dtype in kinds]


def write(store, rows, start):
    return [jax.lax.dynamic_update_slice_in_dim(x, new, start, 0) for x, new in zip(store, rows)]


def epsilon_greedy(key, values, epsilon):
    coin_key, action_key = jr.split(key)
    random = jr.randint(action_key, values.shape[:1], 0, values.shape[1])
    return jnp.where(jr.uniform(coin_key, values.shape[:1]) < epsilon, random, values.argmax(1))


def lambda_returns(reward, terminated, truncated, next_value, lambda_):
    def backup(later, step):
        reward, ends, value = step
        now = reward + 0.99 * jnp.where(ends, value, (1 - lambda_) * value + lambda_ * later)
        return now, now

    steps = reward, terminated | truncated, jnp.where(terminated, 0, next_value)
    return jax.lax.scan(backup, next_value[-1], steps, reverse=True)[1]


def epochs(key, loss, optimizer, learner, samples, sizes):
    """`learner` is parameters and moments, and `samples` are `[steps, envs, ...]`."""
    samples = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), samples)
    order = jax.vmap(lambda key: jr.permutation(key, len(samples[0])))(jr.split(key, sizes.epochs))

    def minibatch(learner, rows):
        grads = jax.grad(loss)(learner[0], *(x[rows] for x in samples))
        return descend(optimizer, *learner, grads), None

    return jax.lax.scan(minibatch, learner, order.reshape(sizes.epochs * sizes.minibatches, -1))[0]


def of_action(log_probs, action):
    return jnp.take_along_axis(log_probs, action[..., None], -1)[..., 0]
