"""PPO for discrete actions."""

import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from common.sizes import PPO

from .parts import Envs, epochs, lambda_returns, layers, mlp, of_action

envs = Envs(PPO.env, PPO.envs)
adam = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(3e-4))


def clipped_loss(critic, obs, log_prob, entropy, old_log_prob, advantage, target):
    ratio = jnp.exp(log_prob - old_log_prob)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
    return (0.5 * optax.l2_loss(mlp(critic, obs)[:, 0], target) - gain - 0.01 * entropy).mean()


def loss(params, obs, action, *rest):
    log_probs = jax.nn.log_softmax(mlp(params[0], obs))
    entropy = -(jnp.exp(log_probs) * log_probs).sum(1)
    return clipped_loss(params[1], obs, of_action(log_probs, action), entropy, *rest)


def begin(key, envs=envs, sizes=PPO, inputs=4, actions=2):
    key, env_key, actor_key, critic_key = jr.split(key, 4)
    widths = inputs, *sizes.hidden
    params = layers(actor_key, *widths, actions), layers(critic_key, *widths, 1)
    return key, (params, adam.init(params)), envs.reset(env_key)


def step(carry, envs=envs, sizes=PPO):
    key, learner, world = carry
    key, collect_key, shuffle_key = jr.split(key, 3)
    actor, _ = learner[0]

    def collect(world, key):
        (obs, state), (action_key, env_key) = world, jr.split(key)
        log_probs = jax.nn.log_softmax(mlp(actor, obs))
        action = jr.categorical(action_key, log_probs)
        new_obs, state, *outcome = envs.step(env_key, state, action)
        return (new_obs, state), (obs, action, of_action(log_probs, action), *outcome)

    world, steps = jax.lax.scan(collect, world, jr.split(collect_key, sizes.horizon))
    return key, learn(shuffle_key, loss, learner, steps, sizes), world


def learn(key, loss, learner, steps, sizes):
    _, critic = learner[0]
    obs, action, log_prob, *outcome, next_obs = steps
    returns = lambda_returns(*outcome, mlp(critic, next_obs)[..., 0], 0.95)
    advantages = returns - mlp(critic, obs)[..., 0]
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    samples = obs, action, log_prob, advantages, returns
    return epochs(key, loss, adam, learner, samples, sizes)
