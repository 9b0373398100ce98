"""Cheap calls of compiled code, for a loop that makes one at every step."""

from collections.abc import Sequence
from typing import Any, final

import equinox as eqx
import jax

from ..core._types import Tree


@final
@jax.tree_util.register_pytree_node_class
class Packed:
    """Any tree as a flat list of arrays, which crosses into `jit` far faster than modules do."""

    def __init__(self, arrays: Sequence[Any], rest: Any):
        self._arrays, self._rest = arrays, rest

    @staticmethod
    def of(tree: Tree) -> "Packed":
        leaves, structure = jax.tree.flatten(tree)
        arrays, others = eqx.partition(leaves, eqx.is_array)
        return Packed(arrays, (structure, tuple(others)))

    def unpack(self) -> Tree:
        structure, others = self._rest
        return structure.unflatten(b if a is None else a for a, b in zip(self._arrays, others))

    def tree_flatten(self) -> tuple[Sequence[Any], Any]:
        return self._arrays, self._rest

    @classmethod
    def tree_unflatten(cls, rest: Any, arrays: Sequence[Any]) -> "Packed":
        return cls(arrays, rest)
