"""Forms that launch fewer kernels on an accelerator. On a CPU most are the plain operation.

`benchmarks/kernels.py` shows what a change here does to the counts.
"""

import functools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int32, Real

from ..support._gradients import safe_sqrt
from ..support._types import Scalar, T, Tree
from ._platform import on_cpu

# Each reduction is a kernel, but a few terms that are written out fuse with what surrounds them.
_FEW = 8
_MOST_JOINED_ITEMS = 256
_MOST_UNPINNED = 2**12
_MOST_JOINED_WEIGHTS = 2**16
_MOST_FOLDS = 16
_LEAST_FOLDED = 2**7


def _is_few(values: Array) -> bool:
    return values.ndim > 0 and 0 < len(values) <= _FEW and not on_cpu()


def total(values: Real[Array, "terms ..."]) -> Array:
    return _written_sum(values) if _is_few(values) else values.sum(0)


@jax.custom_jvp
def _written_sum(values: Array) -> Array:
    return functools.reduce(jnp.add, jnp.unstack(values))


# The gradient of the written form would be a concatenation, which is a kernel again.
_written_sum.defjvps(lambda change, _, values: change.sum(0))


def argmax(values: Real[Array, "..."]) -> Int32[Array, ""]:
    """As in NumPy, the first of equals wins, and NaN beats any number."""
    if values.ndim > 1 or not _is_few(values):
        return jnp.argmax(values).astype(jnp.int32)
    best, *rest = jnp.unstack(values)
    index = jnp.int32(0)
    for i, value in enumerate(rest, 1):
        stays = (value <= best) | jnp.isnan(best)
        best = jnp.where(stays, best, value)
        index = jnp.where(stays, index, i)
    return index


def log_softmax(logits: Float[Array, " actions"]) -> Float[Array, " actions"]:
    if not _is_few(logits):
        return jax.nn.log_softmax(logits)
    shifted = logits - functools.reduce(jnp.maximum, jnp.unstack(jax.lax.stop_gradient(logits)))
    return shifted - jnp.log(total(jnp.exp(shifted)))


def unroll() -> int:
    """For a scan of a few operations, whose every turn would launch a kernel just to count."""
    return 1 if on_cpu() else 16


def materialize(tree: T) -> T:
    """Has `tree` computed once, before any of its readers.

    Otherwise XLA repeats the computation inside each reader, and copies its inputs to keep them.
    """
    if on_cpu():
        return tree
    arrays, static = eqx.partition(tree, eqx.is_array)
    return eqx.combine(_barrier(arrays), static)


@jax.custom_jvp
def _barrier(arrays: Tree) -> Tree:
    return jax.lax.optimization_barrier(arrays)


@functools.partial(_barrier.defjvp, symbolic_zeros=True)
def _barrier_jvp(primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
    """JAX's own rule gives every array a tangent if one has any, also an environment's state."""
    return _barrier(primals[0]), tangents[0]


def row_major(grads: T) -> T:
    """Keeps XLA from transposing weights and moments to the layout of their gradient's product."""

    def pin(x: Array) -> Array:
        is_large = x.ndim > 1 and x.size > _MOST_UNPINNED
        return materialize(x.ravel()).reshape(x.shape) if is_large else x

    return grads if on_cpu() else jax.tree.map(pin, grads)


def global_norm(grads: Tree) -> Scalar:
    """Arrays are joined, so that they take one reduction and not one each."""
    with jax.numpy_dtype_promotion("standard"):
        if on_cpu() and (arrays := jax.tree.leaves(grads)):
            return safe_sqrt(jnp.concatenate([_folded_squares(x) for x in arrays]).sum())
        small, large = eqx.partition(grads, lambda x: x.size <= _MOST_JOINED_WEIGHTS)
        if small := jax.tree.leaves(small):
            small = materialize(jnp.concatenate([x.ravel() for x in small]))
        return safe_sqrt(optax.tree.norm((small, large), squared=True))


def _folded_squares(x: Array) -> Float[Array, " sums"]:
    """A shorter vector whose sum is that of the squares of `x`.

    On a CPU, XLA reduces a long vector several times more slowly than it adds slices of it.
    """
    if x.size < _LEAST_FOLDED:
        slices = [x]
    else:
        rows = x.reshape(-1, x.shape[-1])
        slices = jnp.split(rows, math.gcd(len(rows), _MOST_FOLDS))
    return functools.reduce(jnp.add, [(part * part.conj()).real for part in slices]).ravel()


def join(tree: Tree) -> tuple[Tree, Callable[[Tree], Tree]]:
    """Joins small arrays into a vector of floats and one of integers, for a scan to write.

    Also returns the inverse, which takes these with leading axes. Gradients pass through.
    """
    if on_cpu():
        return tree, lambda stacked: stacked
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
    kinds = {np.dtype(np.float32): 0, np.dtype(np.int32): 1, np.dtype(bool): 1}
    rows = [kinds.get(x.dtype) if x.size <= _MOST_JOINED_ITEMS else None for x in leaves]
    parts = [[jnp.zeros(0, jnp.float32)], [jnp.zeros(0, jnp.int32)]]
    places = []
    likes = []
    for x, row in zip(leaves, rows):
        likes.append(jax.typeof(x))
        start = 0 if row is None else sum(map(len, parts[row]))
        places.append(slice(start, start + x.size))
        if row is not None:
            parts[row].append(x.ravel().astype(parts[row][0].dtype))

    def split(stacked: Tree) -> Tree:
        vectors = stacked[0]
        rest = iter(stacked[1])
        leading = vectors[0].shape[:-1]
        return structure.unflatten(
            next(rest)
            if row is None
            else vectors[row][..., place].reshape(leading + x.shape).astype(x.dtype)
            for x, row, place in zip(likes, rows, places)
        )

    rest = [x for x, row in zip(leaves, rows) if row is None]
    return ([jnp.concatenate(row) for row in parts], rest), split
