"""Turning a gradient that would silently be zero into an error."""

import functools
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from ._tracing import is_traced, known_values
from ._types import Tree

T = TypeVar("T")


def refuse_gradient(outputs: T, sources: Tree, message: str, *, unless: Any = False) -> T:
    """`outputs` unchanged, but their gradient with respect to `sources` is a `TypeError`.

    It is raised while tracing, and nothing of this is left in a compiled program. Where the
    flag `unless` is true the gradient is allowed; if that is traced, the error comes at run time.
    """
    traced = [x for x in jax.tree.leaves(sources) if eqx.is_inexact_array(x) and is_traced(x)]
    allowed = known_values(unless)
    if not traced or (allowed.size and allowed.all()):
        return outputs
    zero: Any = _zero(message, traced, None if allowed.size else unless)
    return jax.tree.map(
        lambda x: x + jnp.asarray(zero, x.dtype) if eqx.is_inexact_array(x) else x, outputs
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _zero(message: str, sources: Any, allowed: Any) -> Array:
    return jnp.zeros(())


def _forward(message: str, sources: Any, allowed: Any) -> tuple[Array, Any]:
    if allowed is None:
        return jnp.zeros(()), None
    return jnp.zeros(()), ([jnp.zeros_like(x.value) for x in sources], allowed.value)


def _backward(message: str, residual: Any, cotangent: Any) -> tuple[Any, None]:
    if isinstance(cotangent, SymbolicZero):
        return None, None
    if residual is None:
        raise TypeError(message)
    zeros, allowed = residual
    return eqx.error_if(zeros, ~allowed, message), None


_zero.defvjp(_forward, _backward, symbolic_zeros=True)
