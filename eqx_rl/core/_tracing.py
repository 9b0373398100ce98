"""Reading concrete values through an enclosing `vmap`, so that constructors can check them.

JAX documents none of the attributes read here. If one disappears, these functions see nothing and
the checks that rest on them are skipped; a test notices.
"""

import jax
import jax.core
import jax.extend
import numpy as np
from jaxtyping import ArrayLike


def is_traced(tree: object) -> bool:
    """Whether any leaf is being traced by a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def concrete_values(value: ArrayLike) -> np.ndarray:
    """Every member's `value`, flattened. Empty under `jit`, where values are not known yet."""
    known = value
    while isinstance(known, jax.core.Tracer):
        known = getattr(known, "val", None)
    is_value = isinstance(known, jax.Array | np.ndarray | np.generic | int | float)
    return np.ravel(known) if is_value else np.empty(0)


def known_members() -> int:
    """How many members the directly enclosing `vmap`s are building."""
    members, trace = 1, jax.extend.core.find_top_trace(())
    while (axis := getattr(trace, "axis_data", None)) is not None:
        members, trace = members * axis.size, getattr(trace, "parent_trace", None)
    return members
