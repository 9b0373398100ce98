"""The multi-layer perceptron."""

import functools
import itertools
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Real

from ..backend._precision import as_compute_dtype, cast
from ..backend._random import split
from ..support._arguments import as_count, as_counts
from ..support._types import (
    Activation,
    ComputeDtype,
    Count,
    Counts,
    Initializer,
    Key,
    Number,
    Tree,
    default_float,
)
from ._batch_norm import BatchNorm
from ._layers import AbstractActivated, Dropout, Linear, NoisyLinear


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
            x = self.activation(x)
        return self.layers[-1](cast(x, wide), key=next(keys, None))


def with_small_output(mlp: MLP, bias: Array | None = None) -> MLP:
    """`mlp` with its last layer a hundred times smaller, so that it starts near 0 or `bias`."""
    small = jax.tree.map(lambda x: x / 100, mlp.layers[-1])
    if bias is not None:
        small = eqx.tree_at(lambda layer: layer.bias, small, bias)
    return eqx.tree_at(lambda mlp: mlp.layers[-1], mlp, small)
