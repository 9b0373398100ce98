"""Converters that turn arguments into fields, or say what is wrong with them."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Integer

from ._tracing import is_traced, known_values
from ._types import Key, Scalar, default_float

INT32_MAX = 2**31 - 1
_MAX_COUNT = 2**62  # The sum of two counts must fit an int64.


def as_count(value: Any, name: str, minimum: int = 1) -> int:
    """A size: a Python integer, since it decides shapes."""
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


def canonical(values: Any, name: str = "An array") -> np.ndarray:
    """`values` in the dtype that JAX gives them, unless that would wrap one or make it infinite."""
    values = np.asarray(values)
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    if dtype == values.dtype:
        return values
    with np.errstate(over="ignore"):
        cast = values.astype(dtype)
    lost = cast != values if values.dtype.kind in "iu" else np.isinf(cast) & np.isfinite(values)
    if lost.any():
        raise ValueError(
            f"{name} holds {values[lost][0]}, which does not fit JAX's {dtype}. Use smaller "
            "numbers, or turn on `jax_enable_x64`."
        )
    return cast


def as_counts(values: Any, name: str) -> tuple[int, ...]:
    """Several sizes. A lone number stands for a tuple of one."""
    several = isinstance(values, Iterable) and getattr(values, "ndim", 1) > 0
    return tuple(as_count(value, name) for value in (values if several else [values]))


def as_n_steps(n_steps: Any) -> tuple[int, ...]:
    if not (counts := as_counts(n_steps, "n_steps")):
        raise ValueError("`n_steps` must hold at least one number of steps, such as 1 or (1, 3).")
    return counts


def as_coefficient(value: Any, name: str, low: float = 0.0, high: float = math.inf) -> Scalar:
    """A float leaf of its own, checked against `[low, high]` wherever its value is known."""
    _check_scalar(value, name, low, high)
    if not isinstance(value, jax.Array):
        canonical(float(value), f"`{name}`")
    return jnp.array(value, default_float())


def as_constant(value: Any, name: str, low: float, high: float) -> float:
    """A Python float, for a network: as a leaf, it would be trained."""
    if is_traced(value):
        raise TypeError(
            f"`{name}` cannot be traced or differ between members: pass a Python number, and build "
            "one population for each value."
        )
    _check_scalar(value, name, low, high)
    return float(value)


def as_period(value: Any, name: str, minimum: int = 1) -> Integer[Array, ""]:
    """An int32 leaf: a count that decides no shape, and so may differ between members."""
    _check_scalar(value, name, float(minimum), float(INT32_MAX))
    for known in known_values(value):
        as_count(known, name, minimum)
    return jnp.array(value if isinstance(value, jax.Array) else int(value), jnp.int32)


def _check_scalar(value: Any, name: str, low: float, high: float) -> None:
    if not isinstance(value, jax.Array | np.ndarray | np.number | int | float | list | tuple):
        raise TypeError(f"`{name}` must be a number, got {value!r}.")
    if np.shape(value) != ():
        raise ValueError(
            f"`{name}` must be one number, got shape {np.shape(value)}. To give each member its "
            "own, map the constructor over the values with `eqx.filter_vmap`."
        )
    for known in known_values(value):  # pyright: ignore[reportArgumentType]
        if not low <= known.item() <= high:
            unbounded = high == math.inf or (high == INT32_MAX and known < low)
            allowed = f"at least {low:g}" if unbounded else f"in [{low:g}, {high:.10g}]"
            raise ValueError(f"`{name}` must be {allowed}, got {known:g}.")


def as_key(key: Any) -> Key:
    """One typed key, from either kind."""
    if isinstance(key, jax.Array | np.ndarray):
        if key.dtype == jnp.uint32 and key.shape[-1:] == (2,):
            key = jr.wrap_key_data(jnp.asarray(key))
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            if key.shape != ():
                raise ValueError(
                    f"`key` must be one key, got keys of shape {key.shape}. To build a population, "
                    "map the constructor over them with `eqx.filter_vmap`."
                )
            return jnp.asarray(key)
    raise TypeError(f"`key` must be a PRNG key such as `jax.random.key(0)`, got {key!r}.")
