"""The arrays of a physics engine's model, as parameters that a user names by dotted path."""

import functools
from collections.abc import Callable, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array

from ..core._env import State
from ..core._structure import conform
from ..core._tracing import unused_inputs
from ..core._tree import as_arrays
from ..core._types import Key, Tree
from ._foreign import as_array, suggest

Params: TypeAlias = dict[str, Array]
# MuJoCo's ranges, each with the name of the flags that enable it. It reads them even if disabled.
_RANGES = {
    "actuator_ctrlrange": "actuator_ctrllimited",
    "actuator_forcerange": "actuator_forcelimited",
    "jnt_actfrcrange": "jnt_actfrclimited",
}
_dotted = functools.partial(jax.tree_util.keystr, simple=True, separator=".")


def arrays_of(model: Tree) -> dict[str, Tree]:
    return {_dotted(path): leaf for path, leaf in jax.tree.leaves_with_path(model)}


def with_arrays(model: Tree, params: Mapping[str, Array]) -> Tree:
    return jax.tree.map_with_path(lambda path, x: params.get(_dotted(path), x), model)


def as_param(model: Tree, title: str, path: str, value: object) -> Array:
    known = arrays_of(model)
    if path not in known:
        raise ValueError(f"{title} has no array {path!r}. {suggest(path, known)}")
    name = f"params[{path!r}]"
    return as_arrays(conform(as_array(value, name), jnp.asarray(known[path]), name))


def unread_params(
    model: Tree,
    reset: Callable[[Params, Key], State],
    step: Callable[[Params, State, Array], State],
    actions: int,
) -> set[str]:
    """The arrays of `model` that affect no observation, reward or termination.

    `step` must have no guards on gradients, which would make every parameter look used.
    """

    def play(params: Params) -> Tree:
        def once(state: State, _: None) -> Tree:
            state = step(params, state, jnp.zeros(actions))
            return state, (state.obs, state.reward, state.done)

        first = reset(params, jr.key(0))
        return first.obs, jax.lax.scan(once, first, length=2)[1]

    arrays = arrays_of(model).items()
    shapes = {path: jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)) for path, x in arrays}
    disabled = {name for name, flags in _RANGES.items() if not np.any(getattr(model, flags, True))}
    return unused_inputs(play, shapes) | disabled
