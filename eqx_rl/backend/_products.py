"""The product of a layer's weight with one input, in the forms that XLA computes fastest.

A weight has its shorter side first: `[in, out]`, or `[out, in]` if the layer `narrows`.
"""

import functools
from collections.abc import Sequence

import jax
import jax.extend
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from ..support._types import Tree
from ._platform import on_cpu

# A product that sums over a few terms is written out, so that it fuses with the activation beside
# it. That is the forward pass of a thin first layer, and the backward pass of a thin last one. It
# saves time on a CPU, and kernels on a GPU.
_THIN = 4
# The gradient of a wide layer has a faster form. Unless the layer is very wide, that pays only in
# a large batch: at a width of 64 it saves a fifth of XQC's time, and would cost DQN 3%.
_WIDE = 32
_VERY_WIDE = 128
_LARGE_BATCH = 256


def product(x: Float[Array, " in_size"], weight: Array, narrows: bool) -> Float[Array, " out_size"]:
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
