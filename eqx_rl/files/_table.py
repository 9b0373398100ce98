"""What a file's header says about its tree, as flat tables by name."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import TypeAlias, final

import jax
import jax.numpy as jnp
import jax.random as jr

from ..support._tree import is_key, is_shaped
from ..support._types import Leaf
from ._names import Outline, segments, spell
from ._tensors import RELEASE, Json, Tensor

NOTE = "@"  # Marks notes: arrays that are stored beside the tree.
DEEPEST = 128
_JSON_TYPES = bool, int, float, str

Difference: TypeAlias = tuple[str, str, str]
"""A name, what the file has there, and what another tree has."""


@final
@dataclasses.dataclass(frozen=True)
class Table:
    """A saved tree without its data. `docs/guides/files.md` specifies the tables.

    Attributes:
        version: That of the file's format, whatever the tables have been migrated to.
        built_by: The release whose constructors built the tree.
        arrays: Each entry also has the `tensor` that holds it, or `None` for zeros.
        assumed: Spellings for static fields that the file predates. They are never compared.
    """

    version: int
    built_by: str
    arrays: dict[str, Json]
    values: dict[str, Json]
    static: dict[str, str]
    containers: dict[str, str]
    foreign: frozenset[str]
    assumed: dict[str, str] = dataclasses.field(default_factory=dict)

    @staticmethod
    def from_header(header: Json, version: int) -> "Table":
        """Raises one of Python's own errors if `header` is malformed."""
        table = Table(
            version,
            header.get("built_by", RELEASE),
            {name: entry | {"tensor": name} for name, entry in header["arrays"].items()},
            {name: _value_from_json(x) for name, x in header["values"].items()},
            header["static"],
            header.get("containers", {}),
            frozenset(header.get("foreign", ())),
        )
        kinds = map(_kind, table.values.values())
        texts = table.built_by, *table.static.values(), *table.containers.values(), *kinds
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("A description is not text.")
        if any(map(is_too_deep, [*table.arrays, *table.names()])):
            raise ValueError("A name is nested too deep.")
        return table

    def names(self) -> list[str]:
        """Those of the tree, without the notes."""
        arrays = [name for name in self.arrays if not name.startswith(NOTE)]
        return [*self.static, *self.containers, *arrays, *self.values]

    def part(self, root: str) -> "Table":
        def inside(entries: dict[str, Json]) -> dict[str, Json]:
            return {k: x for k, x in entries.items() if k == root or k.startswith(f"{root}.")}

        tables = "arrays", "values", "static", "containers"
        return dataclasses.replace(self, **{x: inside(getattr(self, x)) for x in tables})

    def differences(self, like: Outline, axes: int = 0) -> Iterator[Difference]:
        """Yields mismatches, without the file's first `axes`.

        A static field counts only if both sides have it, so that a user's class can gain or lose
        one. Ours are renamed by the migrations.
        """
        for name, given in like.static.items():
            if self.static.get(name, given) != given:
                yield name, self.static[name], given
        saved = {name: _kind(value) for name, value in self.values.items()}
        for name, entry in self.arrays.items():
            if not name.startswith(NOTE):
                saved[name] = f"{entry['dtype']}{entry['shape'][axes:]}"
        given = {name: _leaf_kind(leaf) for name, leaf in like.leaves.items()}
        in_file = self.static | saved
        in_like = like.static | given
        for name in given | saved:
            if saved.get(name) != given.get(name):
                yield name, in_file.get(name, "missing"), in_like.get(name, "missing")


def is_too_deep(name: str) -> bool:
    return name.count(".") >= DEEPEST and len(segments(name)) > DEEPEST


def array_entry(array: Leaf) -> dict[str, Json]:
    """Describes an array for the file's header."""
    entry = {"dtype": array.dtype.name, "shape": list(array.shape)}
    if is_key(array):
        return entry | {"impl": str(jr.key_impl(array))}
    if isinstance(array, jax.Array):
        return entry
    return entry | {"numpy": True}


def tensor_of(entry: dict[str, Json]) -> Tensor:
    if "impl" not in entry:
        return Tensor(tuple(entry["shape"]), jnp.dtype(entry["dtype"]))
    key = one_key(entry["impl"])
    if entry["dtype"] != key.dtype.name:
        raise ValueError("A key's dtype is not that of its implementation.")
    data = _key_data(key)
    return Tensor((*entry["shape"], *data.shape), data.dtype)


@functools.cache
def one_key(impl: str) -> jax.ShapeDtypeStruct:
    return jax.eval_shape(lambda: jr.key(0, impl=impl))


@functools.cache
def _key_data(key: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.eval_shape(jr.key_data, key)


def value_to_json(leaf: Leaf) -> Json:
    """Encodes a leaf that is not an array for the file's header."""
    if type(leaf) is float and not math.isfinite(leaf):
        return {"float": str(leaf)}
    if type(leaf) in _JSON_TYPES:
        return leaf
    return {"object": spell(leaf)}


def _value_from_json(value: Json) -> Json:
    if isinstance(value, dict):
        return float(value["float"]) if "float" in value else value
    if type(value) not in _JSON_TYPES:
        raise TypeError("A value is neither a number nor text.")
    return value


def _kind(value: Json) -> str:
    if isinstance(value, dict):
        return value["object"]
    return f"a Python {type(value).__name__}"


def _leaf_kind(leaf: Leaf) -> str:
    if is_shaped(leaf):
        return f"{leaf.dtype.name}{list(leaf.shape)}"
    return _kind(_value_from_json(value_to_json(leaf)))
