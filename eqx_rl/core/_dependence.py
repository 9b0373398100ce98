"""Finding the inputs that a function ignores, so that a setting without effect can be refused."""

from collections.abc import Callable, Mapping

import equinox as eqx
import jax
from jax.interpreters import partial_eval
from jaxtyping import Array

from ._types import Tree


def unused_inputs(f: Callable[[dict[str, Array]], Tree], inputs: Mapping[str, Tree]) -> set[str]:
    """The names of the arrays in `inputs` on which no output of `f(inputs)` depends.

    It traces `f` and removes dead code, so nothing is compiled or run. An input that is only ever
    multiplied by 0 counts as used.
    """
    names = sorted(inputs)
    jaxpr = jax.make_jaxpr(lambda x: eqx.filter(f(x), eqx.is_array))(dict(inputs)).jaxpr
    _, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return {name for name, is_used in zip(names, used, strict=True) if not is_used}
