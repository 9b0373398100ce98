"""Helpers for PyTrees that hold arrays beside other leaves, such as activation functions."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, final

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Bool

from ._arguments import to_jax_dtype
from ._tracing import is_traced
from ._types import T, Tree


def map_arrays(f: Callable[..., Tree], tree: T, *rest: Tree) -> T:
    """`jax.tree.map` over the arrays alone."""
    return jax.tree.map(lambda x, *more: f(x, *more) if eqx.is_array(x) else x, tree, *rest)


def is_key(array: Tree) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _strong_copy(leaf: Tree) -> Array:
    if eqx.is_array(leaf) and is_key(leaf):
        return jnp.copy(leaf)
    if isinstance(leaf, np.ndarray | np.generic):
        leaf = to_jax_dtype(leaf)
    return jnp.array(leaf, jnp.result_type(leaf))


def copy(tree: T) -> T:
    """Copies the arrays of `tree` without weak types, so it can be donated and compiles once."""
    return map_arrays(_strong_copy, tree)


def as_arrays(tree: Tree) -> Tree:
    """Like `copy`, but Python numbers become arrays too, so that a loop can change them."""
    return jax.tree.map(_strong_copy, tree)


def replace(module: T, **fields: Tree) -> T:
    """`eqx.tree_at` for fields of `module` itself, which spares two walks over the whole tree."""
    if unknown := fields.keys() - vars(module).keys():
        raise AttributeError(f"{type(module).__name__} has no field {sorted(unknown)}.")
    new = object.__new__(type(module))
    vars(new).update(vars(module), **fields)
    return new


def select(condition: Bool[Array, ""] | bool, if_true: T, if_false: T) -> T:
    """`jnp.where` on whole trees. Never use it on a buffer: it reads all of both."""
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return map_arrays(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)


def to_one_device(array: Tree) -> Tree:
    """Moves a sharded `array` to the default device, so it can be combined with any other array."""
    if is_traced(array) or not isinstance(array, jax.Array) or len(array.sharding.device_set) == 1:
        return array
    if is_key(array):
        return jr.wrap_key_data(to_one_device(jr.key_data(array)), impl=jr.key_impl(array))
    return jnp.array(np.asarray(array))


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
