"""Replaying recorded steps, alone or mixed with a run's own."""

import functools
from typing import Any, TypeAlias, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array

from ..agents._base import AbstractAgent
from ..agents._scaled_rewards import scaled_envs
from ..backend._loops import bounded_loop
from ..backend._random import split
from ..backend._shared import share
from ..buffers._base import AbstractBuffer
from ..buffers._episodes import EpisodeIndex
from ..buffers._ring import Ids, Ring
from ..core._data import Batch, Transition
from ..support._tree import as_arrays, copy, replace, select
from ..support._types import Coefficient, Flag, Key, Obs, Tree

ReplayAgent: TypeAlias = Any
"""An `AbstractReplayAgent`, or a wrapper or a team that forwards to one."""

Recorded: TypeAlias = Any
"""A run's dataset in any of its forms: as given, shared by members, or placed on the devices."""

_ROWS = 1_024  # The steps of each sequence that `observe` is given at once.


def as_shared(buffer: AbstractBuffer) -> AbstractBuffer:
    """`buffer` with one copy of its steps for all members. Priorities are each member's own."""

    def is_fixed(node: object) -> bool:
        return isinstance(node, Ring | EpisodeIndex)

    buffer = buffer._with_breaks()
    return jax.tree.map(lambda x: share(x) if is_fixed(x) else copy(x), buffer, is_leaf=is_fixed)


@eqx.filter_jit
def observe_stored(agent: AbstractAgent, ring: Ring, is_due: Flag | bool) -> AbstractAgent:
    """Shows `agent` every step, a block at a time so that none is copied whole.

    The steps come in as many sequences side by side as the agent keeps returns for.
    """
    if type(agent).observe is AbstractAgent.observe:
        return agent
    lanes = scaled_envs(agent) or ring.width
    length = jnp.maximum(ring.size // ring.width, 1)
    count = length * ring.width
    rows = jnp.where(is_due & (ring.size > 0), -(-count // lanes), 0)

    def observe(size: int, carry: tuple[AbstractAgent, Array]) -> tuple[AbstractAgent, Array]:
        agent, row = carry
        lane, offset = jnp.meshgrid(*(jnp.arange(n, dtype=jnp.int32) for n in (lanes, size)))
        env, time = jnp.divmod((lane * rows + row + offset).ravel() % count, length)
        slots = (ring.cursor - count + time * ring.width + env) % ring.capacity
        steps = ring.read(slots, None)[0]
        steps = replace(steps, truncated=steps.truncated | (time == length - 1))
        return agent.observe(steps), row + size

    carry = (agent, jnp.int32(0))
    most = -(-ring.capacity // lanes)
    if most >= _ROWS:
        carry = bounded_loop(rows // _ROWS, most // _ROWS, functools.partial(observe, _ROWS), carry)
    carry = bounded_loop(rows % _ROWS, min(most, _ROWS), functools.partial(observe, 1), carry)
    return select(is_due, carry[0], agent).with_episodes_ended(is_due)


@final
class Dataset(eqx.Module):
    """Draws from `data` or, beside an `online` buffer, the first `share` of each batch's rows."""

    data: AbstractBuffer
    online: AbstractBuffer | None = None
    share: Coefficient | None = None

    def sample_for(self, agent: ReplayAgent, size: int, key: Key) -> Batch:
        data_key, online_key = split(key)
        batch = _with_extras(agent, self.data.sample(size, key=data_key, window=agent.window))
        if self.online is None or self.share is None:
            return batch
        own = self.online.sample(size, key=online_key, window=agent.window)
        optional = "extras", "info", "novelty"
        lacking = {x: None for x in optional if getattr(own.items, x) is None}
        batch = replace(batch, items=replace(batch.items, **lacking))
        is_data = jnp.arange(size) + 0.5 < self.share * size
        # A buffer ignores the priority of a slot of -1.
        ids = [
            replace(x.ids, slot=jnp.where(is_drawn, x.ids.slot, -1))
            for x, is_drawn in [(batch, is_data), (own, ~is_data)]
        ]
        return replace(jax.vmap(select)(is_data, batch, own), ids=ids)

    def update_priorities(self, ids: Tree, errors: Array, *, where: Flag | bool) -> "Dataset":
        if self.online is None:
            return replace(self, data=self.data.update_priorities(ids, errors, where=where))
        pairs = zip((self.data, self.online), ids)
        data, online = (x.update_priorities(own, errors, where=where) for x, own in pairs)
        return replace(self, data=data, online=online)


def _with_extras(agent: AbstractAgent, batch: Batch) -> Batch:
    """Steps that have no extras get those of the agent, as if each began an episode.

    A step's key follows from its slot, so that a mask of `BootstrappedDQN` stays the same.
    """
    steps: Transition = batch.items
    ids: Ids = batch.ids

    def extras(obs: Obs, slot: Array) -> Tree:
        start_key, key = split(jr.fold_in(jr.key(0), slot))
        return as_arrays(agent.step(obs, agent.start(key=start_key), key=key)[2])

    if steps.extras is not None:
        return batch
    made = jax.vmap(jax.vmap(extras, (0, None)))(steps.obs, ids.slot)
    return replace(batch, items=replace(steps, extras=made))
