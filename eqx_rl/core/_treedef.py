"""A PyTree structure that can be pickled, for use in static fields."""

import dataclasses
from collections.abc import Iterable
from typing import Any, final

import jax

from ._types import Tree


@final
@dataclasses.dataclass(frozen=True)
class TreeDef:
    """Wraps JAX's `PyTreeDef`, which does not survive pickling if it contains an `eqx.Module`."""

    _inner: Any  # JAX's `PyTreeDef`, which type checkers do not accept as a type.

    def unflatten(self, leaves: Iterable[Tree]) -> Tree:
        return self._inner.unflatten(leaves)

    def skeleton(self) -> Tree:
        """The tree with 0 for each leaf."""
        return self.unflatten([0] * self._inner.num_leaves)

    def __reduce__(self) -> tuple[object, ...]:
        return _from_skeleton, (self.skeleton(),)


def _from_skeleton(tree: Tree) -> TreeDef:
    return TreeDef(jax.tree.structure(tree))
