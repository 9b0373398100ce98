"""16-bit floats: computing in them, and updating such weights by less than their precision.

bfloat16 has 8 significant bits, so a Polyak step or a small gradient step rounds to no change at
all. Beside each such array we keep a float32 remainder, and work on the sum of the two.
"""

from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from ..support._types import ComputeDtype, T, Tree

Remainders: TypeAlias = tuple[Float32[Array, "..."] | None, ...] | None
"""An entry for each leaf of a tree, or `None` if the tree has no 16-bit floats."""


def _is_16_bit(leaf: Tree) -> bool:
    return eqx.is_inexact_array(leaf) and leaf.dtype.itemsize < 4


def has_narrow_floats(tree: Tree) -> bool:
    return any(map(_is_16_bit, jax.tree.leaves(tree)))


def zero_remainders(tree: Tree) -> Remainders:
    if not has_narrow_floats(tree):
        return None
    leaves = jax.tree.leaves(tree)
    return tuple(jnp.zeros(x.shape, jnp.float32) if _is_16_bit(x) else None for x in leaves)


def widen(tree: T, remainders: Remainders) -> T:
    """Casts the 16-bit arrays of `tree` to float32, and adds their remainders."""
    if remainders is None:
        return tree
    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(leaves, remainders, strict=True)
    return structure.unflatten(x if r is None else x.astype(r.dtype) + r for x, r in pairs)


def narrow(wide: T, like: T, remainders: Remainders) -> tuple[T, Remainders]:
    """Rounds `wide` to the dtypes of `like`, and returns it with the new remainders."""
    if remainders is None:
        return wide, None
    leaves, structure = jax.tree.flatten(wide)
    parts = [
        (x, None) if r is None else _round_with_remainder(x.astype(r.dtype), old.dtype)
        for x, old, r in zip(leaves, jax.tree.leaves(like), remainders, strict=True)
    ]
    return structure.unflatten(x for x, _ in parts), tuple(r for _, r in parts)


def _round_with_remainder(exact: Array, dtype: np.dtype) -> tuple[Array, Array]:
    # XLA may optimise away a cast to 16 bits and back, but never `reduce_precision`.
    rounded = jax.lax.reduce_precision(exact, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
    return rounded.astype(dtype), jnp.where(jnp.isfinite(rounded), exact - rounded, 0)


def check_not_cast_later(model: Tree, remainders: Remainders) -> None:
    if remainders is None and has_narrow_floats(model):
        raise TypeError(
            "This network was cast to 16 bits after its agent was built, so small changes to its "
            "weights would be rounded away. Cast the network first, and build the agent from it; "
            "or keep float32 weights, and pass `compute_dtype=jnp.bfloat16`."
        )


def as_compute_dtype(dtype: ComputeDtype) -> np.dtype | None:
    """Checks the argument. `None` is the weights' own dtype, and float32 is taken for that."""
    name = getattr(dtype, "__name__", str(dtype))
    if name not in ("None", "float32", "bfloat16"):
        reason = " Gradients underflow in float16 unless the loss is scaled." * (name == "float16")
        raise ValueError(f"`compute_dtype` must be `jnp.bfloat16` or None, got {name}.{reason}")
    return np.dtype(jnp.bfloat16) if name == "bfloat16" else None


def cast(tree: T, dtype: np.dtype | None) -> T:
    """The floats of `tree` in `dtype`, if there is one. Their gradients keep the old dtype."""
    if dtype is None:
        return tree
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, tree)
