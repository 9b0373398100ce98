"""Running sums, counts and moments that stay right in 32 bits, however many terms they have."""

from typing import final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, Real, UInt32

from ..backend._kernels import safe_sqrt
from ..backend._processes import to_host
from ..support._eager import full
from ..support._tree import default_float, replace, select
from ..support._types import Flag, Tree


def compensated_add(
    total: Float[Array, "*shape"], error: Float[Array, "*shape"], term: ArrayLike
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    """Adds `term` to the sum `total + error`, and gives the new pair (Kahan, 1965).

    A plain float32 sum of like terms drifts after 10**5 of them, and stops growing after 2**24.
    Here `error` keeps what each addition rounded away, and hands it to the next.
    """
    term = error + term
    new = total + term
    absorbed = new - total
    error = (total - (new - absorbed)) + (term - absorbed)
    return new, jnp.where(jnp.isfinite(new), error, 0)


def mean_where(values: Array, where: Array | None) -> Array:
    """The mean of the values that count: of all if `where` is `None`, and 0 if none does."""
    if where is None:
        return values.mean()
    return jnp.where(where, values, 0).sum() / jnp.maximum(where.sum(dtype=values.dtype), 1)


@final
class Counter(eqx.Module):
    """A 64-bit count, as a low and a high 32-bit word."""

    words: UInt32[Array, "*members 2"]

    def __init__(self, value: Tree = 0):
        value = np.asarray(value, np.int64)
        self.words = jnp.array(np.stack([value % 2**32, value // 2**32], -1).astype(np.uint32))

    def add(self, amount: int) -> "Counter":
        wraps = (self.words[0] + np.uint32(amount) < self.words[0]).astype(jnp.uint32)
        added = jnp.where(np.array([True, False]), np.uint32(amount), wraps)
        return replace(self, words=self.words + added)

    def reached(self, amount: Integer[ArrayLike, ""]) -> Flag:
        return (self.words[1] > 0) | (self.words[0] >= jnp.asarray(amount, jnp.uint32))

    def on_host(self) -> np.ndarray:
        words = to_host(self.words).astype(np.int64)
        return np.asarray(words[..., 0] + words[..., 1] * 2**32)


@final
class Moments(eqx.Module):
    """The mean and variance of all values seen, or 0 and 1 before the first.

    All three use Kahan summation, because after a million values, one more changes them by less
    than float32 can resolve.

    Attributes:
        floor: What is added to the variance. It is 0, since any other is large in some units, but
            an agent from a file keeps the one that it was trained with.
    """

    mean: Float[Array, "..."]
    variance: Float[Array, "..."]
    count: Float[Array, "*members"]
    _mean_error: Float[Array, "..."]
    _variance_error: Float[Array, "..."]
    _count_error: Float[Array, "*members"]
    floor: float = eqx.field(static=True, default=0.0)

    def __init__(self, shape: tuple[int, ...]):
        self.mean = full(shape, 0, default_float())
        self.variance = full(shape, 1, default_float())
        self.count = jnp.zeros(())
        self._mean_error = full(shape, 0, default_float())
        self._variance_error = full(shape, 0, default_float())
        self._count_error = jnp.zeros(())
        self.floor = 0.0

    def add(
        self, values: Real[Array, "batch ..."], where: Bool[Array, " batch"] | None = None
    ) -> "Moments":
        """Merges in a batch, or the part of it `where` says."""
        values = values.astype(self.mean.dtype)
        # Offsets from one of the values give a constant input a variance of exactly 0.
        if where is None:
            offsets = values - values[:1]
            return self._merge(len(values), values[0], offsets.mean(0), offsets.var(0))
        origin = values[jnp.argmax(where)]
        rows = jnp.expand_dims(where, range(1, values.ndim))
        offsets = values - origin[None]
        moments = offsets.mean(0, where=rows), offsets.var(0, where=rows)
        return select(
            where.any(), self._merge(where.sum(dtype=self.count.dtype), origin, *moments), self
        )

    def _merge(self, size: ArrayLike, origin: Array, offset: Array, variance: Array) -> "Moments":
        """For values of mean `origin + offset`. It subtracts no large sums (Chan et al., 1979)."""
        count, count_error = compensated_add(self.count, self._count_error, size)
        share = size / count
        shift = (origin - self.mean) + (offset - self._mean_error)
        mean, mean_error = compensated_add(self.mean, self._mean_error, share * shift)
        old = jnp.where(self.count > 0, self.variance, 0)
        change = share * (self.count / count * shift * shift + variance - old)
        variance, variance_error = compensated_add(old, self._variance_error, change)
        new = replace(self, count=count, _count_error=count_error)
        new = replace(new, mean=mean, _mean_error=mean_error)
        return replace(new, variance=jnp.maximum(variance, 0), _variance_error=variance_error)

    def standardize(self, value: Array) -> Array:
        """Normalises `value`, which may have leading axes, to mean 0 and variance 1."""
        return self._rescale(value, jnp.where(self.std > 0, self.std, 1))

    def standardize_input(self, value: Array) -> Array:
        """`standardize`, except that an entry that has never varied is only centred.

        Divided by a deviation near 0, its first change would swamp every other input of a network.
        """
        is_constant = self.variance <= (jnp.finfo(self.mean.dtype).eps * self.mean) ** 2
        return self._rescale(value, jnp.where(is_constant, 1, self.std))

    def _rescale(self, value: Array, std: Array) -> Array:
        mean, std = (jnp.broadcast_to(x, value.shape) for x in (self.mean, std))
        return (value.astype(mean.dtype) - mean) / std

    def restore(self, standard: Array) -> Array:
        """The inverse of `standardize`, for one value."""
        return self.mean + self.std * standard

    @property
    def std(self) -> Array:
        return safe_sqrt(self.variance + self.floor)
