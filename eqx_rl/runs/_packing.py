"""Joining small arrays into one, for a loop that calls compiled code at every step.

Each array that enters or leaves a call costs microseconds, which is more than its arithmetic.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array

from ..backend._layout import Layout
from ..support._structure import is_shaped
from ..support._tree import is_key
from ..support._types import Leaf, Tree

_MOST_JOINED_ITEMS = 2**12


@final
@dataclasses.dataclass(frozen=True)
class Packing:
    """How one member's tree becomes a list: a vector of 32-bit words, and then its other arrays.

    Attributes:
        structure: That of the tree.
        leaves: The shape and dtype of each array, and any other leaf as it is.
    """

    structure: Tree
    leaves: tuple[Leaf, ...]

    @staticmethod
    def of(tree: Tree, member_axes: int = 0) -> "Packing":
        def shape(x: Leaf) -> Leaf:
            return jax.ShapeDtypeStruct(x.shape[member_axes:], x.dtype) if is_shaped(x) else x

        leaves, structure = jax.tree.flatten(tree)
        return Packing(structure, tuple(map(shape, leaves)))

    @property
    def shapes(self) -> Tree:
        return self.structure.unflatten(self.leaves)

    @functools.cached_property
    def _slots(self) -> list[tuple[tuple[int, ...], np.dtype, slice | None]]:
        """Each array's shape and dtype, a key's being its data's, and its words if it is joined."""
        slots, start = [], 0
        for x in filter(is_shaped, self.leaves):
            x = jax.eval_shape(jr.key_data, x) if is_key(x) else x
            is_joined = x.size <= _MOST_JOINED_ITEMS and (x.dtype.itemsize == 4 or x.dtype == bool)
            slots.append((x.shape, x.dtype, slice(start, start + x.size) if is_joined else None))
            start += x.size * is_joined
        return slots

    def pack(self, tree: Tree) -> list[Array]:
        arrays = filter(eqx.is_array, jax.tree.leaves(tree))
        words, rest = [jnp.zeros(0, jnp.uint32)], []
        for x, (_, dtype, place) in zip(arrays, self._slots, strict=True):
            x = jr.key_data(x) if is_key(x) else jnp.asarray(x, dtype)
            if place is None:
                rest.append(x)
            else:
                word = x.astype(jnp.uint32) if dtype.kind == "b" else x.view(jnp.uint32)
                words.append(word.ravel())
        return [jnp.concatenate(words), *rest]

    def _split(self, packed: Sequence[Leaf], leading: tuple[int, ...]) -> list[Leaf]:
        words, rest = packed[0], iter(packed[1:])
        return [
            next(rest) if place is None else _from_words(words[..., place], dtype, leading + shape)
            for shape, dtype, place in self._slots
        ]

    def unpack(self, packed: Sequence[Array]) -> Tree:
        arrays = iter(self._split(packed, ()))

        def restore(like: Leaf) -> Leaf:
            array = next(arrays)
            return jr.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array

        return self.structure.unflatten(restore(x) if is_shaped(x) else x for x in self.leaves)

    def packer_on_host(self, layout: Layout) -> Callable[[Tree], list[np.ndarray]]:
        """A function that packs all members' NumPy arrays, of any shapes with the right items.

        It reuses its vector of words, so wait for a call's results before packing the next.
        """
        leading, ends = layout.shape, [place.stop for _, _, place in self._slots if place]
        words = np.zeros((*leading, max(ends)), np.uint32)
        views = [
            place and words[..., place].view(np.uint32 if dtype.kind == "b" else dtype)
            for _, dtype, place in self._slots
        ]

        def pack(tree: Tree) -> list[np.ndarray]:
            packed = [words]
            for x, view, (shape, dtype, _) in zip(jax.tree.leaves(tree), views, self._slots):
                if view is None:
                    packed.append(np.asarray(x, dtype).reshape(leading + shape))
                else:
                    view[...] = x.reshape(view.shape)
            return packed if layout.keeps_shape else [layout.pad(x) for x in packed]

        return pack

    def unpack_on_host(self, packed: Sequence[Array], layout: Layout) -> Tree:
        """NumPy arrays whose first axis runs over the environments of all members."""
        members = layout.members
        arrays = [np.asarray(x)[:members] if layout.shape else np.asarray(x)[None] for x in packed]
        return self.structure.unflatten(
            x.reshape(members * x.shape[1], *x.shape[2:]) for x in self._split(arrays, (members,))
        )

    def zeros_on_host(self, members: int) -> Tree:
        zeros = (np.zeros((members, *shape), dtype) for shape, dtype, _ in self._slots)
        return self.structure.unflatten(zeros)


def _from_words(words: Leaf, dtype: np.dtype, shape: tuple[int, ...]) -> Leaf:
    return (words != 0 if dtype.kind == "b" else words.view(dtype)).reshape(shape)
