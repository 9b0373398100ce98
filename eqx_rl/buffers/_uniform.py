"""Uniform replay."""

from typing import final

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from ..core._random import random_index
from ..core._tree import replace
from ..core._types import Count, Key, Tree, default_float
from ._base import AbstractBuffer
from ._ring import Ids, Ring


@final
class ReplayBuffer(AbstractBuffer):
    """A buffer that draws every stored item with the same probability.

    Args:
        example: One item, as any PyTree of arrays. Storage has its shapes and dtypes.
        capacity: The most items kept, over all environments.
        num_envs: The number of environments that each step comes from. `None` is one
            environment, whose steps have no axis for it.
    """

    _ring: Ring

    def __init__(self, example: Tree, capacity: Count, *, num_envs: Count | None = None):
        self._ring = Ring(example, capacity, num_envs)

    def _write(self, items: Tree) -> "ReplayBuffer":
        return replace(self, _ring=self._ring.write(items)[0])

    def _draw(
        self, batch_size: int, key: Key
    ) -> tuple[Int32[Array, " batch"], Float[Array, " batch"]]:
        slots = random_index(key, self.size, (batch_size,))
        return slots, jnp.ones(batch_size, default_float())

    def _prioritize(self, ids: Ids, errors: Array, where: Array) -> "ReplayBuffer":
        return self
