"""The user's own notes in a saved file."""

import json
from collections.abc import Mapping
from pathlib import PurePath

import equinox as eqx

from ..backend._processes import to_host
from ..support._tree import describe
from ._tensors import Json

_LONGEST = 1_000_000
_DEEPEST = 32


def as_json(metadata: object) -> Json:
    """`metadata` in the types of JSON. Arrays and tuples become lists, and paths text."""
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping):
        raise TypeError(f"`metadata` must be a dict, got {describe(metadata)}.")
    room = _LONGEST

    def convert(value: Json, name: str, depth: int) -> Json:
        nonlocal room
        room -= value.size if eqx.is_array(value) else 1
        if room < 0 or depth > _DEEPEST:
            raise _too_large()
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {key: convert(x, f"{name}[{key!r}]", depth + 1) for key, x in value.items()}
        if isinstance(value, list | tuple):
            return [convert(x, f"{name}[{i}]", depth + 1) for i, x in enumerate(value)]
        if eqx.is_array(value) and to_host(value).dtype.kind in "biufV":
            return to_host(value).tolist()
        if isinstance(value, bool | int | float | str | PurePath | None):
            return str(value) if isinstance(value, PurePath) else value
        raise TypeError(
            f"`{name}` is {describe(value)}, which JSON cannot hold. Give numbers, text, lists, "
            "and dicts whose keys are text."
        )

    converted = convert(metadata, "metadata", 0)
    if len(json.dumps(converted)) > _LONGEST:
        raise _too_large()
    return converted


def _too_large() -> ValueError:
    return ValueError(
        f"`metadata` may have {_LONGEST:,} characters as JSON, and {_DEEPEST} levels. Save "
        "anything larger as a part of the tree."
    )
