"""Any Python value as named texts that are equal in two processes if the value is.

Unlike `spell`, this looks inside: at what a function captures and reads, at the code that the user
wrote, and at the attributes of objects. A library's code counts only by its name, so that an
upgrade changes nothing here.
"""

import dataclasses
import enum
import functools
import hashlib
import inspect
import os
import re
import sys
import tempfile
import types
from collections.abc import Collection, Mapping
from pathlib import Path, PurePath
from typing import Any, TypeAlias, final

import equinox as eqx
import jax
import numpy as np

from ..backend._layout import is_large_and_blank
from ..backend._processes import to_host
from ..backend._shared import Shared
from ..host._settings import settings_of
from ..runs._source import AbstractHostEnv
from ..support._code import instructions_of, is_from, is_users_file
from ..support._functions import OptaxFunction
from ..support._tree import TreeDef, describe, is_key
from ..support._types import Leaf, Tree
from ._names import outline, spell
from ._stored import pieces

Description: TypeAlias = dict[str, str | list[str]]
"""A small array is the list of its items, and anything else one text."""

_PLAIN = bool | int | float | complex | str | bytes | range | slice | enum.Enum | np.dtype | None
_SPELLED = jax.ShapeDtypeStruct | jax.tree_util.PyTreeDef | TreeDef | Shared
_MOST_LISTED = 64
_LONGEST_TEXT = 200
_DEEPEST = 12
# Bytecode changes with Python, and only names that both sides have are compared.
_CODE = f" (code, Python {sys.version_info.major}.{sys.version_info.minor})"
TEMPORARY_FILE = "a temporary file"
_GENERATED_NAME = re.compile(r"^tmp|\d{6}|[0-9a-f]{12}")
_OPAQUE_PACKAGES = sys.stdlib_module_names - {"argparse", "types", "__main__"}
_NOT_BEHAVIOUR = "draw", "render", "close"


def describe_array(array: Leaf) -> str | list[str]:
    if isinstance(array, jax.Array) and array.is_deleted():
        return "donated"
    if not is_key(array) and array.dtype == object:
        return describe(array)
    if array.size <= _MOST_LISTED:
        return [str(item) for item in to_host(array).flat]
    if not is_key(array) and is_large_and_blank(array):
        return f"{describe(array)} of zeros"
    digest = hashlib.sha256()
    for piece in pieces(array):
        digest.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
    return f"{describe(array)} with SHA-256 {digest.hexdigest()[:32]}"


def describe_rest(tree: Tree, *, with_names: bool = False) -> Description:
    """All of `tree` but its array leaves. `with_names`, code counts with its variables' names."""
    walk = _Walk(with_names)
    walk.tree(tree, "", 0, arrays=False)
    return walk.found


def describe_value(value: Any, name: str, *, with_names: bool = False) -> Description:
    walk = _Walk(with_names)
    walk.visit(value, name, 0)
    return walk.found


@final
class _Walk:
    def __init__(self, with_names: bool):
        self._with_names = with_names
        self.found: Description = {}
        self._seen: dict[int, Any] = {}  # It holds the values, so that no `id` is used again.

    def tree(self, tree: Tree, name: str, depth: int, *, arrays: bool) -> None:
        parts = outline(tree)
        for path, value in (dict.fromkeys(parts.static) | parts.objects | parts.leaves).items():
            if arrays or not eqx.is_array(value) or path not in parts.leaves:
                self.visit(value, ".".join(filter(None, [name, path])), depth + 1)

    def visit(self, value: Any, name: str, depth: int, used: Collection[Any] = ()) -> None:
        """Of a configuration, only the attributes or keys that are `used` count, if any is."""
        if eqx.is_array(value):
            self.found[name] = describe_array(value)
        elif isinstance(value, PurePath) or (isinstance(value, str) and os.path.isabs(value)):
            self._note(name, _file_title(PurePath(value)))
        elif isinstance(value, _PLAIN | _SPELLED):
            self._note(name, spell(value))
        elif isinstance(value, OptaxFunction):
            self.visit(value.function, name, depth)
        elif depth > _DEEPEST or inspect.ismodule(value):
            self._note(name, _title(value))
        elif isinstance(value, Mapping | list | tuple | set | frozenset):
            self._collection(value, name, depth, used)
        else:
            self._note(name, _title(value))
            if used or id(value) not in self._seen:
                self._seen[id(value)] = value
                self._inside(value, name, depth, used)

    def _note(self, name: str, text: str) -> None:
        if len(text) <= _LONGEST_TEXT:
            self.found[name] = text
        else:
            self.found[name] = f"{text[:60]}... {_hash(text)}"

    def _collection(self, value: Any, name: str, depth: int, used: Collection[Any]) -> None:
        if isinstance(value, set | frozenset):
            return self._note(name, spell(value))
        if isinstance(value, Mapping):
            keys = [key for key in value if isinstance(key, str) and key in used] or list(value)
            items = {key if isinstance(key, str) else spell(key): value[key] for key in keys}
            self._note(name, f"a dict with keys {sorted(items)}")
        else:
            items = dict(enumerate(value))
            self._note(name, f"a sequence of {len(items)}")
        if all(isinstance(item, _PLAIN) for item in items.values()) and len(items) > _MOST_LISTED:
            return self._note(name, spell(items))
        for key, item in items.items():
            self.visit(item, f"{name}.{key}", depth + 1)

    def _inside(self, value: Any, name: str, depth: int, used: Collection[Any]) -> None:
        if isinstance(value, eqx.Module):
            return self.tree(value, name, depth, arrays=True)
        if isinstance(value, types.FunctionType):
            return self._function(value, name, depth)
        for part, child in _parts(value, used).items():
            self.visit(child, f"{name}.{part}", depth + 1)

    def _function(self, function: types.FunctionType, name: str, depth: int) -> None:
        code = function.__code__
        variables = None if self._with_names else {}
        instructions = list(instructions_of(code, variables))
        used = {argument for _, argument in instructions if isinstance(argument, str)}
        cells = zip(code.co_freevars, function.__closure__ or ())
        read = {variable: cell.cell_contents for variable, cell in cells if _is_set(cell)}
        if is_users_file(code.co_filename):
            self.found[name + _CODE] = f"code with the digest {_hash(spell(instructions))}"
            loaded = {argument for op, argument in instructions if op == "LOAD_GLOBAL"}
            names = sorted(loaded & function.__globals__.keys())
            read |= {variable: function.__globals__[variable] for variable in names}
            read |= {"defaults": function.__defaults__} | (function.__kwdefaults__ or {})
        else:  # optax turns a captured `int` into a `float` when called, which is no change.
            read |= {k: int(x) for k, x in read.items() if type(x) is float and x.is_integer()}
        for variable, value in read.items():
            is_code = callable(value) and not dataclasses.is_dataclass(value)
            self.visit(value, f"{name}.{variable}", depth + 1, () if is_code else used)
        # A variable that has been renamed is found by its place.
        if is_users_file(code.co_filename):
            for variable in code.co_freevars:
                place = (variables or {}).get(variable)
                text = self.found.get(f"{name}.{variable}")
                if place is not None and text is not None and not callable(read[variable]):
                    self.found[f"{name} (variable {place})"] = text


def _file_title(path: PurePath) -> str:
    """A file's folder may move, and a temporary one has another name each time."""
    folder = Path(tempfile.gettempdir())
    if path.is_relative_to(folder) and _GENERATED_NAME.search(path.name):
        return TEMPORARY_FILE
    return f"the file {path.name!a}"


def _is_set(cell: types.CellType) -> bool:
    return cell != types.CellType()  # Comparing with an empty cell never compares contents.


def _title(value: Any) -> str:
    if isinstance(value, type):
        return spell(value)
    if callable(value):
        name = getattr(value, "__name__", None)
    else:
        name = None
    if isinstance(name, str):
        return name
    return f"a {spell(type(value))}"


def _parts(value: Any, used: Collection[Any]) -> dict[str, Any]:
    """What decides how an object behaves, by name."""
    if isinstance(value, AbstractHostEnv):
        return value._settings()
    if settings := settings_of(value):
        return settings
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, types.MethodType):
        return {"self": value.__self__, "func": value.__func__}
    if isinstance(value, property):
        return {"get": value.fget}
    if isinstance(value, type):
        return _class_members(value)
    if callable(value) and (inner := inspect.unwrap(value)) is not value:
        return {"wrapped": inner}
    if is_from(type(value), *_OPAQUE_PACKAGES):
        return {}  # Files, loggers and locks.
    slots = [x for kind in inspect.getmro(type(value)) for x in vars(kind).get("__slots__", ())]
    attributes = {x: getattr(value, x, None) for x in slots if not x.startswith("__")}
    attributes |= getattr(value, "__dict__", {})
    chosen = {name: x for name, x in attributes.items() if name in used}
    return (chosen or attributes) | {"class": type(value)}


def _class_members(kind: type) -> dict[str, Any]:
    """The methods and constants that the user wrote. What a constructor does shows in fields."""
    if dataclasses.is_dataclass(kind):
        fields = {x.name for x in dataclasses.fields(kind)}
    else:
        fields = ()
    members = {}
    for base in reversed(kind.__mro__):
        module = sys.modules.get(base.__module__)
        file = getattr(module, "__file__", None) or "<frozen"
        if base.__module__ == "__main__" or is_users_file(file):
            members |= vars(base)
    return {
        name: member
        for name, member in members.items()
        if name == "__call__" or not name.startswith(("__", "_abc_"))
        if name not in fields and name not in _NOT_BEHAVIOUR
    }


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
