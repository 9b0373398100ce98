"""PPO with a GRU or an LSTM that actor and critic share. Only the recurrence is inside a loop."""

import functools

import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from common.sizes import RECURRENT

from .parts import Envs, descend, lambda_returns, layers, mlp, of_action

envs, SIZE = Envs(RECURRENT.env, RECURRENT.envs), RECURRENT.size
adam = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(3e-4))


def gru(of_input, of_output, state):
    (xr, xz, xn), (hr, hz, hn) = jnp.split(of_input, 3, -1), jnp.split(of_output, 3, -1)
    new = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
    return (new + jax.nn.sigmoid(xz + hz) * (state[0] - new),)


def lstm(of_input, of_output, state):
    i, f, g, o = jnp.split(of_input + of_output, 4, -1)
    content = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(content), content


def advance(params, of_input, state):
    return (gru if len(state) == 1 else lstm)(of_input, mlp(params["output"], state[0]), state)


def forget(done, state):
    return tuple(jnp.where(done[:, None], 0, x) for x in state)


def loss(params, first, obs, done, action, old_log_prob, advantage, target):
    def step(state, given):
        state = advance(params, given[0], state)
        return forget(given[1], state), state[0]

    features = jax.lax.scan(step, first, (mlp(params["input"], obs), done))[1]
    log_probs = jax.nn.log_softmax(mlp(params["actor"], features))
    ratio = jnp.exp(of_action(log_probs, action) - old_log_prob)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
    error = optax.l2_loss(mlp(params["critic"], features)[..., 0], target)
    return (0.5 * error - gain - 0.01 * entropy).mean()


def begin_with(gates, parts, key):
    key, env_key, *keys = jr.split(key, 6)
    params = {
        "input": layers(keys[0], 4, SIZE, gates * SIZE),
        "output": layers(keys[1], SIZE, gates * SIZE),
        "actor": layers(keys[2], SIZE, *RECURRENT.hidden, 2),
        "critic": layers(keys[3], SIZE, *RECURRENT.hidden, 1),
    }
    memory = tuple(jnp.zeros((envs.count, SIZE)) for _ in range(parts))
    return key, (params, adam.init(params)), (*envs.reset(env_key), memory)


BEGIN = {"gru": functools.partial(begin_with, 3, 1), "lstm": functools.partial(begin_with, 4, 2)}


def step(carry):
    key, learner, world = carry
    (key, collect_key, shuffle_key), params, first = jr.split(key, 3), learner[0], world[2]

    def collect(world, key):
        (obs, state, memory), (action_key, env_key) = world, jr.split(key)
        memory = advance(params, mlp(params["input"], obs), memory)
        log_probs = jax.nn.log_softmax(mlp(params["actor"], memory[0]))
        action = jr.categorical(action_key, log_probs)
        new_obs, state, *outcome, next_obs = envs.step(env_key, state, action)
        ahead = advance(params, mlp(params["input"], next_obs), memory)
        values = [mlp(params["critic"], x[0])[:, 0] for x in (memory, ahead)]
        done = outcome[1] | outcome[2]
        made = obs, done, action, of_action(log_probs, action), *values, outcome
        return (new_obs, state, forget(done, memory)), made

    world, steps = jax.lax.scan(collect, world, jr.split(collect_key, RECURRENT.horizon))
    *samples, value, next_value, outcome = steps
    returns = lambda_returns(*outcome, next_value, 0.95)
    advantages = returns - value
    samples += [(advantages - advantages.mean()) / (advantages.std() + 1e-8), returns]

    def minibatch(learner, rows):
        memory, sequences = tuple(x[rows] for x in first), (x[:, rows] for x in samples)
        return descend(adam, *learner, jax.grad(loss)(learner[0], memory, *sequences)), None

    keys = jr.split(shuffle_key, RECURRENT.epochs)
    order = jax.vmap(lambda key: jr.permutation(key, envs.count))(keys)
    order = order.reshape(RECURRENT.epochs * RECURRENT.minibatches, -1)
    return key, jax.lax.scan(minibatch, learner, order)[0], world
