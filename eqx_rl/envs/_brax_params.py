"""Putting a user's physical parameters into a brax task, and finding those that it ignores."""

import copy
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from ..support._code import assigned_attributes, names_in
from ._physics import arrays_of, with_arrays

_MASS = "link.inertia.mass"
_INERTIA = "link.inertia.i"


def with_params(env: Any, params: Mapping[str, Array]) -> Any:
    """A shallow copy of `env`, and of its wrappers, with other physical parameters."""
    if not params:
        return env
    env = copy.copy(env)
    if env.unwrapped is env:
        env.sys = with_arrays(env.sys, params)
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
        defaults = arrays_of(env.sys)
        for path, scale_path in [(_MASS, "spring_mass_scale"), (_INERTIA, "spring_inertia_scale")]:
            if path in params:
                scale = (defaults | params)[scale_path]
                ratio = params[path] / jnp.where(defaults[path] == 0, 1, defaults[path])
                params[path] = jnp.where(scale == 1, ratio, params[path])
                params[scale_path] = jnp.where(scale == 1, 0, scale)
    return with_params(env, params)


def unread_options(task: type, names: Iterable[str]) -> set[str]:
    """Returns the options that `task`'s constructor stores in attributes that no method reads."""
    stored = set()
    read = set()
    for function in (x for base in task.__mro__ for x in vars(base).values()):
        if isinstance(function, property):
            function = function.fget
        if not inspect.isfunction(function):
            continue
        if function.__name__ != "__init__":
            read |= {name.lstrip("_") for name in names_in(function.__code__)}
            continue
        stored |= {name.lstrip("_") for name in assigned_attributes(function.__code__)}
    return set(names) & stored - read
