"""The multi-layer perceptron, and its layers."""

import functools
import itertools
import math
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int32, Real

from ..backend._kernels import activate, fence, on_cpu, product
from ..backend._random import fused, split, uniform_weights
from ..core._calls import AbstractRandomLayer
from ..core._weights import AbstractConstrained
from ..support._arguments import as_coefficient, as_count, as_counts
from ..support._functions import closes_over_tracer
from ..support._tracing import is_traced
from ..support._tree import default_float, describe, holds, replace
from ..support._types import (
    Activation,
    ComputeDtype,
    Count,
    Counts,
    Initializer,
    Key,
    Leaf,
    Network,
    Number,
    T,
    Tree,
)
from ._batch_norm import BatchNorm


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
            weight = uniform_weights(weight_key, tuple(sorted((in_size, out_size))), bound)
            bias = uniform_weights(bias_key, (out_size,), bound)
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
        in_size = self.weight.shape[-1 if self.narrows else -2]
        if jnp.shape(x) != (in_size,):
            raise TypeError(
                f"This layer takes one vector of {in_size}, got shape {jnp.shape(x)}. Build it for "
                "that size or, for a batch, map it with `jax.vmap`."
            )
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


def shares_noise(network: Network) -> bool:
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["activation"], tuple):
            module, name = state["activation"]
            vars(self)["activation"] = getattr(getattr(jax, module), name)


def as_compute_dtype(dtype: ComputeDtype) -> np.dtype | None:
    """Checks the argument. `None` is the weights' own dtype, and float32 is taken for that."""
    name = getattr(dtype, "__name__", str(dtype))
    if name not in ("None", "float32", "bfloat16"):
        reason = " Gradients underflow in float16 unless the loss is scaled." * (name == "float16")
        raise ValueError(f"`compute_dtype` must be `jnp.bfloat16` or None, got {name}.{reason}")
    return np.dtype(jnp.bfloat16) if name == "bfloat16" else None


def cast(tree: T, dtype: np.dtype | None) -> T:
    """The floats of `tree` in `dtype`, if there is one. Their gradients keep the old dtype."""
    if dtype is None:
        return tree
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, tree)


@final
class MLP(AbstractActivated):
    """A multi-layer perceptron for one input vector, with no activation on its output.

    Args:
        in_size: The length of the input.
        out_size: The length of the output.
        hidden: The width of each hidden layer; `()` gives a linear map.
        activation: Applied after each hidden layer.
        dropout: The rate of dropout in the hidden layers, which applies when a call has a key.
            The plain number 0 builds none, so such a network stacks only with its like.
        layer_norm: Whether each hidden layer is normalised, after dropout and before `activation`.
        batch_norm: Whether a `BatchNorm` takes that place, and another normalises the input. The
            hidden layers then have no bias of their own.
        weight_norm: Whether the weights into each unit, outputs included, are scaled to length 1
            after each gradient step. Before a norm, that keeps the effective rate from falling.
        weight_init: One of `jax.nn.initializers`, for all weights; biases then start at 0. By
            default both are drawn as in `eqx.nn.Linear`.
        noisy: Whether the weights have learned noise, which is drawn when a call is given a key.
        compute_dtype: With `jnp.bfloat16`, the hidden layers compute in that. The weights, the
            norms and the output layer stay in float32.
        key: For the initial weights.

    Example:
        ```python
        outputs = rl.MLP(3, 2, hidden=(16, 16), layer_norm=True, key=key)(jnp.ones(3))
        ```
    """

    layers: tuple[Linear | NoisyLinear, ...]
    _dropout: Dropout | None
    _norms: tuple[eqx.nn.LayerNorm | BatchNorm, ...] | None
    activation: Activation = eqx.field(static=True)
    compute_dtype: np.dtype | None = eqx.field(default=None, static=True)
    _input_norm: BatchNorm | None = None

    def __init__(
        self,
        in_size: Count,
        out_size: Count,
        *,
        hidden: Counts = (128, 128),
        activation: Activation = jax.nn.relu,
        dropout: Number = 0.0,
        layer_norm: bool = False,
        batch_norm: bool = False,
        weight_norm: bool = False,
        weight_init: Initializer | None = None,
        noisy: bool = False,
        compute_dtype: ComputeDtype = None,
        key: Key,
    ):
        ends = as_count(in_size, "in_size"), as_count(out_size, "out_size")
        sizes = ends[0], *as_counts(hidden, "hidden"), ends[1]
        if layer_norm and batch_norm:
            raise ValueError("`layer_norm` and `batch_norm` take the same place: choose one.")
        if noisy and (batch_norm or weight_norm):
            raise ValueError("`noisy` layers take no `batch_norm` or `weight_norm`: choose one.")
        last: Tree = NoisyLinear if noisy else functools.partial(Linear, weight_norm=weight_norm)
        if batch_norm:
            inner = functools.partial(last, use_bias=False)
        else:
            inner = last
        kinds = [inner] * (len(sizes) - 2) + [last]
        keys = split(key, len(sizes) - 1)
        self.layers = tuple(
            kind(*shape, weight_init=weight_init, key=k)
            for kind, shape, k in zip(kinds, itertools.pairwise(sizes), keys)
        )
        if np.isscalar(dropout) and dropout == 0:
            self._dropout = None
        else:
            self._dropout = Dropout(dropout)
        norm = BatchNorm if batch_norm else eqx.nn.LayerNorm
        if layer_norm or batch_norm:
            self._norms = tuple(map(norm, sizes[1:-1]))
        else:
            self._norms = None
        self._input_norm = BatchNorm(sizes[0]) if batch_norm else None
        self.activation = activation
        self.compute_dtype = as_compute_dtype(compute_dtype)

    @property
    def _out_size(self) -> int:
        last = self.layers[-1]
        return (last.mean if isinstance(last, NoisyLinear) else last).bias.shape[-1]

    def __call__(
        self, x: Real[ArrayLike, " in_size"], *, key: Key | None = None
    ) -> Float[Array, " out_size"]:
        x = jnp.asarray(x, default_float())
        if self._input_norm is not None:
            x = self._input_norm(x)
        is_random = self._dropout is not None or isinstance(self.layers[0], NoisyLinear)
        keys = iter(() if key is None or not is_random else split(key, 2 * len(self.layers)))
        narrow = self.compute_dtype
        wide = None if self.compute_dtype is None else x.dtype
        for i, layer in enumerate(cast(self.layers[:-1], narrow)):
            x = layer(cast(x, narrow), key=next(keys, None))
            if self._dropout is not None:
                x = self._dropout(cast(x, wide), key=next(keys, None))
            if self._norms is not None:
                x = self._norms[i](cast(x, wide))
            x = activate(self.activation, x)
        return self.layers[-1](cast(x, wide), key=next(keys, None))


def with_small_output(mlp: MLP, bias: Array | None = None) -> MLP:
    """`mlp` with its last layer a hundred times smaller, so that it starts near 0 or `bias`."""
    small = jax.tree.map(lambda x: x / 100, mlp.layers[-1])
    if bias is not None:
        small = eqx.tree_at(lambda layer: layer.bias, small, bias)
    return eqx.tree_at(lambda mlp: mlp.layers[-1], mlp, small)
