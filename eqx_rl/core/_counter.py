"""A count of steps that does not overflow when JAX has no 64-bit integers."""

from typing import final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Integer, UInt32

from ._processes import to_host
from ._tree import replace
from ._types import Flag, Tree


@final
class Counter(eqx.Module):
    """A 64-bit count, as a low and a high 32-bit word."""

    words: UInt32[Array, "*members 2"]

    def __init__(self, value: Tree = 0):
        value = np.asarray(value, np.int64)
        self.words = jnp.array(np.stack([value % 2**32, value // 2**32], -1).astype(np.uint32))

    def add(self, amount: int) -> "Counter":
        low = self.words[0] + np.uint32(amount)
        high = self.words[1] + (low < self.words[0]).astype(jnp.uint32)
        return replace(self, words=jnp.stack([low, high]))

    def reached(self, amount: Integer[ArrayLike, ""]) -> Flag:
        return (self.words[1] > 0) | (self.words[0] >= jnp.asarray(amount, jnp.uint32))

    def on_host(self) -> np.ndarray:
        words = to_host(self.words).astype(np.int64)
        return np.asarray(words[..., 0] + words[..., 1] * 2**32)
