"""Mapping, copying and comparing PyTrees that hold arrays beside other leaves."""

import dataclasses
import types
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, final

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Bool

from ._code import is_from
from ._eager import suits_host
from ._tracing import concrete_values, is_traced
from ._types import Leaf, Node, T, Tree


def default_float() -> np.dtype:
    """float32, or float64 when `jax_enable_x64` is on."""
    return jnp.result_type(float)


def map_arrays(f: Callable[..., Tree], tree: T, *rest: Tree) -> T:
    """`jax.tree.map` over the arrays alone."""
    return jax.tree.map(lambda x, *more: f(x, *more) if eqx.is_array(x) else x, tree, *rest)


def is_key(array: Leaf) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def to_jax_dtype(values: object, name: str = "An array") -> np.ndarray:
    """Casts `values` to JAX's default precision. Raises if one would overflow."""
    values = np.asarray(values)
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    if dtype == values.dtype:
        return values
    with np.errstate(over="ignore"):
        cast = values.astype(dtype)
    if values.dtype.kind in "iu":
        lost = cast != values
    else:
        lost = np.isinf(cast) & np.isfinite(values)
    if lost.any():
        raise ValueError(
            f"{name} holds {values[lost][0]}, which does not fit JAX's {dtype}. Use smaller "
            "numbers, or turn on `jax_enable_x64`."
        )
    return cast


def _strong_copy(leaf: Leaf) -> Array:
    if eqx.is_array(leaf) and is_key(leaf):
        return jnp.copy(leaf)
    if isinstance(leaf, np.ndarray | np.generic):
        leaf = to_jax_dtype(leaf)
    if isinstance(leaf, jax.Array) and suits_host(leaf.size, leaf) and not leaf.weak_type:
        return jax.device_put(leaf, may_alias=False)
    return jnp.array(leaf, jnp.result_type(leaf))


def copy(tree: T) -> T:
    """Copies the arrays of `tree` without weak types, so it can be donated and compiles once."""
    return map_arrays(_strong_copy, tree)


def as_arrays(tree: Tree) -> Tree:
    """Like `copy`, but Python numbers become arrays too, so that a loop can change them."""
    return jax.tree.map(_strong_copy, tree)


def replace(module: T, **fields: Any) -> T:
    """`module` with new values in some of its own fields. It is quicker than `eqx.tree_at`."""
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


def to_one_device(array: Leaf) -> Leaf:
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


def describe(value: Tree) -> str:
    """`float32[4, 2]` for an array, and a short `repr` for anything else."""
    if is_shaped(value):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, dict):
        return f"a dict with keys {sorted(value, key=str)}"
    if isinstance(value, list | tuple) and any(map(is_shaped, jax.tree.leaves(value))):
        return f"a {type(value).__name__} of {len(value)}"
    if dataclasses.is_dataclass(value):
        return f"a {type(value).__name__}"
    return repr(value)


def concatenate(*trees: T) -> T:
    """Trees of one structure, joined along the first axis of each array, in the last's dtypes."""
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, dtype=parts[-1].dtype), *trees)


def holds(tree: Tree, kind: type | types.UnionType) -> bool:
    """Whether any node of `tree` is a `kind`."""
    return bool(nodes_in(tree, kind))


def nodes_in(tree: Tree, kind: type | types.UnionType) -> list[Node]:
    """The outermost nodes of `tree` that are a `kind`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def is_shaped(value: object) -> bool:
    return eqx.is_array(value) or isinstance(value, jax.ShapeDtypeStruct)


def _children(node: Node) -> dict[str, Node] | None:
    """One level of a tree, static fields included; `None` for a leaf."""
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {f".{f.name}": getattr(node, f.name, None) for f in dataclasses.fields(node)}
    if node is None or is_shaped(node) or jax.tree_util.all_leaves([node]):
        return None
    children = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
    return {jax.tree_util.keystr(path): child for path, child in children}


def first_difference(
    a: Tree, b: Tree, path: str = "", *, leaves: bool = True
) -> tuple[str, str, str] | None:
    """The first place where two trees differ in more than their arrays' values.

    Returns its path and a description of each side. `leaves=False` compares structure alone.
    """
    a_children = _children(a)
    b_children = _children(b)
    if a_children is None and b_children is None:
        if not leaves:
            same = (a is None) == (b is None)
        elif is_shaped(a) or is_shaped(b):
            same = describe(a) == describe(b)
        else:
            # A `GymnasiumEnv` equals only itself, so compare the arguments that built it.
            same = getattr(a, "_recipe", a) == getattr(b, "_recipe", b)
    elif (
        a_children and b_children and type(a) is type(b) and a_children.keys() == b_children.keys()
    ):
        found = (
            first_difference(child, b_children[name], path + name, leaves=leaves)
            for name, child in a_children.items()
        )
        return next(filter(None, found), None)
    else:
        same = type(a) is type(b) and a_children == b_children == {}
    return None if same else (path, describe(a), describe(b))


def check_coefficients(tree: Tree, path: str) -> None:
    """Refuses a Python number that `eqx.tree_at`, which skips converters, put in our modules."""
    if isinstance(tree, eqx.Module) and is_from(type(tree), "eqx_rl"):
        for field in dataclasses.fields(tree):
            value = getattr(tree, field.name)
            if not field.metadata.get("static") and type(value) in (int, float):
                raise TypeError(
                    f"`{path}.{field.name}` is the Python number {value}, but must be an array. In "
                    f"`eqx.tree_at`, pass `replace_fn=lambda old: jnp.full_like(old, {value})`."
                )
    for name, child in (_children(tree) or {}).items():
        check_coefficients(child, path + name)


def conform(
    tree: Tree,
    like: Tree,
    name: str,
    leading: tuple[int, ...] = (),
    *,
    exact: bool = False,
    xp: ModuleType = jnp,
) -> Tree:
    """`tree` as JAX arrays with the dtypes of `like`, without a broadcast or a lossy cast.

    Args:
        tree: What was given.
        like: Arrays or `jax.ShapeDtypeStruct`s of the expected structure, shapes and dtypes.
        name: What errors call `tree`.
        leading: Axes that each leaf of `tree` has in front of those of `like`.
        exact: Whether to refuse values, where known, that a float dtype would make infinite, and
            integers that it would round.
        xp: NumPy, to get its arrays for values that are not traced.
    """
    if jax.tree.structure(tree) != jax.tree.structure(like):
        whole = "", jax.tree.structure(tree), jax.tree.structure(like)
        path, given, expected = first_difference(tree, like, leaves=False) or whole
        raise ValueError(f"`{name}{path}` is {given}, but {expected} was expected.")

    def leaf(path: tuple[object, ...], given: Leaf, expected: Leaf) -> Leaf:
        where = name + jax.tree_util.keystr(path)
        array = _conform_leaf(given, (*leading, *expected.shape), expected.dtype, where, xp)
        if exact:
            _check_holds(expected.dtype, given, where)
        return array

    return jax.tree.map_with_path(leaf, tree, like)


def _conform_leaf(
    given: Leaf, shape: tuple[int, ...], dtype: Leaf, name: str, xp: ModuleType
) -> Leaf:
    if isinstance(given, jax.Array):
        array = given
    else:
        array = np.asarray(given)
    if array.shape != shape:
        raise ValueError(
            f"`{name}` has shape {array.shape}, but {shape} was expected. Nothing is broadcast: "
            "reshape it."
        )
    if array.dtype == dtype:
        return xp.asarray(array)
    weak = type(given) in (int, float) or getattr(given, "weak_type", False)
    if is_key(array) or not _casts_safely(array, dtype, weak):
        raise TypeError(
            f"`{name}` has dtype {array.dtype}, but {dtype} was expected. Its values could change: "
            "cast it yourself if that is what you want."
        )
    with np.errstate(over="ignore"):
        return xp.asarray(array, dtype)


def _check_holds(dtype: Leaf, given: Leaf, name: str) -> None:
    if getattr(given, "dtype", None) == dtype:
        return
    values = concrete_values(given)
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(dtype)
        is_whole = values.dtype.kind in "iu"
        lost = cast.astype(values.dtype) != values if is_whole else False
        lost = lost | (np.isinf(cast) & np.isfinite(values))
    if lost.any():
        raise ValueError(
            f"`{name}` holds {values[lost][0]}, which {dtype} would store as {cast[lost][0]}. "
            "Build the buffer from an example with a wider dtype, or cast the value yourself."
        )


def _casts_safely(array: Leaf, dtype: Leaf, weak: bool) -> bool:
    """Whether values survive. Going from 64 bits to 32 counts as safe, as elsewhere in JAX."""
    if array.dtype.kind in "OUSc" or jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return False
    if jnp.issubdtype(dtype, jnp.floating):
        return weak or jnp.finfo(dtype).bits >= 32 or np.can_cast(array.dtype, dtype)
    if jnp.issubdtype(dtype, jnp.integer) and jnp.issubdtype(array.dtype, jnp.integer):
        if isinstance(array, np.ndarray):
            return bool(np.all(array.astype(dtype) == array))
        if array.dtype == jnp.int64 and dtype == jnp.int32:
            return True
    return bool(np.can_cast(array.dtype, dtype))
