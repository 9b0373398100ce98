"""Arrays that all members of a population read, and that exist once."""

import functools
import hashlib
from collections.abc import Iterable
from typing import final

import jax
import numpy as np

from ..support._tracing import is_traced
from ..support._types import T, Tree
from ._processes import to_host


@final
class Shared:
    """A leaf that holds a tree of arrays but is no array, so that `vmap` and `stack` leave it be.

    It equals any other with the same contents. Nothing copies, donates or saves them. A compiled
    call would take them for constants, so an engine puts in `as_shapes` and passes them apart.
    """

    def __init__(self, value: Tree):
        self.value = value

    @functools.cached_property
    def _form(self) -> Tree:
        leaves, structure = jax.tree.flatten(self.value)
        return structure, tuple((x.shape, x.dtype) for x in leaves)

    @functools.cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256()
        for x in jax.tree.leaves(self.value):
            digest.update(f"{x.dtype}{x.shape}".encode())
            if not isinstance(x, jax.ShapeDtypeStruct):
                digest.update(np.ascontiguousarray(to_host(x)).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()[:32]

    def __hash__(self) -> int:
        return hash(self._form[1])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Shared) or self._form != other._form:
            return False
        pairs = zip(jax.tree.leaves(self.value), jax.tree.leaves(other.value))
        return all(a is b for a, b in pairs) or self._digest == other._digest

    def __repr__(self) -> str:
        return f"shared data with SHA-256 {self._digest}"

    def __reduce__(self) -> tuple[object, ...]:
        return Shared, (self.value,)

    def as_shapes(self) -> "Shared":
        return Shared(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.value))


def share(value: Tree) -> Tree:
    """`value` as a `Shared`. Traced arrays may differ between members, so they stay as they are."""
    return value if is_traced(value) else Shared(value)


def shared_in(tree: Tree) -> list[Shared]:
    return [x for x in jax.tree.leaves(tree) if isinstance(x, Shared)]


def substitute(tree: T, values: Iterable[Tree]) -> T:
    """`tree` with the next of `values` in the place of each `Shared`."""
    values = iter(values)
    return jax.tree.map(lambda x: next(values) if isinstance(x, Shared) else x, tree)


def unshared(tree: T) -> T:
    return substitute(tree, [x.value for x in shared_in(tree)])


def reshared(new: T, old: Tree) -> T:
    """`new` with each `Shared` of `old` back in its place."""
    if not shared_in(old):
        return new
    return jax.tree.map(lambda was, now: was if isinstance(was, Shared) else now, old, new)
