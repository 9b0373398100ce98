"""The steps of a whole team in one row of a buffer, for an agent that learns from them together."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..core._data import Transition, unmask
from ..core._world import indices
from ..support._tree import replace
from ..support._types import Obs


def packed(steps: Transition) -> Transition:
    """A world's steps with one copy of its state, in place of each agent's `critic_obs`."""
    if steps.critic_obs is None:
        return steps
    agent_axis = steps.terminated.ndim
    worlds = steps.critic_obs["world"], steps.next_critic_obs["world"]
    world, next_world = jax.tree.map(lambda x: jnp.take(x, 0, agent_axis), worlds)
    return replace(steps, critic_obs=world, next_critic_obs=next_world)


def unpacked(steps: Transition) -> Transition:
    """The inverse of `packed`."""
    if steps.critic_obs is None:
        return steps
    shape = steps.reward.shape
    agent_axis = len(shape) - 1
    index = indices(shape[-1])

    def for_each_agent(x: Array) -> Array:
        return jnp.broadcast_to(jnp.expand_dims(x, agent_axis), shape + x.shape[agent_axis:])

    def critic_obs(obs: Obs, world: Obs) -> Obs:
        return {
            "index": jnp.broadcast_to(index, shape + index.shape[1:]),
            "own": unmask(obs)[0],
            "world": jax.tree.map(for_each_agent, world),
        }

    return replace(
        steps,
        critic_obs=critic_obs(steps.obs, steps.critic_obs),
        next_critic_obs=critic_obs(steps.next_obs, steps.next_critic_obs),
    )


def joined(step: Transition, num_agents: int) -> Transition:
    """One agent's example step as a world's. The ends of an episode are for all at once."""
    each = jax.tree.map(lambda x: jnp.broadcast_to(x, (num_agents, *x.shape)), step)
    return replace(
        each, terminated=step.terminated, truncated=step.truncated, next_active=each.active
    )
