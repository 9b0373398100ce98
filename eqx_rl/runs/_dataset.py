"""Replaying recorded steps, alone or mixed with a run's own."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array

from ..agents._base import AbstractAgent
from ..buffers._base import AbstractBuffer
from ..buffers._episodes import EpisodeIndex
from ..buffers._ring import Ids, Ring
from ..core._data import Batch, Transition
from ..core._random import split
from ..core._shared import share
from ..core._tree import as_arrays, copy, replace, select
from ..core._types import Coefficient, Flag, Key, Obs, Tree


def as_shared(buffer: AbstractBuffer) -> AbstractBuffer:
    """`buffer` with one copy of its steps for all members. Priorities are each member's own."""

    def is_fixed(node: object) -> bool:
        return isinstance(node, Ring | EpisodeIndex)

    return jax.tree.map(lambda x: share(x) if is_fixed(x) else copy(x), buffer, is_leaf=is_fixed)


@final
class Dataset(eqx.Module):
    """Draws from `data` or, beside an `online` buffer, the first `share` of each batch's rows."""

    data: AbstractBuffer
    online: AbstractBuffer | None = None
    share: Coefficient | None = None

    def sample_for(self, agent: Tree, size: int, key: Key) -> Batch:
        data_key, online_key = split(key)
        batch = _with_extras(agent, self.data.sample(size, key=data_key, window=agent.window))
        if self.online is None or self.share is None:
            return batch
        own = self.online.sample(size, key=online_key, window=agent.window)
        lacking = {x: None for x in ("extras", "info") if getattr(own.items, x) is None}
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
