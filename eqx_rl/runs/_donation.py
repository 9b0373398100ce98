"""Showing a callback the run without copying its buffer, unless the callback keeps it."""

import gc
import sys
from typing import Any, TypeVar, final

import equinox as eqx
import jax

from ..core._layout import LARGE_BYTES, copy_arrays
from ..core._storage import is_storage
from ..core._types import Tree

T = TypeVar("T")


@final
class Loan:
    """Keeps a run that was lent usable, although the engine's own is about to be donated.

    Small arrays are copied whenever they were lent. A buffer's large ones are copied only if
    something still refers to them, which their reference counts show.
    """

    def __init__(self):
        self._large: list[Any] | None = None
        self._counts: list[int] = []

    def lend(self, run: T) -> T:
        if self._large is None:
            self._large = _large_arrays(run)
            self._counts = self._references()
        # In new modules, so that keeping any part of it adds a reference to each array there.
        return jax.tree.map(lambda x: x, run)

    def _references(self) -> list[int]:
        return [sys.getrefcount(array) for array in self._large or ()]

    def is_kept(self) -> bool:
        if self._references() != self._counts:
            gc.collect(1)  # What is left may be a cycle that nothing refers to.
        return self._references() != self._counts

    def take_back(self, run: T) -> T:
        """`run`, in arrays that are safe to donate."""
        if self._large is None:
            return run
        free = set() if self.is_kept() else set(map(id, self._large))
        self._large, self._counts = None, []
        leaves, structure = jax.tree.flatten(run)
        lent, rest = eqx.partition(leaves, lambda x: eqx.is_array(x) and id(x) not in free)
        return structure.unflatten(eqx.combine(copy_arrays(lent), rest))


def _large_arrays(run: Tree) -> list[Any]:
    storage = list(filter(is_storage, jax.tree.leaves(run, is_leaf=is_storage)))
    return [x for x in jax.tree.leaves(storage) if x.size * x.dtype.itemsize >= LARGE_BYTES]
