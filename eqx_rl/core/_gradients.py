"""Turning a gradient that would silently be zero into an error."""

import functools
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from ._tracing import is_traced
from ._types import Tree

T = TypeVar("T")


def refuse_gradient(outputs: T, sources: Tree, message: str) -> T:
    """`outputs` unchanged, but their gradient with respect to `sources` is a `TypeError`.

    It is raised while tracing, and nothing of this is left in a compiled program.
    """
    traced = [x for x in jax.tree.leaves(sources) if eqx.is_inexact_array(x) and is_traced(x)]
    if not traced:
        return outputs
    zero: Any = _zero(message, traced)
    return jax.tree.map(
        lambda x: x + jnp.asarray(zero, x.dtype) if eqx.is_inexact_array(x) else x, outputs
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _zero(message: str, sources: Any) -> Array:
    return jnp.zeros(())


def _forward(message: str, sources: Any) -> tuple[Array, None]:
    return jnp.zeros(()), None


def _backward(message: str, residual: None, cotangent: Any) -> tuple[None]:
    if not isinstance(cotangent, SymbolicZero):
        raise TypeError(message)
    return (None,)


_zero.defvjp(_forward, _backward, symbolic_zeros=True)
