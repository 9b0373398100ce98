"""The interface and the shared logic of replay buffers."""

import abc
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int32

from ..core._arguments import as_count, as_optional_count
from ..core._data import Batch, StoredMemory, Transition, stand_ins
from ..core._tracing import concrete_values, is_traced
from ..core._tree import replace
from ..core._types import Count, Key, Leaf, Self, Tree
from ._ring import Ids, Ring

Errors = ArrayLike | Sequence[ArrayLike]
SlotsAndWeights = tuple[Int32[Array, " batch"], Float[Array, " batch"]]


class AbstractBuffer(eqx.Module):
    """Stores the newest `capacity` items, and samples them with replacement."""

    _ring: eqx.AbstractVar[Ring]

    @property
    def capacity(self) -> int:
        """The maximum number of items stored, over all environments."""
        return self._ring.capacity

    @property
    def num_envs(self) -> int | None:
        """The length of the leading axis of one step, or `None` if it has no such axis."""
        return self._ring.num_envs

    @property
    def size(self) -> Leaf:
        """The number of items stored."""
        return self._ring.size

    @property
    def _has_frames(self) -> bool:
        return self._ring.frames is not None

    def add(self, item: Tree) -> Self:
        """Stores one step, whose leading axis is `num_envs` unless that is `None`."""
        return self._write(self._ring.flatten(item, (), "item"))

    def extend(self, items: Tree) -> Self:
        """Stores many steps: like `add`, with one more leading axis, time."""
        leaves = jax.tree.leaves(items)
        steps = np.shape(leaves[0])[:1] if leaves else ()
        return self._write(self._ring.flatten(items, steps or (1,), "items"))

    def fill(self, transitions: Transition) -> Self:
        """Stores recorded experience, such as demonstrations in NumPy arrays.

        Args:
            transitions: Steps in the order they were taken, along one leading axis. The last one
                counts as the end of an episode. A buffer of several environments splits them into
                one sequence for each, and repeats the first few steps to make the lengths equal.
        """
        if not isinstance(transitions, Transition):
            raise TypeError(f"`fill` takes an `rl.Transition`, got a {type(transitions).__name__}.")
        ring, steps = self._ring, np.shape(transitions.reward)[:1] or (1,)
        ring.check_single()
        kept = getattr(ring.example, "extras", None)
        if transitions.extras is None and isinstance(kept, StoredMemory):
            blank = jax.tree.map(lambda x: jnp.zeros(steps + x.shape, x.dtype), kept)
            transitions = replace(transitions, extras=blank)
        transitions = ring.checked(transitions, "transitions", steps)
        rows = -(-steps[0] // ring.width)
        if not 0 < rows * ring.width <= ring.capacity:
            raise ValueError(
                f"Cannot fill a buffer of {ring.capacity:,} with {steps[0]:,} steps: give at least "
                "one, and raise `capacity` to hold them all."
            )
        transitions = replace(transitions, truncated=transitions.truncated.at[-1].set(True))
        order = np.arange(rows * ring.width).reshape(ring.width, rows).T.ravel() % steps[0]
        items = jax.tree.map(lambda x: x[order], transitions)
        filled = self._end_episodes()._write(items)._end_episodes()
        if self._has_frames and not is_traced(filled):
            older = int(filled.size) - rows * ring.width
            if (lost := int(filled.num_lost) - older) > 0:
                raise ValueError(
                    f"{lost:,} of the {steps[0]:,} steps would lose their frames. Give the steps "
                    "in the order they were taken, check `frame_axis`, or raise `spare_frames`."
                )
        return filled

    def _end_episodes(self, where: ArrayLike = True) -> Self:
        """Marks the newest steps as truncated, so that no n-step sum runs on into later ones."""
        ring = self._ring
        newest = (ring.cursor - 1 - jnp.arange(ring.width)) % ring.capacity
        truncated = ring.items.truncated.at[newest].max((ring.size > 0) & where)
        return eqx.tree_at(lambda buffer: buffer._ring.items.truncated, self, truncated)

    def sample(self, batch_size: Count, *, key: Key, window: Count | None = None) -> Batch:
        """Draws items, or windows of consecutive steps of one environment.

        Any stored item can start a window, or for a recurrent agent every `stride`-th step. Windows
        run on across the ends of episodes. An empty buffer raises; under `jit`, where it cannot, it
        gives weights of 0.
        """
        self._ring.check_single()
        batch_size = as_count(batch_size, "batch_size")
        window = as_optional_count(window, "window")
        if not concrete_values(self.size).all():
            raise ValueError("Cannot sample from an empty buffer: `add` something first.")
        slots, weights = self._draw(batch_size, key)
        if self._has_frames:
            slots, weights = self._without_lost(slots, weights)
        items, mask = self._ring.read(slots, window)
        return Batch(items, mask, jnp.where(self.size > 0, weights, 0), self._ring.ids(slots))

    def _without_lost(self, slots: Array, weights: Array) -> SlotsAndWeights:
        """Replaces the draws whose frames were overwritten by the others, or by the newest item."""
        is_whole, newest = self._ring.is_whole(slots), self._ring.newest_start
        rows = stand_ins(is_whole)
        return jnp.where(is_whole.any(), slots[rows], newest), weights[rows] / weights[rows].max()

    @property
    def num_lost(self) -> Leaf:
        """How many of the oldest items cannot be drawn, since `spare_frames` have run out."""
        if self.size.ndim:
            return eqx.filter_vmap(lambda buffer: buffer.num_lost)(self)
        if not self._has_frames:
            return jnp.zeros_like(self.size)
        slots = jnp.arange(self.capacity, dtype=jnp.int32)
        return jnp.sum((slots < self.size) & ~self._ring.is_whole(slots), dtype=jnp.int32)

    def update_priorities(self, ids: Ids, errors: Errors, *, where: ArrayLike = True) -> Self:
        """Sets the priorities of sampled items. It does nothing on a `ReplayBuffer`.

        Of duplicate ids the largest error wins. An id whose slot has been overwritten since is
        ignored, and an error that is not finite leaves the old priority.

        Args:
            ids: `batch.ids`.
            errors: One for each id. Their signs do not matter.
            where: A boolean scalar. If false, the call has no effect. Use it instead of a
                `lax.cond`, which under `vmap` would copy the whole buffer.
        """
        self._ring.check_single()
        if not isinstance(ids, Ids):
            raise TypeError(f"`ids` must be `batch.ids` of a sample, got a {type(ids).__name__}.")
        errors = jnp.asarray(errors)
        if errors.shape != ids.slot.shape:
            raise ValueError(
                f"`errors` has shape {errors.shape}, but {ids.slot.shape} was expected: give one "
                "error for each id."
            )
        ids = jax.tree.map(jnp.ravel, ids)
        return self._prioritize(ids, errors.ravel(), jnp.asarray(where, bool))

    @abc.abstractmethod
    def _write(self, items: Tree) -> Self:
        """Stores checked items, which have one leading axis."""

    @abc.abstractmethod
    def _draw(self, batch_size: int, key: Key) -> SlotsAndWeights:
        """Samples slots, and returns them with their importance weights."""

    def _prioritize(self, ids: Ids, errors: Array, where: Array) -> Self:
        """Implements `update_priorities` for checked arguments. By default it does nothing."""
        return self
