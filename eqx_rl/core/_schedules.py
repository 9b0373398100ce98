"""Coefficients that change as an agent learns."""

import math
from collections.abc import Callable
from typing import TypeAlias, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Integer

from ..support._arguments import as_coefficient, as_int32_leaf
from ..support._functions import by_value
from ..support._tree import copy
from ..support._types import Coefficient, Number, Scalar, default_float

Schedule: TypeAlias = Number | Callable[[Array], ArrayLike]
"""A number, or a function of the number of updates made so far."""


@final
class LinearSchedule(eqx.Module):
    """Interpolates linearly from `start` to `end` over `updates` updates, then stays at `end`.

    All three are array leaves, so members may differ in them.

    Example:
        ```python
        epsilon = rl.LinearSchedule(1.0, 0.1, updates=1_000)
        halfway = epsilon(500)  # 0.55
        ```
    """

    start: Coefficient
    end: Coefficient
    updates: Integer[Array, "*members"]

    def __init__(self, start: Number, end: Number, updates: Number):
        self.start = as_coefficient(start, "start", low=-math.inf)
        self.end = as_coefficient(end, "end", low=-math.inf)
        self.updates = as_int32_leaf(updates, "updates", minimum=0)

    def __call__(self, count: ArrayLike) -> Array:
        """The value after `count` updates."""
        done, total = (jnp.asarray(x, self.start.dtype) for x in (count, self.updates))
        interpolated = self.start + (self.end - self.start) * done / jnp.maximum(total, 1)
        return jnp.where(done >= total, self.end, interpolated)


def as_schedule(value: object, name: str, low: float = 0.0, high: float = math.inf) -> Schedule:
    if isinstance(value, LinearSchedule):
        as_coefficient(value.start, f"{name}.start", low, high)
        as_coefficient(value.end, f"{name}.end", low, high)
    if callable(value):
        return copy(by_value(value))
    return as_coefficient(value, name, low, high)


def value_at(schedule: Schedule, count: Integer[Array, ""]) -> Scalar:
    return jnp.asarray(schedule(count) if callable(schedule) else schedule, default_float())
