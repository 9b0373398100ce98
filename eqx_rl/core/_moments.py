"""Running statistics."""

from typing import final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ._tree import replace


@final
class Moments(eqx.Module):
    """The mean and variance of all values seen, or 0 and 1 before the first."""

    mean: Float[Array, "..."]
    variance: Float[Array, "..."]
    count: Float[Array, "*members"]

    def __init__(self, shape: tuple[int, ...]):
        self.mean, self.variance, self.count = jnp.zeros(shape), jnp.ones(shape), jnp.zeros(())

    def add(self, values: Float[Array, "batch ..."]) -> "Moments":
        """Merges a batch in without subtracting large sums (Chan et al., 1979)."""
        values = values.astype(self.mean.dtype)
        count = self.count + len(values)
        share, shift = len(values) / count, values.mean(0) - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * values.var(0)
        return replace(self, mean=self.mean + share * shift, variance=variance, count=count)

    def standardize(self, value: Array) -> Array:
        """`value` at mean 0 and variance 1. It may have leading axes."""
        mean, std = (jnp.broadcast_to(x, value.shape) for x in (self.mean, self._std))
        return (value - mean) / std

    def restore(self, standard: Array) -> Array:
        """The inverse of `standardize`, for one value."""
        return self.mean + self._std * standard

    @property
    def _std(self) -> Array:
        return jnp.sqrt(self.variance + 1e-8)
