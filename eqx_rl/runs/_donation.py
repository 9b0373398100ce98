"""Showing a callback the run without copying its buffer, unless the callback keeps it."""

import gc
import sys
from typing import final

import equinox as eqx
import jax

from ..backend._layout import LARGE_BYTES, copy_arrays
from ..backend._storage import is_storage
from ..support._types import Leaf, T, Tree


@final
class CopyBeforeDonating:
    """Keeps a run that a callback was shown usable, although the engine donates the same arrays.

    Small arrays are copied after every showing. A buffer's large ones are copied only if the
    callback still refers to them, which their reference counts show.
    """

    def __init__(self):
        self._large: list[Leaf] | None = None
        self._counts: list[int] = []

    def share(self, run: T) -> T:
        if self._large is None:
            self._large = _large_arrays(run)
            self._counts = self._references()
        # Rebuild the modules, so that a callback that keeps one adds references to its arrays.
        return jax.tree.map(lambda x: x, run)

    def _references(self) -> list[int]:
        return [sys.getrefcount(array) for array in self._large or ()]

    def is_referenced(self) -> bool:
        if self._references() != self._counts:
            gc.collect(1)  # What is left may be a cycle that nothing refers to.
        return self._references() != self._counts

    def safe_to_donate(self, run: T) -> T:
        """`run`, in arrays that are safe to donate."""
        if self._large is None:
            return run
        if self.is_referenced():
            free = set()
        else:
            free = set(map(id, self._large))
        self._large = None
        self._counts = []
        leaves, structure = jax.tree.flatten(run)
        shared, rest = eqx.partition(leaves, lambda x: eqx.is_array(x) and id(x) not in free)
        return structure.unflatten(eqx.combine(copy_arrays(shared), rest))


def _large_arrays(run: Tree) -> list[Leaf]:
    storage = list(filter(is_storage, jax.tree.leaves(run, is_leaf=is_storage)))
    return [x for x in jax.tree.leaves(storage) if x.size * x.dtype.itemsize >= LARGE_BYTES]
