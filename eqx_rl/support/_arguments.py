"""Validating constructor arguments, and converting them to fields."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Integer

from ._tracing import concrete_values, is_traced
from ._tree import default_float, to_jax_dtype
from ._types import Scalar

INT32_MAX = 2**31 - 1
_MAX_COUNT = 2**62  # The sum of two counts must fit an int64.


def as_count(value: object, name: str, minimum: int = 1) -> int:
    """Validates a size, and returns it as a Python integer, since it determines shapes."""
    if is_traced(value):
        raise TypeError(
            f"`{name}` is a size, so it cannot be traced or differ between members: pass a Python "
            "integer, and build one population for each size."
        )
    number = np.asarray(value)
    if number.shape != () or number.dtype.kind not in "iuf" or not float(number).is_integer():
        raise TypeError(f"`{name}` must be a whole number, got {value!r}.")
    if number < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, got {int(number)}.")
    if int(number) >= _MAX_COUNT:
        raise ValueError(f"`{name}` must be below 2**62, got {int(number):,}.")
    return int(number)


def as_optional_count(value: object, name: str) -> int | None:
    return None if value is None else as_count(value, name)


def as_counts(values: object, name: str) -> tuple[int, ...]:
    """Validates a tuple of sizes. A single number counts as a tuple of one."""
    if not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        values = [values]
    return tuple(as_count(value, name) for value in values)


def as_n_steps(n_steps: object) -> tuple[int, ...]:
    """The lengths of the returns that an agent learns from, as a tuple."""
    if not (counts := as_counts(n_steps, "n_steps")):
        raise ValueError("`n_steps` must hold at least one number of steps, such as 1 or (1, 3).")
    return counts


def as_coefficient(value: object, name: str, low: float = 0.0, high: float = math.inf) -> Scalar:
    """A constructor's argument as a float array, so that members may differ in it.

    If its value is known, it is checked against `[low, high]`. Errors call it `name`.
    """
    number = _checked_scalar(value, name, low, high)
    if not isinstance(number, jax.Array):
        to_jax_dtype(float(number), f"`{name}`")
    return jnp.array(number, default_float())


def as_constant(value: object, name: str, low: float, high: float) -> float:
    """Converts to a Python float, for a network's setting: an array would be trained."""
    if is_traced(value):
        raise TypeError(
            f"`{name}` cannot be traced or differ between members: pass a Python number, and build "
            "one population for each value."
        )
    return float(_checked_scalar(value, name, low, high))


def as_int32_leaf(value: object, name: str, minimum: int = 1) -> Integer[Array, ""]:
    """Converts to an int32 array: a count that sets no shape, so members may differ in it."""
    number = _checked_scalar(value, name, float(minimum), float(INT32_MAX))
    for known in concrete_values(number):
        as_count(known, name, minimum)
    return jnp.array(number if isinstance(number, jax.Array) else int(number), jnp.int32)


def _checked_scalar(value: object, name: str, low: float, high: float) -> Any:
    if not isinstance(value, jax.Array | np.ndarray | np.number | int | float | list | tuple):
        raise TypeError(f"`{name}` must be a number, got {value!r}.")
    if np.shape(value) != ():
        raise ValueError(
            f"`{name}` must be one number, got shape {np.shape(value)}. To give each member its "
            "own, map the constructor over the values with `eqx.filter_vmap`."
        )
    for known in concrete_values(value):  # pyright: ignore[reportArgumentType]
        if not low <= known.item() <= high:
            unbounded = high == math.inf or (high == INT32_MAX and known < low)
            if unbounded:
                allowed = f"at least {low:g}"
            else:
                allowed = f"in [{low:g}, {high:.10g}]"
            raise ValueError(f"`{name}` must be {allowed}, got {known:g}.")
    return value
