"""Dropout."""

from typing import final

import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, Int32

from ..core._arguments import as_coefficient
from ..core._calls import AbstractRandomLayer
from ..core._random import fused
from ..core._types import Key, Leaf

_LEVELS = 2**16


@final
class Dropout(AbstractRandomLayer):
    """Zeroes a random share of its input and scales the rest up; without a key, does nothing.

    The rate is kept as a whole number of 65,536ths. That makes it a leaf that no optimiser
    touches, and lets each random word serve two inputs.
    """

    _dropped: Int32[Array, "*members"]

    def __init__(self, rate: Leaf):
        rate = as_coefficient(rate, "dropout", high=0.9999)
        self._dropped = jnp.round(rate * _LEVELS).astype(jnp.int32)

    def without_noise(self) -> None:
        return None

    def __call__(self, x: Float[Array, " size"], *, key: Key | None) -> Float[Array, " size"]:
        if key is None:
            return x
        words = jr.bits(fused(key), (-(-len(x) // 2),), jnp.uint32)
        draws = jnp.concatenate([words >> 16, words & 0xFFFF])[: len(x)].astype(jnp.int32)
        kept = 1 - self._dropped.astype(x.dtype) / _LEVELS
        return jnp.where(draws >= self._dropped, x / kept, 0)
