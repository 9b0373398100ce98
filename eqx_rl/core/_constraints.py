"""Layers whose weights are brought back to an allowed set after each gradient step."""

import abc

import equinox as eqx
import jax

from ..support._types import Self, T


class AbstractConstrained(eqx.Module):
    @abc.abstractmethod
    def projected(self) -> Self:
        """This layer with the nearest weights that are allowed."""


def project(weights: T) -> T:
    def is_constrained(node: object) -> bool:
        return isinstance(node, AbstractConstrained)

    return jax.tree.map(
        lambda x: x.projected() if is_constrained(x) else x, weights, is_leaf=is_constrained
    )
