"""Saving and loading any tree. `docs/guides/files.md` specifies the format."""

import functools
import gc
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias, overload

import jax
import numpy as np

from ..backend._processes import is_main_process, is_single_process, raise_in_all
from ..backend._shared import Shared
from ..runs._source import AbstractHostEnv
from ..support._tracing import is_traced
from ..support._tree import describe, is_key, is_shaped
from ..support._types import Leaf, T, Tree
from ._catalogue import impostors
from ._metadata import as_json
from ._names import outline
from ._saved_tree import Member, opened, refuse_folder
from ._stored import pieces
from ._table import DEEPEST, NOTE, array_entry, is_too_deep, tensor_of, value_to_json
from ._tensors import RELEASE, Json, dtype_code, write

PathLike: TypeAlias = str | os.PathLike


def save(path: PathLike, tree: Tree, *, metadata: Mapping[str, Json] | None = None) -> None:
    """Writes a module, a population or any other PyTree to one safetensors file.

    The write is atomic: `path` holds either what it held before, or all of `tree`. Under
    `jax.distributed` all processes call it, and the first one writes.

    Args:
        path: The file, conventionally `*.safetensors`. Missing folders are made.
        tree: Its arrays are stored, and so are leaves that are Python numbers or strings. Of
            classes, static fields and functions only a description is kept.
        metadata: Your own notes, as a dict that JSON can hold, of up to a million characters.
            `load_metadata` reads them.

    Raises:
        TypeError: If a leaf is an object that holds arrays but is no PyTree.
    """
    for name, leaf in outline(tree).leaves.items():
        if (
            not isinstance(leaf, AbstractHostEnv | Shared)
            and not is_shaped(leaf)
            and _contains_arrays(leaf)
        ):
            raise TypeError(
                f"`{name or 'tree'}` is a {type(leaf).__name__}, which holds arrays but is no "
                "PyTree, so they would be lost. Make it an `eqx.Module`, or save a dict of them."
            )
    save_with_notes(as_path(path), tree, {}, as_json(metadata))


@overload
def load(path: PathLike, like: T, *, member: Member = None, part: str | None = None) -> T: ...
@overload
def load(path: PathLike, *, member: Member = None, part: str | None = None) -> Tree: ...
def load(
    path: PathLike, like: Tree = ..., *, member: Member = None, part: str | None = None
) -> Tree:
    """Reads what `save` wrote, or the run in a checkpoint. No code is run from the file.

    Args:
        path: The file.
        like: A tree built as the saved one was. It is needed for your own classes and functions,
            and for environments other than gymnax's. Its values do not matter, so it may come from
            `eqx.filter_eval_shape`. An array that is sharded over devices is loaded that way.
        member: If the file holds a population, the one member to read: an index, or a tuple of
            them for several leading axes. `like` is then one member.
        part: The one field or key to read, such as `"agent"` of a checkpoint, or a path of them
            with dots. `like` is then that part, and no other array is read.

    Raises:
        ValueError: If the file is cut short, corrupted, foreign or from a newer release; if
            `like` differs from what was saved in a shape, a dtype, a class or a static field; or
            if there is no `like`, and a part needs one. Where `like` has a default that has changed
            between releases, the file wins, with a warning.
    """
    with raise_in_all("Loading"), opened(as_path(path)) as file:
        if part is not None:
            file = file.part(part)
        if like is ...:
            return file.load_alone(member)
        return file.load(like, member)


def load_metadata(path: PathLike) -> dict[str, Json]:
    """The `metadata` of `save` or `Checkpoints`, or an empty dict. It reads only the header."""
    with opened(as_path(path)) as file:
        return file.metadata


def as_path(path: object, name: str = "path") -> Path:
    if not isinstance(path, PathLike):
        raise TypeError(f"`{name}` must be a path, and comes first. Got {describe(path)}.")
    return Path(path).expanduser()


def save_with_notes(
    path: Path,
    tree: Tree,
    notes: Mapping[str, np.ndarray],
    metadata: Json = None,
    built_by: str = RELEASE,
) -> None:
    found = outline(tree)
    for name, leaf in found.leaves.items():
        _check_leaf(name, leaf)
    arrays = {name: leaf for name, leaf in found.leaves.items() if is_shaped(leaf)}
    arrays |= {NOTE + name: note for name, note in notes.items()}
    entries = {name: array_entry(array) for name, array in arrays.items()}
    values = {name: value_to_json(x) for name, x in found.leaves.items() if name not in arrays}
    description = {"arrays": entries, "values": values, "static": found.static}
    description |= {"containers": found.containers, "foreign": impostors(found)}
    description |= {"release": RELEASE, "built_by": built_by}
    description |= {"metadata": metadata} if metadata else {}
    tensors = {name: tensor_of(entry) for name, entry in entries.items()}
    # The widest dtypes go first, so that every array starts at a multiple of its item size.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    contents = (pieces(arrays[name]) for name in tensors)
    with raise_in_all("Saving"):
        try:
            if is_main_process():
                refuse_folder(path)
                write(path, tensors, contents, description)
        finally:  # The other processes must take part in gathering each array.
            for _ in () if is_single_process() else contents:
                pass


def _check_leaf(name: str, leaf: Leaf) -> None:
    where = f"`{name or 'tree'}`"
    if is_too_deep(name):
        raise ValueError(f"The tree is nested more than {DEEPEST} levels deep: flatten it.")
    if is_traced(leaf):
        raise TypeError(f"{where} is traced: call `save` outside `jit` and `vmap`.")
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError(f"{where} is only a shape: save the tree itself, not its `like`.")
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        raise ValueError(f"{where} has been donated: save the one that took its place.")
    if is_shaped(leaf) and not is_key(leaf):
        dtype_code(name, leaf.dtype)


def _contains_arrays(leaf: object) -> bool:
    """Whether an array can be reached from `leaf`, other than through code."""
    stack = [leaf]
    seen = set()
    while stack:
        value = stack.pop()
        if is_shaped(value) and not isinstance(value, np.generic):
            return True
        is_code = inspect.isroutine(inspect.unwrap(value) if callable(value) else value)
        is_code |= isinstance(value, type | functools.partial) or inspect.ismodule(value)
        if id(value) not in seen and not is_code:
            seen.add(id(value))
            stack += gc.get_referents(value)
    return False
