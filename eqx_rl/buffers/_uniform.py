"""Uniform replay."""

from typing import final

import jax.numpy as jnp

from ..backend._random import random_index
from ..support._tree import default_float, replace
from ..support._types import Count, Items, Key, Number
from ._base import AbstractBuffer, SlotsAndWeights
from ._ring import Ring


@final
class ReplayBuffer(AbstractBuffer):
    """A buffer that samples every stored item with the same probability.

    Args:
        example: One item, as any PyTree of arrays. Storage has its shapes and dtypes.
        capacity: The maximum number of items stored, over all environments.
        num_envs: The number of environments that each step comes from. `None` is one
            environment, whose steps have no axis for it.
        frame_axis: For transitions whose images are stacks of frames, oldest first: the axis of
            the stack in one image. Each frame is then stored once.
        spare_frames: With `frame_axis`, the room for the first frames of episodes, as a share of
            `capacity`. By default it is enough for any episodes where frames are small, and at
            least 0.1. Steps that need more are refused.

    Example:
        ```python
        buffer = rl.ReplayBuffer({"x": 0.0}, 100).add({"x": 1.0})
        batch = buffer.sample(4, key=key)
        ```
    """

    _ring: Ring

    def __init__(
        self,
        example: Items,
        capacity: Count,
        *,
        num_envs: Count | None = None,
        frame_axis: Count | None = None,
        spare_frames: Number | None = None,
    ):
        self._ring = Ring(example, capacity, num_envs, frame_axis, spare_frames)

    def _write(self, items: Items) -> "ReplayBuffer":
        return replace(self, _ring=self._ring.write(items)[0])

    def _draw(self, batch_size: int, key: Key) -> SlotsAndWeights:
        starts = random_index(key, self._ring.num_starts, (batch_size,))
        return self._ring.start_slots(starts), jnp.ones(batch_size, default_float())
