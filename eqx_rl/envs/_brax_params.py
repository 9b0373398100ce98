"""Putting a user's physical parameters into a brax task, and finding those that it ignores."""

import copy
import dis
import functools
import inspect
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..core._types import Tree

_MASS, _INERTIA = "link.inertia.mass", "link.inertia.i"
# MuJoCo's ranges, each with the name of the flags that enable it.
_RANGES = {
    "actuator_ctrlrange": "actuator_ctrllimited",
    "actuator_forcerange": "actuator_forcelimited",
    "jnt_actfrcrange": "jnt_actfrclimited",
}
_dotted = functools.partial(jax.tree_util.keystr, simple=True, separator=".")


def system_arrays(system: Tree) -> dict[str, Tree]:
    """Every array of a brax `System`, by dotted path."""
    return {_dotted(path): leaf for path, leaf in jax.tree.leaves_with_path(system)}


def with_params(env: Any, params: Mapping[str, Array]) -> Any:
    """A shallow copy of `env`, and of its wrappers, with other physical parameters."""
    if not params:
        return env
    env = copy.copy(env)
    if env.unwrapped is env:
        env.sys = jax.tree.map_with_path(lambda path, x: params.get(_dotted(path), x), env.sys)
    else:
        env.env = with_params(env.env, params)
    return env


def to_simulate(env: Any, params: Mapping[str, Array]) -> Any:
    """Like `with_params`, but makes masses and inertias take effect on every back end.

    The spring and positional back ends simulate `mass ** (1 - spring_mass_scale)`. Several tasks
    set that scale to 1, so that every link weighs 1. In that case a link gets the ratio of its mass
    to the default, so the default masses still give the default physics. Likewise for inertia.
    """
    params = dict(params)
    if params and getattr(env, "backend", None) in ("spring", "positional"):
        defaults = system_arrays(env.sys)
        for path, scale_path in [(_MASS, "spring_mass_scale"), (_INERTIA, "spring_inertia_scale")]:
            if path in params:
                scale = (defaults | params)[scale_path]
                ratio = params[path] / jnp.where(defaults[path] == 0, 1, defaults[path])
                params[path] = jnp.where(scale == 1, ratio, params[path])
                params[scale_path] = jnp.where(scale == 1, 0, scale)
    return with_params(env, params)


def unenforced_ranges(system: Tree) -> set[str]:
    """Returns the ranges whose limits are turned off, which mjx reads but then discards."""
    return {name for name, flags in _RANGES.items() if not np.any(getattr(system, flags, True))}


def unread_options(task: type, names: Iterable[str]) -> set[str]:
    """Returns the options that `task`'s constructor stores in attributes that no method reads."""
    stored, read = set(), set()
    for function in (x for base in task.__mro__ for x in vars(base).values()):
        function = function.fget if isinstance(function, property) else function
        if not inspect.isfunction(function):
            continue
        if function.__name__ != "__init__":
            read |= {name.lstrip("_") for name in _names_in(function.__code__)}
            continue
        stores = (x for x in dis.get_instructions(function) if x.opname == "STORE_ATTR")
        stored |= {store.argval.lstrip("_") for store in stores}
    return set(names) & stored - read


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(x) for x in code.co_consts if inspect.iscode(x))
    return set(code.co_names).union(*inner)
