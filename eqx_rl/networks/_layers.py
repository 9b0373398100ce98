"""Affine layers and dropout."""

import math
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, Int32

from ..core._arguments import as_coefficient
from ..core._calls import AbstractRandomLayer
from ..core._random import fused, split
from ..core._structure import holds
from ..core._types import Key, Leaf, Tree, default_float
from ._products import product


def _uniform(key: Key, shape: tuple[int, ...], bound: float) -> Array:
    return jr.uniform(fused(key), shape, default_float(), -bound, bound)


@final
class Linear(eqx.Module):
    """An affine map, initialised like `eqx.nn.Linear`.

    The weight is kept with its shorter side first: `[in, out]`, or `[out, in]` if the layer
    narrows. Mapped over a batch and a population, that is the layout in which XLA computes its
    gradient fastest on a CPU.
    """

    weight: Float[Array, "*members shorter longer"]
    bias: Float[Array, "*members out_size"]
    narrows: bool = eqx.field(static=True)

    def __init__(self, in_size: int, out_size: int, *, key: Key):
        weight_key, bias_key = split(key)
        bound = 1 / math.sqrt(in_size)
        self.weight = _uniform(weight_key, tuple(sorted((in_size, out_size))), bound)
        self.bias = _uniform(bias_key, (out_size,), bound)
        self.narrows = out_size < in_size

    def __call__(
        self, x: Float[Array, " in_size"], *, key: Key | None = None
    ) -> Float[Array, " out_size"]:
        return product(x, self.weight, self.narrows) + self.bias


@final
class NoisyLinear(AbstractRandomLayer):
    """A linear layer with learned, factorised Gaussian noise (Fortunato et al., 2018).

    Without a key it has no noise. A key that is shared over a batch gives the batch one draw.
    """

    mean: Linear
    scale: Linear

    def __init__(self, in_size: int, out_size: int, *, key: Key):
        self.mean = Linear(in_size, out_size, key=key)
        self.scale = jax.tree.map(lambda x: jnp.full_like(x, 0.5 / math.sqrt(in_size)), self.mean)

    def without_noise(self) -> Linear:
        return self.mean

    def __call__(
        self, x: Float[Array, " in_size"], *, key: Key | None = None
    ) -> Float[Array, " out_size"]:
        if key is None:
            return self.mean(x)
        normal = jr.normal(fused(key), (sum(self.mean.weight.shape),), default_float())
        noise = (jnp.sign(normal) * jnp.sqrt(jnp.abs(normal))).astype(x.dtype)
        return self.mean(x) + self.scale(x * noise[: len(x)]) * noise[len(x) :]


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


def shares_noise(network: Tree) -> bool:
    """Whether a batch shares one key: noisy layers alone share one draw, as in their paper."""
    return holds(network, NoisyLinear) and not holds(network, Dropout | eqx.nn.Dropout)
