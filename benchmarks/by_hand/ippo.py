"""PPO with shared parameters on a JaxMARL task, whose agents it takes for more environments."""

import functools

import jax
import jax.numpy as jnp
import jax.random as jr
import jaxmarl
from common.sizes import IPPO

from . import ppo

env = jaxmarl.make(IPPO.env)


def stacked(by_agent):
    return jnp.stack([by_agent[name] for name in env.agents])


def pooled(x):
    return x.reshape(-1, *x.shape[2:])


def step_one(key, state, actions):
    step_key, reset_key = jr.split(key)
    last, state, reward, done, _ = env.step_env(step_key, state, dict(zip(env.agents, actions)))
    restart = functools.partial(jnp.where, done["__all__"])
    obs, state = jax.tree.map(restart, env.reset(reset_key), (last, state))
    truncated = stacked(done)  # Only the time ends an episode.
    return state, (stacked(obs), stacked(reward), truncated & False, truncated, stacked(last))


class Worlds:
    def reset(self, key):
        obs, state = jax.vmap(env.reset)(jr.split(key, IPPO.envs))
        return pooled(jax.vmap(stacked)(obs)), state

    def step(self, key, state, action):
        keys, actions = jr.split(key, IPPO.envs), action.reshape(IPPO.envs, -1)
        state, outcome = jax.vmap(step_one)(keys, state, actions)
        obs, *rest = map(pooled, outcome)
        return obs, state, *rest


begin = functools.partial(ppo.begin, envs=Worlds(), sizes=IPPO, inputs=18, actions=5)
step = functools.partial(ppo.step, envs=Worlds(), sizes=IPPO)
