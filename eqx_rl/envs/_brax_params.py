"""Putting a user's physical parameters into a brax task, and finding those that it ignores."""

import copy
import dis
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

_MASS, _INERTIA = "link.inertia.mass", "link.inertia.i"
# MuJoCo's ranges, each with the constant flags that turn it on.
_RANGES = {
    "actuator_ctrlrange": "actuator_ctrllimited",
    "actuator_forcerange": "actuator_forcelimited",
    "jnt_actfrcrange": "jnt_actfrclimited",
}


def system_arrays(system: Any) -> dict[str, Any]:
    """Every array of a brax `System`, by dotted path."""
    return {_dotted(path): leaf for path, leaf in jax.tree.leaves_with_path(system)}


def _dotted(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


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
    """`with_params`, such that masses and inertias count on every back end.

    The spring and positional back ends simulate `mass ** (1 - spring_mass_scale)`. Several tasks
    set that scale to 1, so that every link weighs 1. There a link gets its mass's ratio to the
    task's own, and so the task's own masses still give the task's own physics. Inertia is alike.
    """
    params = dict(params)
    if params and getattr(env, "backend", None) in ("spring", "positional"):
        own = system_arrays(env.sys)
        for path, scale_path in [(_MASS, "spring_mass_scale"), (_INERTIA, "spring_inertia_scale")]:
            if path in params:
                scale = (own | params)[scale_path]
                ratio = params[path] / jnp.where(own[path] == 0, 1, own[path])
                params[path] = jnp.where(scale == 1, ratio, params[path])
                params[scale_path] = jnp.where(scale == 1, 0, scale)
    return with_params(env, params)


def unenforced_ranges(system: Any) -> set[str]:
    """Those that mjx reads only to discard them."""
    return {name for name, flags in _RANGES.items() if not np.any(getattr(system, flags, True))}


def unread_options(task: type, names: Iterable[str]) -> set[str]:
    """The options that the constructor of `task` keeps in attributes that no method reads."""
    kept, read = set(), set()
    for function in (x for base in task.__mro__ for x in vars(base).values()):
        function = function.fget if isinstance(function, property) else function
        if not inspect.isfunction(function):
            continue
        if function.__name__ != "__init__":
            read |= {name.lstrip("_") for name in _names_in(function.__code__)}
            continue
        stores = (x for x in dis.get_instructions(function) if x.opname == "STORE_ATTR")
        kept |= {store.argval.lstrip("_") for store in stores}
    return set(names) & kept - read


def _names_in(code: Any) -> set[str]:
    inner = (_names_in(x) for x in code.co_consts if inspect.iscode(x))
    return set(code.co_names).union(*inner)
