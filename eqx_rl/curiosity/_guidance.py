"""Telling when a task's own rewards guide an agent, so that it needs little curiosity."""

from typing import final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..core._data import Transition
from ..support._tree import replace

_MOST_SPARSE_LEVELS = 8


@final
class Guidance(eqx.Module):
    """Counts the steps whose rewards lead somewhere, by signs that hold in any unit.

    The size of a cost says nothing: it may be all that matters, or a trifle before a prize that has
    not been found. So a step counts if its reward is above 0; if it terminates, in a task where
    every other step costs; or if an update's rewards take more than 8 values, as shaped ones do.

    Attributes:
        count: The steps that have counted.
        has_free_step: Whether there has been one without a cost, that did not terminate.
    """

    count: Float[Array, "*members"]
    has_free_step: Bool[Array, "*members"]

    def __init__(self):
        self.count = jnp.zeros(())
        self.has_free_step = jnp.array(False)

    def after_collecting(self, steps: Transition) -> "Guidance":
        """Takes note of new steps."""
        is_free = (steps.reward >= 0) & ~steps.terminated
        has_free_step = self.has_free_step | is_free.any(where=steps.active)
        counts = (steps.reward > 0) | (steps.terminated & ~has_free_step)
        count = self.count + counts.sum(where=steps.active, dtype=self.count.dtype)
        return replace(self, count=count, has_free_step=has_free_step)

    def after_sampling(
        self, rewards: Float[Array, "..."], is_real: Bool[Array, "..."]
    ) -> "Guidance":
        """Takes note of an update's rewards. Only those have one scale, and so can be compared."""
        ordered = jnp.sort(jnp.where(is_real, rewards, jnp.inf).ravel())
        is_new = (ordered[1:] > ordered[:-1]) & jnp.isfinite(ordered[1:])
        levels = 1 + is_new.sum()
        shaped = jnp.where(levels > _MOST_SPARSE_LEVELS, levels, 0)
        return replace(self, count=self.count + shaped.astype(self.count.dtype))
