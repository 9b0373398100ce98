"""The settings of a Gymnasium object, as opposed to its state: they identify an experiment."""

import functools
import inspect
import sys
from typing import Any

import numpy as np

from ..support._code import assigned_attributes

_ENTRY_POINTS = "reset", "step", "render", "close", "np_random"
_IGNORED = {"env", "metadata", "render_mode", "spec", "observation_space", "action_space"}


def settings_of(env: Any) -> dict[str, Any]:
    """By name, the settings of `env` and of its wrappers. Any other object has none."""
    gymnasium = sys.modules.get("gymnasium")
    if gymnasium is None or not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
        return {}
    found = {}
    wrappers = []
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        # Checkers change nothing, and come and go with Gymnasium's versions.
        if not type(env).__name__.endswith(("PassiveEnvChecker", "OrderEnforcing")):
            wrappers.append(type(env).__name__)
            found[f"wrappers.{len(wrappers)}"] = _wrapper_settings(env)
        env = env.env
    found = {"wrappers": ", ".join(wrappers) or "none", "class": type(env)} | found
    if isinstance(env, gymnasium.vector.SyncVectorEnv):
        return found | {"envs": env.envs}
    if isinstance(env, gymnasium.vector.AsyncVectorEnv):  # Its environments are out of reach.
        return found | {"makers": [getattr(make, "fn", make) for make in env.env_fns]}
    if env.spec is not None:
        arguments = {name: x for name, x in env.spec.kwargs.items() if name not in _IGNORED}
        found |= {"id": env.spec.id} | {f"arguments.{name}": x for name, x in arguments.items()}
    return found | _constant_attributes(env)


def snapshot(value: Any) -> Any:
    """The numbers among the settings of an environment, to tell later whether any was changed."""
    value = settings_of(value) or value
    if isinstance(value, dict | list):
        return [snapshot(x) for x in (value.values() if isinstance(value, dict) else value)]
    if isinstance(value, np.ndarray | np.number):
        return value.tobytes()
    if isinstance(value, int | float | str | tuple):
        return repr(value)
    return None


def comparable(value: Any) -> Any:
    """Equal for equal options. Arrays do not compare, and their `repr` leaves out the middle."""
    if isinstance(value, dict):
        return sorted((repr(key), comparable(x)) for key, x in value.items())
    if isinstance(value, list | tuple):
        return [comparable(x) for x in value]
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        items = comparable(array.tolist()) if array.dtype == object else array.tobytes()
        return repr(value), array.shape, array.dtype.str, items
    return repr(value)


def _wrapper_settings(wrapper: Any) -> dict[str, Any]:
    """Only what its constructor takes. Wrappers that keep statistics also keep the time."""
    taken = inspect.signature(type(wrapper).__init__).parameters
    attributes = _constant_attributes(wrapper).items()
    own = {name: x for name, x in attributes if name.lstrip("_") in taken}
    recorded = vars(wrapper).get("_saved_kwargs") or {}
    return {"class": type(wrapper), "arguments": {"recorded": recorded, "kept": own}}


def _constant_attributes(env: Any) -> dict[str, Any]:
    left_out = _IGNORED | _state_attributes(type(env))
    found = {name: x for name, x in vars(env).items() if name not in left_out}
    model = found.get("model")
    if type(model).__name__ == "MjModel":  # It has no `__dict__`.
        found["model"] = _arrays_of(model) | {"opt": _arrays_of(model.opt)}  # pyright: ignore
    return {name: x for name, x in found.items() if not name.startswith("_ezpickle")}


def _arrays_of(struct: Any) -> dict[str, Any]:
    values = {name: getattr(struct, name) for name in dir(struct) if not name.startswith("_")}
    return {name: x for name, x in values.items() if isinstance(x, np.ndarray | float)}


@functools.cache
def _state_attributes(kind: type) -> set[str]:
    """Those that `reset` or `step` assign to, or any method that they call."""
    assigned = set()
    visited = set()
    waiting = list(_ENTRY_POINTS)
    while waiting:
        if (name := waiting.pop()) in visited:
            continue
        visited.add(name)
        for member in (vars(base).get(name) for base in kind.__mro__):
            if isinstance(member, property):
                function = member.fget
            else:
                function = member
            if inspect.isfunction(function):
                code = inspect.unwrap(function).__code__
                waiting += [x for x in code.co_names if x != "__init__"]
                assigned |= assigned_attributes(code)
    return assigned
