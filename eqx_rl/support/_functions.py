"""Functions that are held in a module: checking them, and making them comparable and picklable."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from typing import final

import cloudpickle
import numpy as np

from ._code import is_from
from ._tracing import is_traced
from ._tree import copy, describe
from ._types import Tree


def closes_over_tracer(function: Tree) -> bool:
    if isinstance(function, functools.partial):
        return is_traced((function.args, function.keywords))
    if not inspect.isfunction(function):
        return False
    with contextlib.suppress(ValueError):  # It uses a variable that has no value yet.
        return is_traced((inspect.getclosurevars(function).nonlocals, function.__defaults__))
    return False


def as_function(f: object, call: str) -> Tree:
    """Checks a user's function, which is to be called as `call`, and copies any arrays in it."""
    name = call.partition("(")[0]
    if not callable(f):
        raise TypeError(f"`{name}` must be a function, called as `{call}`, got {describe(f)}.")
    if closes_over_tracer(f):
        raise TypeError(
            f"`{name}` closes over a value that differs between members, or is traced. Pass it as "
            f"an argument: `eqx.Partial({name}, value)`, with `{call.replace('(', '(value, ')}`."
        )
    return copy(f)


@final
class OptaxFunction:
    """A schedule or an optimiser from optax, equal to any other made with the same arguments.

    Unwrapped, these are closures, which compare by identity and cannot be pickled. Two equal agents
    would then neither stack nor share a compilation.
    """

    def __init__(self, function: Callable[..., Tree]):
        self.function = function
        self._key = _comparison_key(function)

    def __call__(self, *args: Tree) -> Tree:
        return self.function(*args)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OptaxFunction) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return repr(self.function)

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (cloudpickle.dumps(self.function),)


def _unpickle(data: bytes) -> OptaxFunction:
    return OptaxFunction(cloudpickle.loads(data))


def by_value(function: Tree) -> Tree:
    """Wraps `function` in an `OptaxFunction`, if it holds only optax's code and plain values.

    A user's function may read globals that change, so it goes on comparing by identity.
    """
    is_closure = isinstance(function, types.FunctionType) and "<locals>" in function.__qualname__
    if not is_closure and not isinstance(function, functools.partial):
        return function
    try:
        return OptaxFunction(function)
    except _NotPlainError:
        return function


class _NotPlainError(Exception):
    pass


def _comparison_key(value: object) -> object:
    if isinstance(value, bool | int | float | str | np.number | type | None):
        return value  # Without its type: optax turns a captured `int` into a `float` when called.
    if isinstance(value, list | tuple):
        return tuple(map(_comparison_key, value))
    if isinstance(value, dict):
        return _comparison_key(list(value.items()))
    if isinstance(value, functools.partial):
        return _comparison_key((value.func, value.args, value.keywords))
    if isinstance(value, types.FunctionType) and is_from(value, "optax"):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        place = value.__module__, value.__qualname__, value.__code__.co_firstlineno
        return place, _comparison_key((captured, value.__defaults__))
    raise _NotPlainError
