"""Sampling slots in proportion to their priorities, in logarithmic time."""

import itertools
from typing import final

import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, Int32, Integer

from ..backend._kernels import fence
from ..backend._random import fused
from ..backend._storage import AbstractStorage
from ..support._eager import full
from ..support._tree import default_float, replace
from ..support._types import Key

_BITS = 4
_FANOUT = 2**_BITS
Slots = Integer[Array, " batch"]
Priorities = Float[Array, " batch"]


@final
class SumTree(AbstractStorage):
    """A 16-way tree over the priorities of slots, in which each node is the sum of its children.

    `levels[0]` holds the slots' priorities and `levels[-1]` the root's children, in rows of
    siblings. A parent is always recomputed from its children, never adjusted by a difference, so
    rounding errors cannot build up, and an empty subtree sums to exactly 0.
    """

    levels: tuple[Float[Array, "*members _rows 16"], ...]

    def __init__(self, capacity: int):
        rows = [-(-capacity // _FANOUT)]
        while rows[-1] > 1:
            rows.append(-(-rows[-1] // _FANOUT))
        self.levels = tuple(full((count, _FANOUT), 0, default_float()) for count in rows)

    def priorities(self, slots: Slots) -> Priorities:
        return self.levels[0].at[_row_and_column(slots)].get(mode="promise_in_bounds")

    def set(self, slots: Slots, priorities: Priorities, where: Array | None = None) -> "SumTree":
        """Sets priorities. With the mask `where`, slots may repeat, and the largest value wins."""
        leaves = self.levels[0]
        if where is None:
            leaves = leaves.at[_row_and_column(slots)].set(priorities, mode="promise_in_bounds")
        else:
            # Clearing, then taking maxima, gives one result in whatever order a device scatters.
            index = _row_and_column(jnp.where(where, slots, leaves.size))
            leaves = leaves.at[index].set(0, mode="drop").at[index].max(priorities, mode="drop")
        levels = [leaves]
        nodes = jnp.clip(slots, 0, leaves.size - 1)
        for level in self.levels[1:]:
            nodes = nodes >> _BITS
            levels.append(_recompute_sums(level, levels[-1], nodes))
        return replace(self, levels=tuple(levels))

    def times(self, factors: Float[Array, " slots"]) -> "SumTree":
        """The tree of each slot's priority times its factor. It reads all slots."""
        leaves = self.levels[0]
        factors = jnp.pad(factors, (0, leaves.size - len(factors)))
        levels = [leaves * factors.reshape(leaves.shape)]
        for level in self.levels[1:]:
            levels.append(_all_sums(level, levels[-1]))
        return replace(self, levels=tuple(levels))

    def draw(self, batch_size: int, key: Key) -> Int32[Array, " batch"]:
        """Samples slots in proportion to their priorities; slot 0 if all priorities are 0.

        Each level uses a random number of its own. One float32 carried all the way down has 2**23
        values, too few to reach every slot of a large buffer.
        """
        fractions = jr.uniform(fused(key), (len(self.levels), batch_size), jnp.float32)
        nodes = jnp.zeros(batch_size, jnp.int32)
        for level, fraction in zip(reversed(self.levels), fractions):
            children = level.at[nodes].get(mode="promise_in_bounds", wrap_negative_indices=False)
            # With its indices computed beforehand, a CPU's gather copies whole rows at a time.
            nodes = fence(nodes * _FANOUT + choose(children, fraction))
        return nodes


def choose(priorities: Float[Array, "batch children"], fraction: Array) -> Int32[Array, " batch"]:
    """Inverts the cumulative sum of each row: returns the child at `fraction` of its total.

    A child of priority 0 is never chosen, even for a fraction of 0 or 1: the sums are added in
    order, so its interval ends exactly where the previous one does.
    """
    *ends, total = itertools.accumulate(jnp.unstack(priorities, axis=1))
    point = fraction * total
    passed = sum(((end <= point) & (end < total)).astype(jnp.float32) for end in ends)
    # The division changes no result. XLA will not duplicate one, which stops it from fusing this
    # search into the next gather and repeating it for every element there, at three times the cost.
    return ((passed + 0.5) / jnp.where(total > 0, 1.0, 2.0)).astype(jnp.int32)


def _row_and_column(nodes: Array) -> tuple[Array, Array]:
    return nodes >> _BITS, nodes & (_FANOUT - 1)


def _all_sums(level: Array, children: Array) -> Array:
    padded = jnp.pad(children, ((0, level.size - len(children)), (0, 0)))
    return padded.sum(1).reshape(level.shape)


def _recompute_sums(level: Array, children: Array, nodes: Array) -> Array:
    """Recomputes `nodes` of `level` from their children. Repeated nodes write the same value."""
    if len(children) <= len(nodes):  # Summing the whole level is then no more work.
        return _all_sums(level, children)
    sums = children.at[nodes].get(mode="promise_in_bounds").sum(1)
    return level.at[_row_and_column(nodes)].set(sums, mode="promise_in_bounds")
