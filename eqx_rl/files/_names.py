"""What a file calls each part of a tree, and how it spells the parts that are not arrays.

Files last, so nothing here may depend on the process, or on the version of Python or a library.
"""

import dataclasses
import enum
import functools
import json
import re
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, final

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, PyTreeDef

from ..backend._processes import to_host
from ..backend._shared import Shared
from ..support._code import is_from, literals_in
from ..support._functions import OptaxFunction
from ..support._tree import TreeDef, describe
from ..support._types import Node, Tree

_PLAIN = bool | int | float | complex | str | bytes | range | slice | None
_SEGMENT = re.compile(r'"(?:[^"\\]|\\.)*+"|[^.]+')
_LIBRARIES = ("jax", "equinox", "optax")


@final
@dataclasses.dataclass(frozen=True)
class Outline:
    """A tree by name.

    Attributes:
        leaves: Every leaf, in the order of `jax.tree.leaves`.
        static: The spelling of every static field, of every `None`, and of each module's class.
        objects: What `static` spells: the values of static fields, and the classes of nodes.
        containers: The class of each tuple, list and dict.
    """

    leaves: dict[str, Any] = dataclasses.field(default_factory=dict)
    static: dict[str, str] = dataclasses.field(default_factory=dict)
    objects: dict[str, Any] = dataclasses.field(default_factory=dict)
    containers: dict[str, str] = dataclasses.field(default_factory=dict)


def outline(tree: Tree, root: str = "") -> Outline:
    found = Outline()
    _visit(tree, root, found, {})
    return found


def _visit(node: Node, name: str, found: Outline, moved: Mapping[str, str]) -> None:
    """`moved` has the `__saved_names__` of the modules above: each path's name in files."""
    name = moved.get(name, name)
    if node is None:
        found.static.setdefault(name, "None")
        return
    children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    if (data := structure.node_data()) is None:
        if name in found.leaves:
            raise ValueError(f"Two leaves are both named `{name}`: change a field's `saved_as`.")
        found.leaves[name] = node
        return
    keys = [path[0] for path, _ in children]
    fields = field_names(node)
    if (fields or isinstance(node, eqx.Module)) and all(
        isinstance(key, GetAttrKey) for key in keys
    ):
        found.static.setdefault(name, class_name(type(node)))
        found.objects.setdefault(name, type(node))
        # Public fields come first, so that a mismatch is reported under a name that users know.
        for field in sorted(fields.keys() - {key.name for key in keys}, key=_private_last):
            place = join_names(name, fields[field])
            value = getattr(node, field, None)
            found.static[place] = spell(value)
            found.objects[place] = value
    elif not isinstance(node, tuple | list | Mapping):
        found.static.setdefault(name, f"{class_name(type(node))}({spell(data[1])})")
        found.objects.setdefault(name, (type(node), data[1]))
    else:
        found.containers.setdefault(name, _container_kind(node))
    own = getattr(type(node), "__saved_names__", {})
    moved = {**moved, **{join_names(name, new): join_names(name, old) for new, old in own.items()}}
    for key, (_, child) in zip(keys, children):
        _visit(child, join_names(name, segment_of(key, fields)), found, moved)


def _private_last(name: str) -> tuple[bool, str]:
    return name.startswith("_"), name


def _container_kind(node: tuple | list | Mapping) -> str:
    """With the keys `1` and `1.5`, the names under one cannot be told from those of the other."""
    if type(node) is dict:
        numbers = {spell(x) for x in node if not isinstance(x, str)}
    else:
        numbers = set()
    overlap = any("." in text and text.partition(".")[0] in numbers for text in numbers)
    if overlap:
        return "a dict with keys like 1 and 1.5"
    return type(node).__name__


def join_names(name: str, segment: str) -> str:
    return ".".join(filter(None, [name, segment]))


def segments(name: str) -> list[str]:
    """The inverse of `join_names`. A dict's key in quotes may hold dots."""
    return _SEGMENT.findall(name)


def field_names(node: Node) -> dict[str, str]:
    """The saved name of each field: its `saved_as`, or else its own without leading underscores."""
    if not dataclasses.is_dataclass(node):
        return {}
    fields = [field for field in dataclasses.fields(node) if field.metadata.get("saved", True)]
    names = {field.name for field in fields}

    def default(name: str) -> str:
        return name if name.lstrip("_") in names else name.lstrip("_")

    return {field.name: field.metadata.get("saved_as", default(field.name)) for field in fields}


def class_name(kind: type) -> str:
    return vars(kind).get("__saved_as__", kind.__name__.lstrip("_"))


def segment_of(key: Any, fields: dict[str, str]) -> str:
    if isinstance(key, GetAttrKey):
        name: str = key.name
        return fields.get(name, name)
    if not isinstance(key, DictKey):
        return jax.tree_util.keystr((key,), simple=True)
    if not isinstance(key.key, str):
        return spell(key.key)
    is_plain = key.key.isascii() and key.key.isidentifier() and not key.key.startswith("__")
    return key.key if is_plain else json.dumps(key.key)


def spell(value: Any) -> str:
    """`value` as text that is the same in every process. Unknown objects give only their class."""
    if isinstance(value, enum.Enum):
        return f"{class_name(type(value))}.{value.name}"
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, _PLAIN):
        return ascii(value)
    if isinstance(value, jax.ShapeDtypeStruct):
        return describe(value)
    if eqx.is_array(value):
        return f"{describe(value)} with CRC {zlib.crc32(to_host(value).tobytes()):08x}"
    if isinstance(value, Shared):
        return repr(value)
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, type):
        return class_name(value)
    if isinstance(value, PyTreeDef):
        value = TreeDef(value)
    if isinstance(value, TreeDef):
        return spell(value.skeleton())
    if isinstance(value, OptaxFunction):
        return spell(value.function)
    if isinstance(value, functools.partial):
        return f"partial{spell((value.func, value.args, value.keywords))}"
    return _spell_collection(value) or _spell_object(value)


def _spell_collection(value: Any) -> str | None:
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{spell(k)}: {spell(v)}" for k, v in value.items())) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(spell, value))) + "}"
    if isinstance(value, tuple | list):
        return "(" + ", ".join(map(spell, value)) + ")"
    if fields := field_names(value):
        parts = [f"{saved}={spell(getattr(value, name, None))}" for name, saved in fields.items()]
        return f"{class_name(type(value))}({', '.join(sorted(parts))})"
    return None


def _bare_name(value: Any) -> str:
    """A function's name without its module, which may move; for other objects, their class."""
    if callable(value):
        name = getattr(value, "__name__", None)
    else:
        name = None
    return name if isinstance(name, str) else class_name(type(value))


def _spell_object(value: Any) -> str:
    if (name := _bare_name(value)) != "<lambda>":
        return name
    if not isinstance(value, types.FunctionType) or is_from(value, *_LIBRARIES):
        return "lambda"
    return f"lambda({', '.join(sorted(set(_ingredients(value))))})"


def _ingredients(function: types.FunctionType) -> Iterator[str]:
    """The names and numbers that a lambda uses. Its bytecode differs between versions of Python."""
    yield from function.__code__.co_names
    constants = literals_in(function.__code__)
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    for value in [*constants, *captured, *(function.__defaults__ or ())]:
        if isinstance(value, int | float):
            yield spell(value)
        elif callable(value):
            yield _bare_name(value)
