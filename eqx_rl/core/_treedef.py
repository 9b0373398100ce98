"""The structure of a PyTree, as a static field can hold it."""

import dataclasses
from collections.abc import Iterable
from typing import Any, final

import jax

from ._types import Tree


@final
@dataclasses.dataclass(frozen=True)
class TreeDef:
    """JAX's `PyTreeDef`, which by itself is broken by pickling if it has an `eqx.Module` in it."""

    _inner: Any

    def unflatten(self, leaves: Iterable[Any]) -> Tree:
        return self._inner.unflatten(leaves)

    def skeleton(self) -> Tree:
        """The tree with 0 for each leaf."""
        return self.unflatten([0] * self._inner.num_leaves)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_skeleton, (self.skeleton(),)


def _from_skeleton(tree: Tree) -> TreeDef:
    return TreeDef(jax.tree.structure(tree))
