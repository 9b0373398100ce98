"""Affine layers and dropout."""

import math
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, Int32

from ..backend._fence import fence
from ..backend._platform import on_cpu
from ..backend._products import product
from ..backend._random import fused, split
from ..core._calls import AbstractRandomLayer
from ..core._constraints import AbstractConstrained
from ..support._arguments import as_coefficient
from ..support._functions import closes_over_tracer
from ..support._structure import describe, holds
from ..support._tracing import is_traced
from ..support._tree import replace
from ..support._types import Activation, Initializer, Key, Leaf, Tree, default_float


def _uniform(key: Key, shape: tuple[int, ...], bound: float) -> Array:
    return jr.uniform(fused(key), shape, default_float(), -bound, bound)


def _draw(weight_init: Initializer, key: Key, shape: tuple[int, int]) -> Array:
    def draw(key: Key) -> Array:
        return jnp.asarray(weight_init(key, shape, default_float()), default_float()).reshape(shape)

    # Orthogonal weights call LAPACK. Batched calls wait for XLA's threads while they occupy one, so
    # as many layers as there are cores can wait for ever. So members are drawn in turn.
    in_turn = on_cpu() and not (is_traced(weight_init) or closes_over_tracer(weight_init))
    try:
        return (jax.custom_batching.sequential_vmap(draw) if in_turn else draw)(key)
    except (TypeError, ValueError) as error:
        raise TypeError(
            "`weight_init` must be a function of `(key, shape, dtype)`, such as the result of "
            f"`jax.nn.initializers.he_normal()`, got {describe(weight_init)}."
        ) from error


@final
class Linear(AbstractConstrained):
    """An affine map, initialised like `eqx.nn.Linear`, or by `weight_init` and with biases of 0.

    With `weight_norm`, the weights into each output have length 1, at first and after each step.

    The weight is kept with its shorter side first: `[in, out]`, or `[out, in]` if the layer
    narrows. Mapped over a batch and a population, that is the layout in which XLA computes its
    gradient fastest on a CPU.
    """

    weight: Float[Array, "*members shorter longer"]
    bias: Leaf  # [*members, out_size], or `None` before a batch norm.
    narrows: bool = eqx.field(static=True)
    weight_norm: bool = eqx.field(default=False, static=True)

    def __init__(
        self,
        in_size: int,
        out_size: int,
        *,
        weight_init: Initializer | None = None,
        weight_norm: bool = False,
        use_bias: bool = True,
        key: Key,
    ):
        weight_key, bias_key = split(key)
        bound = 1 / math.sqrt(in_size)
        self.narrows = out_size < in_size
        self.weight_norm = weight_norm
        if weight_init is None:
            weight = _uniform(weight_key, tuple(sorted((in_size, out_size))), bound)
            bias = _uniform(bias_key, (out_size,), bound)
        else:
            weight = _draw(weight_init, weight_key, (in_size, out_size))
            bias = jnp.zeros(out_size)
            if self.narrows:
                weight = weight.T
        self.weight = self._allowed(weight)
        self.bias = bias if use_bias else None

    def _allowed(self, weight: Array) -> Array:
        if not self.weight_norm:
            return weight
        squares = jnp.sum(weight**2, -1 if self.narrows else -2, keepdims=True)
        return weight * jax.lax.rsqrt(jnp.maximum(squares, jnp.finfo(weight.dtype).tiny))

    def projected(self) -> "Linear":
        return replace(self, weight=self._allowed(self.weight))

    def __call__(
        self, x: Float[Array, " in_size"], *, key: Key | None = None
    ) -> Float[Array, " out_size"]:
        y = product(x, self.weight, self.narrows)
        return y if self.bias is None else y + self.bias


@final
class NoisyLinear(AbstractRandomLayer):
    """A linear layer with learned, factorised Gaussian noise (Fortunato et al., 2018).

    Without a key it has no noise. A key that is shared over a batch gives the batch one draw.
    """

    mean: Linear
    scale: Linear

    def __init__(
        self, in_size: int, out_size: int, *, weight_init: Initializer | None = None, key: Key
    ):
        self.mean = Linear(in_size, out_size, weight_init=weight_init, key=key)
        self.scale = jax.tree.map(lambda x: jnp.full_like(x, 0.5 / math.sqrt(in_size)), self.mean)

    def without_noise(self) -> Linear:
        return self.mean

    def __call__(
        self, x: Float[Array, " in_size"], *, key: Key | None = None
    ) -> Float[Array, " out_size"]:
        if key is None:
            return self.mean(x)
        normal = jr.normal(fused(key), (sum(self.mean.weight.shape),), default_float())
        noise = fence(jnp.sign(normal) * jnp.sqrt(jnp.abs(normal))).astype(x.dtype)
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


class AbstractActivated(eqx.Module):
    """A module with an `activation`, which it pickles by name if that is one of JAX's.

    `pickle` fails on `jax.nn.relu` and the like, since they are not the functions that they wrap.
    """

    activation: eqx.AbstractVar[Activation]

    def __getstate__(self) -> dict[str, Any]:
        for module in ("nn", "numpy"):
            for name, function in vars(getattr(jax, module)).items():
                if function is self.activation:
                    return vars(self) | {"activation": (module, name)}
        return vars(self)

    def __setstate__(self, state: dict[str, Tree]) -> None:
        vars(self).update(state)
        if isinstance(state["activation"], tuple):
            module, name = state["activation"]
            vars(self)["activation"] = getattr(getattr(jax, module), name)
