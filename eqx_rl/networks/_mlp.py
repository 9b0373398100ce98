"""The multi-layer perceptron."""

import itertools
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Real

from ..core._arguments import as_count, as_counts
from ..core._precision import as_compute_dtype, cast
from ..core._random import split
from ..core._types import (
    SINCE_VERSION_2,
    Activation,
    ComputeDtype,
    Count,
    Counts,
    Key,
    Number,
    default_float,
)
from ._layers import Dropout, Linear, NoisyLinear


@final
class MLP(eqx.Module):
    """A multi-layer perceptron for one input vector, with no activation on its output.

    Args:
        in_size: The length of the input.
        out_size: The length of the output.
        hidden: The width of each hidden layer; `()` gives a linear map.
        activation: Applied after each hidden layer.
        dropout: The rate of dropout in the hidden layers, which applies when a call has a key.
            The plain number 0 builds none, so such a network stacks only with its like.
        layer_norm: Whether each hidden layer is normalised, after dropout and before `activation`.
        noisy: Whether the weights have learned noise, which is drawn when a call is given a key.
        compute_dtype: With `jnp.bfloat16`, the hidden layers compute in that. The weights, the
            layer norms and the output layer stay in float32.
        key: For the initial weights.

    Example:
        ```python
        outputs = rl.MLP(3, 2, hidden=(16, 16), layer_norm=True, key=key)(jnp.ones(3))
        ```
    """

    layers: tuple[Linear | NoisyLinear, ...]
    _dropout: Dropout | None
    _norms: tuple[eqx.nn.LayerNorm, ...] | None
    activation: Activation = eqx.field(static=True)
    compute_dtype: np.dtype | None = eqx.field(default=None, static=True, metadata=SINCE_VERSION_2)

    def __init__(
        self,
        in_size: Count,
        out_size: Count,
        *,
        hidden: Counts = (128, 128),
        activation: Activation = jax.nn.relu,
        dropout: Number = 0.0,
        layer_norm: bool = False,
        noisy: bool = False,
        compute_dtype: ComputeDtype = None,
        key: Key,
    ):
        ends = as_count(in_size, "in_size"), as_count(out_size, "out_size")
        sizes = ends[0], *as_counts(hidden, "hidden"), ends[1]
        keys = split(key, len(sizes) - 1)
        layer = NoisyLinear if noisy else Linear
        shapes = itertools.pairwise(sizes)
        self.layers = tuple(layer(*shape, key=k) for shape, k in zip(shapes, keys))
        self._dropout = None if np.isscalar(dropout) and dropout == 0 else Dropout(dropout)
        self._norms = tuple(map(eqx.nn.LayerNorm, sizes[1:-1])) if layer_norm else None
        self.activation, self.compute_dtype = activation, as_compute_dtype(compute_dtype)

    def __call__(
        self, x: Real[ArrayLike, " in_size"], *, key: Key | None = None
    ) -> Float[Array, " out_size"]:
        x = jnp.asarray(x, default_float())
        is_random = self._dropout is not None or isinstance(self.layers[0], NoisyLinear)
        keys = iter(() if key is None or not is_random else split(key, 2 * len(self.layers)))
        narrow, wide = self.compute_dtype, None if self.compute_dtype is None else x.dtype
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
    small = small if bias is None else eqx.tree_at(lambda layer: layer.bias, small, bias)
    return eqx.tree_at(lambda mlp: mlp.layers[-1], mlp, small)
