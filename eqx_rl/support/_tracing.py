"""Looking into traced code, so as to report bad input early.

JAX documents none of the attributes of tracers that are read here. If one disappears, these
functions see nothing and the checks that rest on them are skipped; a test notices.
"""

from collections.abc import Callable, Mapping

import equinox as eqx
import jax
import jax.core
import jax.extend
import numpy as np
from jax.interpreters import partial_eval
from jaxtyping import Array, ArrayLike

from ._types import Tree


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
    members = 1
    trace = jax.extend.core.find_top_trace(())
    while (axis := getattr(trace, "axis_data", None)) is not None:
        members = members * axis.size
        trace = getattr(trace, "parent_trace", None)
    return members


def is_eager() -> bool:
    """Whether operations run at once, with no transformation around them but `vmap`."""
    trace = jax.extend.core.find_top_trace(())
    while hasattr(trace, "axis_data"):
        trace = getattr(trace, "parent_trace", None)
    with jax.core.eval_context():
        return trace is jax.extend.core.find_top_trace(())


def unused_inputs(f: Callable[[dict[str, Array]], Tree], inputs: Mapping[str, Tree]) -> set[str]:
    """The names of the arrays in `inputs` on which no output of `f(inputs)` depends.

    It traces `f` and removes dead code, so nothing is compiled or run. An input that is only ever
    multiplied by 0 counts as used.
    """
    names = sorted(inputs)
    jaxpr = jax.make_jaxpr(lambda x: eqx.filter(f(x), eqx.is_array))(dict(inputs)).jaxpr
    _, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return {name for name, is_used in zip(names, used, strict=True) if not is_used}
