"""Prioritized replay."""

from typing import final

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int32

from ..core._learner import Schedule, as_schedule, value_at
from ..support._arguments import INT32_MAX, as_coefficient
from ..support._tree import default_float, replace
from ..support._types import Coefficient, Count, Items, Key, Number
from ._base import AbstractBuffer, SlotsAndWeights
from ._ring import Ids, Ring
from ._sum_tree import SumTree

# Priorities are clipped, so that every item can be sampled and 2**30 of them have a finite sum.
_MIN_PRIORITY = 1e-30
_MAX_PRIORITY = 1e29


@final
class PrioritizedReplayBuffer(AbstractBuffer):
    """A buffer that draws items in proportion to `(|error| + eps) ** alpha` (Schaul et al., 2016).

    New items get the largest such value yet seen, 1 at first. An item drawn with probability `P`
    has the weight `(size * P) ** -beta`, divided by the largest weight in its batch.

    Args:
        alpha: How much priorities matter; 0 draws uniformly.
        beta: How much of the resulting bias the weights undo, from 0 to 1. A schedule counts calls
            of `update_priorities`.
        eps: Added to each error, so that items with an error of 0 are still sampled.
        fade: If given, an item's priority is multiplied by this for each item stored after it
            (Lyu et al., 2026). Each draw then reads all priorities.
        min_fade: That factor falls no lower than this; by default 0.1.

    The other arguments are those of `ReplayBuffer`.

    Attributes:
        num_nonfinite: How many errors were ignored for not being finite, up to `2**31 - 1`.

    Example:
        ```python
        buffer = rl.PrioritizedReplayBuffer({"x": 0.0}, 100).add({"x": 1.0})
        buffer = buffer.update_priorities(buffer.sample(4, key=key).ids, errors=jnp.ones(4))
        ```
    """

    _ring: Ring
    _tree: SumTree
    _max_mass: Float[Array, "*members"]
    _updates: Int32[Array, "*members"]
    num_nonfinite: Int32[Array, "*members"]
    alpha: Coefficient
    beta: Schedule
    eps: Coefficient
    fade: Coefficient | None = None
    min_fade: Coefficient | None = None

    def __init__(
        self,
        example: Items,
        capacity: Count,
        *,
        num_envs: Count | None = None,
        alpha: Number = 0.6,
        beta: Schedule = 0.4,
        eps: Number = 1e-6,
        fade: Number | None = None,
        min_fade: Number | None = None,
        frame_axis: Count | None = None,
        spare_frames: Number | None = None,
    ):
        self.alpha = as_coefficient(alpha, "alpha")
        self.beta = as_schedule(beta, "beta", high=1.0)
        self.eps = as_coefficient(eps, "eps")
        self.fade = None
        self.min_fade = None
        if fade is not None:
            self.fade = as_coefficient(fade, "fade", low=1e-6, high=1.0)
            least = 0.1 if min_fade is None else min_fade
            self.min_fade = as_coefficient(least, "min_fade", low=1e-6, high=1.0)
        elif min_fade is not None:
            raise ValueError("`min_fade` is where fading ends: give `fade` too, or leave it out.")
        self._ring = Ring(example, capacity, num_envs, frame_axis, spare_frames, overhead=5)
        self._tree = SumTree(self._ring.capacity)
        self._max_mass = jnp.ones((), default_float())
        self._updates = jnp.zeros((), jnp.int32)
        self.num_nonfinite = jnp.zeros((), jnp.int32)

    def _write(self, items: Items) -> "PrioritizedReplayBuffer":
        ring, slots = self._ring.write(items)
        priorities = jnp.full(slots.shape, self._max_mass)
        if ring.stride > 1:
            priorities = jnp.where(ring.is_start(slots), priorities, 0)
        return replace(self, _ring=ring, _tree=self._tree.set(slots, priorities))

    def _faded_tree(self) -> SumTree:
        if self.fade is None or self.min_fade is None:
            return self._tree
        slots = jnp.arange(self.capacity, dtype=jnp.int32)
        ages = self._ring.ages(slots).astype(self.fade.dtype)
        return self._tree.times(jnp.maximum(jnp.exp(ages * jnp.log(self.fade)), self.min_fade))

    def _draw(self, batch_size: int, key: Key) -> SlotsAndWeights:
        tree = self._faded_tree()
        slots = tree.draw(batch_size, key)
        priorities = tree.priorities(slots)
        # This `where` changes no slot. It makes a later update depend on the read above; otherwise
        # XLA protects that read by copying the whole tree at every step.
        slots = jnp.where(priorities > 0, slots, 0)
        priorities = jnp.maximum(priorities, _MIN_PRIORITY).astype(default_float())
        return slots, (priorities.min() / priorities) ** value_at(self.beta, self._updates)

    def _prioritize(self, ids: Ids, errors: Array, where: Array) -> "PrioritizedReplayBuffer":
        errors = errors.astype(default_float())
        finite = jnp.isfinite(errors)
        usable = where & finite & self._ring.still_stored(ids)
        priorities = (jnp.abs(errors) + self.eps) ** self.alpha
        priorities = jnp.clip(priorities, _MIN_PRIORITY, _MAX_PRIORITY).astype(self._max_mass.dtype)
        ignored = jnp.sum(where & ~finite, dtype=jnp.int32)
        return replace(
            self,
            _tree=self._tree.set(ids.slot, priorities, usable),
            _max_mass=jnp.maximum(self._max_mass, jnp.max(priorities, where=usable, initial=0)),
            _updates=jnp.where(where, optax.safe_increment(self._updates), self._updates),
            num_nonfinite=self.num_nonfinite + jnp.minimum(ignored, INT32_MAX - self.num_nonfinite),
        )
