"""Building the tree that a file describes, with shapes in place of its arrays."""

import collections
import contextlib
import dataclasses
import functools
import json
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias, final

import jax
import jax.numpy as jnp
import numpy as np

from ..core._learner import Learner
from ..envs._gymnax import state_classes
from ..support._functions import by_value
from ..support._tree import TreeDef, is_shaped
from ..support._types import Node, Tree
from ._catalogue import UnknownNameError, classes, parse
from ._names import class_name, field_names, join_names, outline, segment_of, segments, spell
from ._table import Table, one_key
from ._tensors import Json

Hint: TypeAlias = Any
"""The matching part of a tree of the user's, which supplies what a file cannot name."""

_ABSENT: Tree = object()


class ForeignPartError(ValueError):
    """A part of a file is not in the catalogue. Its arguments are the name and the spelling."""


def rebuild(
    table: Table, root: str, axes: int, like: Tree = _ABSENT, differing: Iterable[str] = ()
) -> Tree:
    """The tree at `root`, without the first `axes` of its arrays.

    No constructor is called, so nothing that a file claims is allocated.

    Args:
        table: The file's.
        root: The name of the part.
        axes: The member axes to leave out.
        like: A script's version of the tree, which supplies code and environments.
        differing: The names at which `like` differs. Its other parts are taken as they are.
    """
    return _Builder(table, axes, like, differing).node(root, like)


@final
class _Builder:
    """In its methods, `hint` is what the script or a template has under `name`, if anything."""

    def __init__(self, table: Table, axes: int, like: Tree, differing: Iterable[str]):
        self._table = table
        self._axes = axes
        self._has_like = like is not _ABSENT
        self._children: dict[str, dict[str, None]] = collections.defaultdict(dict)
        script = outline(like if self._has_like else None)
        self._containers = script.containers | table.containers
        self._nodes = {*table.names(), *script.containers, *script.static, *script.leaves}
        for name in table.names():
            for parent, segment in self._path(name):
                self._children[parent][segment] = None
        self._differing = {"", *(join_names(*x) for name in differing for x in self._path(name))}
        code = [*script.objects.values(), *(x for x in script.leaves.values() if callable(x))]
        self._from_script = {spell(value): value for value in code}

    def _path(self, name: str) -> Iterator[tuple[str, str]]:
        """Each step down to `name`: the name so far, and the next segment."""
        parent = ""
        key = ""
        for segment in segments(name):
            key = join_names(key, segment)
            # A key such as `0.1` has dots of its own, so it ends only where a node is.
            if self._containers.get(parent) != "dict" or join_names(parent, key) in self._nodes:
                yield parent, key
                parent = join_names(parent, key)
                key = ""
        if key:
            yield parent, key

    def node(self, name: str, hint: Hint) -> Tree:
        table = self._table
        if self._has_like and hint is not _ABSENT and name not in self._differing:
            return hint
        if name in table.arrays:
            return self._shape(table.arrays[name])
        if name in table.values:
            value = table.values[name]
            if isinstance(value, dict):
                return self._value(name, value["object"], hint)
            return value
        text = table.static.get(name)
        if text == "None":
            return None
        if text is None:
            return self._container(name, hint)
        if text.isidentifier():
            return self._module(name, text, hint)
        if hint is _ABSENT:
            raise ForeignPartError(name, text)
        return self._in_form_of(name, hint)

    def _shape(self, entry: Json) -> jax.ShapeDtypeStruct:
        if "impl" in entry:
            dtype = one_key(entry["impl"]).dtype
        else:
            dtype = jnp.dtype(entry["dtype"])
        return jax.ShapeDtypeStruct(entry["shape"][self._axes :], dtype)

    def _value(self, name: str, text: str, hint: Hint, annotation: Any = None) -> Tree:
        if hint is not _ABSENT and spell(hint) == text:
            return hint
        if name not in self._table.foreign:
            with contextlib.suppress(UnknownNameError):
                return _as_annotated(parse(text), annotation)
        if text not in self._from_script:
            raise ForeignPartError(name, text)
        return self._from_script[text]

    def _module(self, name: str, text: str, hint: Hint) -> Tree:
        kind = self._class_of(name, text, hint)
        if type(hint) is not kind:
            hint = _ABSENT
        module = object.__new__(kind)
        saved_names = field_names(kind)
        # Static fields go first, since an optimiser's state has the form that it decides.
        for field in sorted(dataclasses.fields(kind), key=lambda x: not _is_static(x)):
            if hint is _ABSENT:
                own = _ABSENT
            else:
                own = getattr(hint, field.name, _ABSENT)
            if field.name not in saved_names:
                value = field.type() if own is _ABSENT else own  # pyright: ignore
            elif _is_static(field):
                value = self._static(join_names(name, saved_names[field.name]), field, own)
            else:
                if kind is Learner and field.name == "_state" and own is _ABSENT:
                    own = _first_state(vars(module)["optimizer"])
                value = self._field(join_names(name, saved_names[field.name]), field, own)
            vars(module)[field.name] = value
        return module

    def _class_of(self, name: str, text: str, hint: Hint) -> type:
        if hint is not _ABSENT and class_name(type(hint)) == text:
            return type(hint)
        candidates = [self._from_script.get(text)]
        if name not in self._table.foreign:
            candidates += classes().get(text, []) or self._gymnax_states
        for kind in candidates:
            if not isinstance(kind, type) or class_name(kind) != text:
                continue
            if self._children[name].keys() <= set(field_names(kind).values()):
                return kind
        raise ForeignPartError(name, text)

    @functools.cached_property
    def _gymnax_states(self) -> list[type]:
        static = self._table.static
        envs = [name for name, text in static.items() if text == "GymnaxEnv"]
        tasks = {static.get(join_names(name, "name"), "")[1:-1] for name in envs}
        return [kind for task in sorted(tasks) for kind in state_classes(task)]

    def _static(self, name: str, field: dataclasses.Field, hint: Hint) -> Tree:
        if name in self._table.static:
            return self._value(name, self._table.static[name], hint, field.type)
        if hint is not _ABSENT:
            return hint
        if name in self._table.assumed:
            return self._value(name, self._table.assumed[name], hint, field.type)
        if field.default is dataclasses.MISSING:
            raise ForeignPartError(name, "missing")
        return field.default

    def _field(self, name: str, field: dataclasses.Field, hint: Hint) -> Tree:
        parent = ".".join(segments(name)[:-1])
        is_listed = segments(name)[-1:] and segments(name)[-1] in self._children[parent]
        if is_listed or (hint is not _ABSENT and name not in self._differing):
            return self.node(name, hint)
        if hint is not _ABSENT and not jax.tree.leaves(hint):
            return hint
        # The field is newer than the file, or is an empty container.
        if typing.get_origin(field.type) in (dict, Mapping):
            return {}
        return None

    def _container(self, name: str, hint: Hint) -> Tree:
        kind = self._table.containers.get(name)
        children = list(self._children[name])
        is_plain = hint is _ABSENT or type(hint) in (tuple, list, dict) or is_shaped(hint)
        if hint is not None and not is_plain and isinstance(hint, tuple | Mapping):
            return self._in_form_of(name, hint)
        if kind not in (None, "tuple", "list", "dict"):
            raise ForeignPartError(name, kind)
        if isinstance(hint, tuple | list | dict):
            hints = _children_of(hint)[0]
        else:
            hints = {}
        if kind is None and isinstance(hint, tuple | list):
            # An empty container, such as the state of plain SGD, has left no trace.
            children += [k for k, x in hints.items() if x is not None and not jax.tree.leaves(x)]
        nodes = {x: self.node(join_names(name, x), hints.get(x, _ABSENT)) for x in children}
        indices = [str(i) for i in range(len(nodes))]
        has_gaps = nodes.keys() != set(indices) and any(map(str.isdigit, nodes))
        if kind is None and hint is _ABSENT and has_gaps:
            # Before format 3, nothing told `{0.1: x}` from `{0: {1: x}}` or `(((), x),)`.
            raise ForeignPartError(name, "a sequence or a dict")
        if kind == "dict" or isinstance(hint, dict) or nodes.keys() != set(indices):
            return {_key_of(segment): node for segment, node in nodes.items()}
        if kind == "list" or isinstance(hint, list):
            sequence = list
        else:
            sequence = tuple
        return sequence(nodes[i] for i in indices)

    def _in_form_of(self, name: str, hint: Hint) -> Tree:
        """A node of a class that only `hint` can tell, such as a named tuple."""
        children, structure = _children_of(hint)
        return structure.unflatten(self.node(join_names(name, k), x) for k, x in children.items())


def _children_of(node: Node) -> tuple[dict[str, Node], Node]:
    children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    return {segment_of(path[0], {}): child for path, child in children}, structure


def _key_of(segment: str) -> Tree:
    if segment.startswith('"'):
        return json.loads(segment)
    if segment.isidentifier():
        return segment
    try:
        return parse(segment)
    except UnknownNameError:
        raise ForeignPartError("", f"a dict with the key {segment}") from None


def _is_static(field: dataclasses.Field) -> bool:
    """By Equinox's convention, or by flax's, which gymnax's states follow."""
    return field.metadata.get("static", False) or not field.metadata.get("pytree_node", True)


def _as_annotated(value: Tree, annotation: Any) -> Tree:
    """A spelling does not tell a tree's structure from the tree, nor a named tuple from a plain."""
    if value is None:
        return None
    if isinstance(annotation, types.UnionType):
        options = typing.get_args(annotation)
    else:
        options = [annotation]
    for option in options:
        if option is TreeDef:
            return TreeDef(jax.tree.structure(value))
        if hasattr(option, "_fields"):
            return option(*value)
        is_sequence = typing.get_origin(option) is tuple and typing.get_args(option)[1:] == (...,)
        if is_sequence and isinstance(value, tuple):
            return tuple(_as_annotated(x, typing.get_args(option)[0]) for x in value)
    return by_value(value)


def _first_state(optimizer: Tree) -> Tree:
    """The form of an optimiser's state, whose named tuples are optax's."""
    return jax.eval_shape(lambda weight: optimizer(1.0).init(weight), np.float32(0))
