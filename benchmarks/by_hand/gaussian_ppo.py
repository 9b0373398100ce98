"""PPO for Pendulum's one continuous action."""

import jax
import jax.numpy as jnp
import jax.random as jr
from common.sizes import SMALL_PPO

from .parts import Envs, layers, mlp
from .ppo import adam, clipped_loss, learn

envs = Envs(SMALL_PPO.env, SMALL_PPO.envs)


def log_density(actor, obs, action):
    network, log_std = actor
    return jax.scipy.stats.norm.logpdf(action, mlp(network, obs), jnp.exp(log_std))[..., 0]


def loss(params, obs, action, *rest):
    actor, critic = params
    entropy = actor[1]
    return clipped_loss(critic, obs, log_density(actor, obs, action), entropy, *rest)


def begin(key):
    key, env_key, actor_key, critic_key = jr.split(key, 4)
    widths = 3, *SMALL_PPO.hidden, 1
    params = (layers(actor_key, *widths), jnp.zeros(())), layers(critic_key, *widths)
    return key, (params, adam.init(params)), envs.reset(env_key)


def step(carry):
    key, learner, world = carry
    key, collect_key, shuffle_key = jr.split(key, 3)
    actor, _ = learner[0]

    def collect(world, key):
        obs, state = world
        action_key, env_key = jr.split(key)
        action = mlp(actor[0], obs) + jnp.exp(actor[1]) * jr.normal(action_key, (envs.count, 1))
        new_obs, state, *outcome = envs.step(env_key, state, 2 * action)
        return (new_obs, state), (obs, action, *outcome)

    world, steps = jax.lax.scan(collect, world, jr.split(collect_key, SMALL_PPO.horizon))
    obs, action, *outcome = steps
    steps = obs, action, log_density(actor, obs, action), *outcome
    return key, learn(shuffle_key, loss, learner, steps, SMALL_PPO), world
