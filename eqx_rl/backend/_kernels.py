"""Computations that have one form for a CPU and another, with the same result, for an accelerator.

A CPU's time goes to arithmetic and cache misses, and an accelerator's, for a small step, to
launching kernels. `benchmarks/kernels.py` shows what a change here does to the counts.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float, Int32, Real

from ..support._tracing import is_traced
from ..support._types import Gradients, Scalar, T, Tree

# Each reduction is a kernel, but a few terms that are written out fuse with what surrounds them.
_FEW = 8
_MOST_JOINED_ITEMS = 256
_MOST_UNPINNED = 2**12
_MOST_JOINED_WEIGHTS = 2**16
_MOST_FOLDS = 16
_LEAST_FOLDED = 2**7

# Unlike a plain global, this is part of the key of `jax.jit`'s caches.
_ON_CPU = jax.make_user_context(None)

# A product that sums over a few terms is written out, so that it fuses with the activation beside
# it. That is the forward pass of a thin first layer, and the backward pass of a thin last one. It
# saves time on a CPU, and kernels on a GPU.
_THIN = 4
# The gradient of a wide layer has a faster form. Unless the layer is very wide, that pays only in
# a large batch: at a width of 64 it saves a fifth of XQC's time, and would cost DQN 3%.
_WIDE = 32
_VERY_WIDE = 128
_LARGE_BATCH = 256


def on_cpu() -> bool:
    if _ON_CPU.value is None:
        return jax.default_backend() == "cpu"
    return _ON_CPU.value


def tracing_for(platform: str) -> contextlib.AbstractContextManager[None]:
    return _ON_CPU(platform == "cpu")


def for_any_backend(f: Callable[..., T], *args: Tree) -> T:
    """`f(*args)` in the form that suits whichever device it is later compiled for.

    Unless that is already known, both forms are traced, and lowering keeps one.
    """
    if _ON_CPU.value is not None or not is_traced(args):
        return f(*args)

    def traced(platform: str) -> Callable[[], T]:
        with tracing_for(platform):
            return eqx.filter_closure_convert(lambda: f(*args))

    usual = traced(jax.default_backend())
    if usual.jaxpr.effects:  # pyright: ignore  # `vmap` refuses an `io_callback` in a branch.
        return usual()
    if on_cpu():
        cpu = usual
        other = traced("gpu")
    else:
        cpu = traced("cpu")
        other = usual
    static = []

    def arrays_of(form: Callable[[], T]) -> Tree:
        arrays, rest = eqx.partition(form(), eqx.is_array)
        static.append(rest)
        return arrays

    arrays = jax.lax.platform_dependent(
        cpu=lambda: arrays_of(cpu), default=lambda: arrays_of(other)
    )
    return eqx.combine(arrays, static[0])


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
    """The flat index of the largest value. The first of equals wins, and NaN beats any number."""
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
    """`jax.nn.log_softmax` of one vector."""
    if not _is_few(logits):
        return jax.nn.log_softmax(logits)
    shifted = logits - functools.reduce(jnp.maximum, jnp.unstack(jax.lax.stop_gradient(logits)))
    return shifted - jnp.log(total(jnp.exp(shifted)))


def activate(activation: Callable[[Array], Array], x: Array) -> Array:
    """`activation(x)`, with a cheaper form of ELU, unless that would round too coarsely."""
    if activation is jax.nn.elu and x.dtype.itemsize >= 4:
        return _elu(x)
    return activation(x)


@jax.custom_jvp
def _elu(x: Array) -> Array:
    """JAX's takes `expm1`, and its slope an `exp` more. That is a tenth of a wide layer's time."""
    return jnp.where(x > 0, x, jnp.exp(jnp.minimum(x, 0)) - 1)


_elu.defjvps(lambda change, y, _: change * jnp.where(y > 0, 1, y + 1))


def unroll() -> int:
    """For a scan of a few operations, whose every turn would launch a kernel just to count."""
    return 1 if on_cpu() else 16


def fence(x: Array) -> Array:
    """The identity. On a CPU, `x` is computed once, before any of its readers.

    XLA fuses every operation that it thinks cheap, also through a broadcast. A chain of them, such
    as a hash, is then repeated for each element of a far larger result. On a CPU it drops
    `optimization_barrier` before it fuses, but never looks into a call that may not be inlined.
    """
    return _fence_p.bind(x)


def _through_a_call(x: Array) -> Array:
    with set_xla_metadata(inlineable="false"):
        return jax.jit(lambda x: x)(x)


_fence_p = jax.extend.core.Primitive("fence")
_fence_p.def_impl(lambda x: x)
_fence_p.def_abstract_eval(lambda x: x)
batching.defvectorized(_fence_p)
ad.defjvp(_fence_p, lambda dx, x: dx)
mlir.register_lowering(_fence_p, lambda ctx, x: [x])
mlir.register_lowering(_fence_p, mlir.lower_fun(_through_a_call, False), platform="cpu")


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


def safe_sqrt(x: Array) -> Array:
    """A square root whose slope at 0 is 0. An infinite one would make every gradient NaN."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def global_norm(grads: Gradients) -> Scalar:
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


def product(x: Float[Array, " in_size"], weight: Array, narrows: bool) -> Float[Array, " out_size"]:
    """One input times a weight, which is `[in, out]`, or `[out, in]` if the layer `narrows`."""
    if len(weight) > _THIN and not _is_wide(weight):
        return _dot(x, weight, narrows)
    return _product(x, weight, narrows, _is_wide(weight))


def _is_wide(weight: Array) -> bool:
    return weight.shape[1] > _WIDE and on_cpu()


def _dot(x: Array, weight: Array, narrows: bool) -> Array:
    return lax.dot_general(x, weight, (((0,), (int(narrows),)), ((), ())))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _product(x: Array, weight: Array, narrows: bool, is_wide: bool) -> Array:
    if narrows or len(weight) > _THIN:
        return _dot(x, weight, narrows)
    return functools.reduce(jnp.add, map(jnp.multiply, jnp.unstack(x), jnp.unstack(weight)))


@functools.partial(_product.defjvp, symbolic_zeros=True)
def _product_jvp(narrows: bool, is_wide: bool, primals: Tree, tangents: Tree) -> Tree:
    x, weight = primals
    dx, dweight = tangents
    terms = []
    if not isinstance(dx, SymbolicZero):
        is_thin = narrows and len(weight) <= _THIN
        by_rows = lambda: jnp.stack([jnp.sum(row * dx) for row in weight])  # noqa: E731
        terms.append(by_rows() if is_thin else _dot(dx, weight, narrows))
    if not isinstance(dweight, SymbolicZero) and is_wide:
        terms.append(_for_wide_gradient(x, weight, dweight, narrows))
    elif not isinstance(dweight, SymbolicZero):
        terms.append(_dot(x, dweight, narrows))
    return _product(x, weight, narrows, is_wide), functools.reduce(jnp.add, terms)


def _for_wide_gradient(x: Array, weight: Array, dweight: Array, narrows: bool) -> Array:
    """`_dot`, whose transpose sums over a batch that is the last axis of its left operand.

    Only such a product goes to the CPU's fastest library, which for a wide layer saves more than
    moving the batch there costs.
    """
    if narrows and weight.shape[1] <= _VERY_WIDE:
        return _dot(x, dweight, narrows)
    if narrows:
        return lax.optimization_barrier(lax.dot_general(dweight, x, (((1,), (0,)), ((), ()))))
    return _dot(_batch_last_p.bind(x, weight), dweight, narrows)


def _batch_last(args: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int | None]:
    x, weight = args
    axis, weight_axis = axes
    if axis is None:
        return x, None
    if weight_axis is not None:  # This axis runs over networks, such as critics, and not samples.
        return _batch_last_p.bind(jnp.moveaxis(x, axis, 0), weight), 0
    if weight.shape[-1] <= _VERY_WIDE and x.shape[axis] < _LARGE_BATCH:
        return x, axis
    return lax.optimization_barrier(jnp.moveaxis(x, axis, -1)), x.ndim - 1


# The identity on `x`. The first axis that `vmap` adds to it, but not to `weight`, is stored last.
_batch_last_p = jax.extend.core.Primitive("batch_last")
_batch_last_p.def_impl(lambda x, weight: x)
_batch_last_p.def_abstract_eval(lambda x, weight: x)
batching.primitive_batchers[_batch_last_p] = _batch_last
ad.defjvp(_batch_last_p, lambda dx, x, weight: dx, None)
ad.primitive_transposes[_batch_last_p] = lambda cotangent, x, weight: (cotangent, None)
mlir.register_lowering(_batch_last_p, lambda ctx, x, weight: [x])
