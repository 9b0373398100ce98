"""The one place that reads Python code, or asks which package it comes from.

Tracing cannot see a Gymnasium environment or a constructor, and what it gives changes with each
release of JAX. So two things rest on the code itself: knowing that a checkpoint's experiment has
been edited, and refusing an option that a suite would ignore. Neither changes what a run computes.
"""

import dis
import functools
import os
import site
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

Instruction: TypeAlias = tuple[str, Any]
"""The name of an operation, and its argument."""

_BINDINGS = "MAKE_CELL", "LOAD_CLOSURE", "COPY_FREE_VARS"  # They come in the order of the names.
_CONSTANTS = "LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST"
_LIBRARY_FOLDERS = tuple(
    str(folder) + os.sep
    for folder in {
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        Path(__file__).parent.parent,
    }
)


def is_from(definition: type | types.FunctionType, *packages: str) -> bool:
    """Whether a class or a function was defined in one of `packages`. A subclass was not."""
    return _lies_in(getattr(definition, "__module__", None), packages)


@functools.lru_cache(1024)
def _lies_in(module: str | None, packages: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def is_users_file(filename: str) -> bool:
    return not filename.startswith((*_LIBRARY_FOLDERS, "<frozen"))


def assigned_attributes(code: types.CodeType) -> set[str]:
    """Each `name` of a statement `x.name = ...`."""
    return {op.argval for op in dis.get_instructions(code) if op.opname == "STORE_ATTR"}


def names_in(code: types.CodeType) -> set[str]:
    """The attributes and globals that `code` mentions, also in the functions that it defines."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= names_in(constant)
    return names


def literals_in(code: types.CodeType) -> list[object]:
    return [op.argval for op in dis.get_instructions(code) if op.opname in _CONSTANTS]


def instructions_of(
    code: types.CodeType, variables: dict[str, int] | None
) -> Iterator[Instruction]:
    """Those of `code` and of the functions that it defines, without their places in the file.

    Unless `variables` is `None`, local variables are numbered in it as they come, and stand as
    those numbers.
    """
    for op in dis.get_instructions(code):
        if isinstance(op.argval, types.CodeType):
            yield from instructions_of(op.argval, variables)
        elif op.opname in ("NOP", "EXTENDED_ARG"):
            continue
        elif variables is None or op.opcode not in (*dis.haslocal, *dis.hasfree):
            yield op.opname, op.argval
        elif op.opname not in _BINDINGS:
            if not variables:  # Swapping two arguments is a change.
                arguments = code.co_varnames[: code.co_argcount]
                variables.update({name: i for i, name in enumerate(arguments)})
            if isinstance(op.argval, tuple):
                names = op.argval
            else:
                names = (op.argval,)
            yield op.opname, [variables.setdefault(name, len(variables)) for name in names]
