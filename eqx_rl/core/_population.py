"""Populations: one module whose arrays all have leading member axes."""

import operator
from collections.abc import Iterable

import equinox as eqx
import jax
import jax.numpy as jnp

from ..backend._processes import to_local
from ..support._tracing import is_traced
from ..support._tree import first_difference, map_arrays
from ..support._types import Leaf, T, Tree


def stack(modules: Iterable[T]) -> T:
    """One population from modules of equal structure; its arrays gain a leading axis.

    `eqx.filter_vmap(make)(keys)` gives the same result as `stack([make(key) for key in keys])`
    without building each member apart.
    """
    if isinstance(modules, eqx.Module):
        raise TypeError(f"`stack` takes a list of modules, got one {type(modules).__name__}.")
    members = list(modules)
    if not members:
        raise ValueError("Cannot stack an empty list: a population needs at least one member.")
    for i, other in enumerate(members[1:], start=1):
        if difference := first_difference(members[0], other):
            path, first, this = difference
            raise ValueError(
                f"Cannot stack: `modules[0]{path}` is {first}, but `modules[{i}]{path}` is {this}. "
                "Members may differ only in the values of their arrays: give them the same sizes, "
                "dtypes and functions."
            )
    return map_arrays(lambda *arrays: jnp.stack([to_local(x) for x in arrays]), *members)


def member(population: T, i: Tree) -> T:
    """Member `i` of a population. `i` may be traced, or a tuple for several leading axes."""
    refuse_list(population, "member")
    index = i if isinstance(i, tuple) else (i,)

    def pick(path: tuple[object, ...], array: Leaf) -> Leaf:
        if not eqx.is_array(array):
            return array
        if array.ndim < len(index):
            raise ValueError(
                f"`population{jax.tree_util.keystr(path)}` has shape {array.shape}, so there is no "
                f"member {i} to take. Build a population with `stack` or `eqx.filter_vmap`."
            )
        for j, size in zip(index, array.shape):
            if not is_traced(j) and not -size <= operator.index(j) < size:
                raise IndexError(f"There is no member {j} in a population of {size}.")
        return to_local(jnp.asarray(array)[index])

    return jax.tree.map_with_path(pick, population)


def refuse_list(value: object, function: str) -> None:
    if isinstance(value, list | tuple) and value and len({type(x) for x in value}) == 1:
        if isinstance(value[0], eqx.Module):
            raise TypeError(
                f"`{function}` takes one module or a population, got a {type(value).__name__} of "
                f"{len(value)}. Make it a population with `rl.stack(...)`."
            )


def check_population(tree: Tree, shape: tuple[int, ...], name: str) -> None:
    """Checks that every array of `tree` starts with the member axes `shape`."""
    if 0 in shape:
        raise ValueError(f"`{name}` is a population of shape {shape}: it needs at least 1 member.")
    for path, leaf in jax.tree.leaves_with_path(tree):
        if eqx.is_array(leaf) and leaf.shape[: len(shape)] != shape:
            raise ValueError(
                f"`{name}{jax.tree_util.keystr(path)}` has shape {leaf.shape}, in a population of "
                f"shape {shape}. Every array needs one value for each member: broadcast it."
            )


def leading_size(modules: Tree, name: str) -> int:
    """The number of modules in a stack: the leading axis that all its arrays share."""
    sizes = {x.shape[:1] for x in jax.tree.leaves(modules) if eqx.is_array(x)}
    if isinstance(modules, list | tuple) or len(sizes) != 1 or sizes == {()}:
        raise ValueError(
            f"`{name}` must be a stack of modules, whose arrays all share a leading axis. Build it "
            "with `rl.stack(...)` or `eqx.filter_vmap(make)(keys)`."
        )
    return sizes.pop()[0]
