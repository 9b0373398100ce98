"""PPO for discrete actions."""

import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from common.sizes import PPO

from .parts import Envs, epochs, lambda_returns, layers, mlp, of_action

envs = Envs(PPO.env, PPO.envs)
adam = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(3e-4))


def loss(params, obs, action, old_log_prob, advantage, target):
    log_probs = jax.nn.log_softmax(mlp(params[0], obs))
    ratio = jnp.exp(of_action(log_probs, action) - old_log_prob)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
    entropy = -(jnp.exp(log_probs) * log_probs).sum(1)
    return (0.5 * optax.l2_loss(mlp(params[1], obs)[:, 0], target) - gain - 0.01 * entropy).mean()


def begin(key, envs=envs, sizes=PPO, inputs=4, actions=2):
    key, env_key, actor_key, critic_key = jr.split(key, 4)
    widths = inputs, *sizes.hidden
    params = layers(actor_key, *widths, actions), layers(critic_key, *widths, 1)
    return key, (params, adam.init(params)), envs.reset(env_key)


def step(carry, envs=envs, sizes=PPO):
    key, learner, world = carry
    (key, collect_key, shuffle_key), (actor, critic) = jr.split(key, 3), learner[0]

    def collect(world, key):
        (obs, state), (action_key, env_key) = world, jr.split(key)
        log_probs = jax.nn.log_softmax(mlp(actor, obs))
        action = jr.categorical(action_key, log_probs)
        new_obs, state, *outcome = envs.step(env_key, state, action)
        return (new_obs, state), (obs, action, of_action(log_probs, action), *outcome)

    world, steps = jax.lax.scan(collect, world, jr.split(collect_key, sizes.horizon))
    obs, action, log_prob, *outcome, next_obs = steps
    returns = lambda_returns(*outcome, mlp(critic, next_obs)[..., 0], 0.95)
    advantages = returns - mlp(critic, obs)[..., 0]
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    samples = obs, action, log_prob, advantages, returns
    return key, epochs(shuffle_key, loss, adam, learner, samples, sizes), world
