"""Holds the library to its annotations while the tests run, with jaxtyping and beartype.

jaxtyping's import hook checks every call, and builds a new checker whenever a nested function is
defined. That would be a quarter of the tests' time. Yet a check sees only classes, shapes and
dtypes, so here each function is checked once for each combination of those that it meets.
"""

import dataclasses
import functools
import inspect
import types

import beartype
import jax
import jaxtyping
import numpy as np

_jaxtyped = jaxtyping.jaxtyped
_ARRAYS = jax.Array, jax.core.Tracer, jax.ShapeDtypeStruct, np.ndarray
_passed = set()
_checkers = {}


def install(package):
    """Applies to the modules of `package` that are imported from now on."""
    jaxtyping.jaxtyped = _decorator  # The hook puts `@jaxtyping.jaxtyped(...)` on each definition.
    jaxtyping.install_import_hook(package, None)


def _decorator(*definition, typechecker=None):
    if typechecker is not jaxtyping._import_hook.Typechecker.lookup["0"]:  # Another library's own.
        return _jaxtyped(*definition, typechecker=typechecker)
    return checked


def checked(definition):
    """A function that is checked, or a class whose constructor is."""
    if not inspect.isclass(definition):
        return _checked_function(definition)
    # The hook never sees an `__init__` that `dataclass` writes, with the fields' annotations.
    if dataclasses.is_dataclass(definition) and not hasattr(definition.__init__, "is_checked"):
        definition.__init__ = _checked_function(definition.__init__)
    return definition


def _checked_function(function):
    name = function.__code__, function.__qualname__  # Equal for each closure of one definition.

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        __tracebackhide__ = True
        result = function(*args, **kwargs)
        if not jaxtyping.config.jaxtyping_disable:
            case = name, _form(args), _form(kwargs), _form(result)
            if case not in _passed:
                _check(function, name, args, kwargs, result)
                _passed.add(case)
        return result

    wrapper.is_checked = True
    return wrapper


def _check(function, name, args, kwargs, result):
    """Shows jaxtyping a call that has been made, through a function that only gives its result."""
    if name not in _checkers:
        results = []
        replay = lambda *args, **kwargs: results[0]  # noqa: E731
        # Quoted annotations are looked up among a function's globals.
        names = inspect.unwrap(function).__globals__
        replay = types.FunctionType(replay.__code__, names, closure=replay.__closure__)
        replay = functools.wraps(function)(replay)
        _checkers[name] = _jaxtyped(replay, typechecker=beartype.beartype), results
    checker, results = _checkers[name]
    results[:] = [result]
    checker(*args, **kwargs)
    results.clear()


def _form(value):
    """All that an annotation can tell of a value."""
    kind = type(value)  # `isinstance` would ask a module for `__class__`, which may be checked.
    if issubclass(kind, (tuple, list)):
        return kind, *map(_form, value)
    if kind is dict:
        return kind, *value, *map(_form, value.values())
    if _is_array_class(kind):
        return kind, value.shape, value.dtype
    return kind


@functools.cache
def _is_array_class(kind):
    return issubclass(kind, _ARRAYS) or kind.__name__ in ("ArrayImpl", "PRNGKeyArray")
