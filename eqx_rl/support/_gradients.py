"""Errors in place of gradients that would silently be zero."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike

from ._tracing import concrete_values, is_traced
from ._types import T, Tree


def refuse_gradient(outputs: T, sources: Tree, message: str, *, unless: ArrayLike = False) -> T:
    """Returns `outputs`, and makes differentiating them by `sources` raise a `TypeError`.

    The error is raised while tracing, so the guard adds nothing to a compiled program. If the flag
    `unless` is true the gradient is allowed; if that flag is traced, the error comes at run time.
    """
    is_float = eqx.is_inexact_array
    traced = [x for x in jax.tree.leaves(sources) if is_float(x) and is_traced(x)]
    allowed = concrete_values(unless)
    if not traced or (allowed.size and allowed.all()):
        return outputs
    zero: Tree = _guarded_zero(message, traced, None if allowed.size else unless)
    return jax.tree.map(lambda x: x + jnp.asarray(zero, x.dtype) if is_float(x) else x, outputs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _guarded_zero(message: str, sources: Tree, allowed: Tree) -> Array:
    return jnp.zeros(())


def _forward(message: str, sources: Tree, allowed: Tree) -> tuple[Array, Tree]:
    if allowed is None:
        return jnp.zeros(()), None
    return jnp.zeros(()), ([jnp.zeros_like(x.value) for x in sources], allowed.value)


def _backward(message: str, residual: Tree, cotangent: Tree) -> tuple[Tree, None]:
    if isinstance(cotangent, SymbolicZero):
        return None, None
    if residual is None:
        raise TypeError(message)
    zeros, allowed = residual
    return eqx.error_if(zeros, ~allowed, message), None


_guarded_zero.defvjp(_forward, _backward, symbolic_zeros=True)
