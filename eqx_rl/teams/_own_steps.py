"""One agent's own steps in a shared world, and learning from those in which it was active."""

import equinox as eqx
import jax
import jax.numpy as jnp

from ..core._data import Batch, StoredMemory, Transition, stand_ins
from ..support._tree import replace, select
from ..support._types import Key, Tree


def with_ends_for_each(steps: Transition) -> Transition:
    """A world's steps with a copy of its end flags for each agent."""
    terminated, truncated = (
        jnp.broadcast_to(flag[..., None], steps.reward.shape)
        for flag in (steps.terminated, steps.truncated)
    )
    return replace(steps, terminated=terminated, truncated=truncated)


def with_own_ends(steps: Transition) -> Transition:
    """A world's steps with end flags for each agent, for whom leaving is a termination."""
    steps = with_ends_for_each(steps)
    if steps.next_active is None:
        return steps
    return replace(steps, terminated=steps.terminated | ~steps.next_active, next_active=None)


def update_if_active(agent: Tree, experience: Batch | Transition, key: Key) -> tuple[Tree, Tree]:
    """`agent.update`, unless no step is active. A batch's other windows give way to active ones.

    Rollouts and a memory's sequences must stay whole, so there the loss reads `active` itself.
    """
    if isinstance(experience, Batch):
        steps = experience.items
    else:
        steps = experience
    if not isinstance(steps, Transition) or steps.active is None:
        return agent.update(experience, key=key)
    if not isinstance(experience, Batch):
        updated, info = agent.update(experience, key=key)
        return select(steps.active.any(), updated, agent), info
    active = steps.active.reshape(len(steps.active), -1)
    are_whole = isinstance(steps.extras, StoredMemory)
    is_active = active.any(1) if are_whole else active[:, 0]
    rows = stand_ins(is_active)
    if are_whole:
        batch = experience
    else:
        batch = jax.tree.map(lambda x: x[rows], experience)
    # Idle steps end with the least priority, and so the weight that all others are divided by.
    batch = replace(
        batch, weights=batch.weights / jnp.maximum(experience.weights[rows].max(), 1e-30)
    )
    updated, info = agent.update(batch, key=key)
    info = eqx.tree_at(lambda x: x.priorities, info, jnp.where(is_active, info.priorities, 0))
    return select(is_active.any(), updated, agent), info
