"""PQN on MinAtar, with one convolution and a dense layer with layer norm."""

import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from common.sizes import PQN

from .parts import Envs, epochs, epsilon_greedy, lambda_returns, layers

envs = Envs(PQN.env, PQN.envs)
adam = optax.chain(optax.clip_by_global_norm(10.0), optax.adam(PQN.rate))
CHANNELS, ACTIONS = 4, 3


def q_values(params, obs):
    """The convolution is a product of patches and weights, which a CPU does fastest."""
    conv, dense, norm, head = params
    patches = [obs[:, i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
    x = jax.nn.relu(jnp.concatenate(patches, -1).reshape(-1, 9 * CHANNELS) @ conv[0] + conv[1])
    x = x.reshape(len(obs), -1) @ dense[0] + dense[1]
    return jax.nn.relu(jax.nn.standardize(x) * norm[0] + norm[1]) @ head[0] + head[1]


def loss(params, obs, action, target):
    return optax.l2_loss(q_values(params, obs)[jnp.arange(len(obs)), action], target).mean()


def begin(key):
    key, env_key, conv_key, mlp_key = jr.split(key, 4)
    dense, head = layers(mlp_key, 8 * 8 * 16, *PQN.hidden, ACTIONS)
    norm = jnp.ones(PQN.hidden), jnp.zeros(PQN.hidden)
    params = *layers(conv_key, 9 * CHANNELS, 16), dense, norm, head
    return key, (params, adam.init(params)), envs.reset(env_key)


def step(carry):
    key, learner, world = carry
    (key, collect_key, shuffle_key), params = jr.split(key, 3), learner[0]

    def collect(world, key):
        (obs, state), (action_key, env_key) = world, jr.split(key)
        action = epsilon_greedy(action_key, q_values(params, obs), PQN.epsilon)
        new_obs, state, *outcome, next_obs = envs.step(env_key, state, action)
        return (new_obs, state), (obs, action, *outcome, q_values(params, next_obs).max(1))

    world, (obs, action, *outcome) = jax.lax.scan(
        collect, world, jr.split(collect_key, PQN.horizon)
    )
    samples = obs, action, lambda_returns(*outcome, 0.65)
    return key, epochs(shuffle_key, loss, adam, learner, samples, PQN), world
