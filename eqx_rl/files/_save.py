"""Saving and loading any tree. `docs/guides/files.md` specifies the format."""

import contextlib
import copy
import functools
import gc
import inspect
import math
import operator
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import SupportsIndex, TypeAlias, final

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array

from ..core._processes import is_global, is_main_process, is_single_process, raise_in_all, to_host
from ..core._shared import Shared
from ..core._structure import describe, is_shaped
from ..core._tracing import is_traced
from ..core._tree import is_key
from ..core._types import T, Tree
from ..envs._gymnasium import GymnasiumEnv
from ._metadata import as_json
from ._names import Outline, outline, spell
from ._stored import StoredArray, is_sharded, shard_like
from ._tensors import DamagedFileError, Json, Reader, Tensor, dtype_code, write

PathLike: TypeAlias = str | os.PathLike
Member: TypeAlias = SupportsIndex | tuple[SupportsIndex, ...] | None
_NOTE = "@"  # Marks notes: arrays that are stored beside the tree.
_JSON_TYPES = bool, int, float, str


def save(path: PathLike, tree: Tree, *, metadata: Mapping[str, Json] | None = None) -> None:
    """Writes a module, a population or any other PyTree to one safetensors file.

    The write is atomic: `path` holds either what it held before, or all of `tree`. Under
    `jax.distributed` all processes call it, and the first one writes.

    Args:
        path: The file, conventionally `*.safetensors`. Missing folders are made.
        tree: Its arrays are stored, and so are leaves that are Python numbers or strings. Of
            static fields and functions only a description is kept, to check `like` against.
        metadata: Your own notes, as a dict that JSON can hold, of up to a million characters.
            `load_metadata` reads them.

    Raises:
        TypeError: If a leaf is an object that holds arrays but is no PyTree.
    """
    for name, leaf in outline(tree).leaves.items():
        if (
            not isinstance(leaf, GymnasiumEnv | Shared)
            and not is_shaped(leaf)
            and _contains_arrays(leaf)
        ):
            raise TypeError(
                f"`{name or 'tree'}` is a {type(leaf).__name__}, which holds arrays but is no "
                "PyTree, so they would be lost. Make it an `eqx.Module`, or save a dict of them."
            )
    save_with_notes(as_path(path), tree, {}, as_json(metadata))


def load(path: PathLike, like: T, *, member: Member = None, part: str | None = None) -> T:
    """Reads what `save` wrote, or the run in a checkpoint. No code is run from the file.

    Args:
        path: The file.
        like: A tree built as the saved one was. Its values do not matter, so it may come from
            `eqx.filter_eval_shape`. An array that is sharded over devices is loaded that way.
        member: If the file holds a population, the one member to read: an index, or a tuple of
            them for several leading axes. `like` is then one member.
        part: The one field or key to read, such as `"agent"` of a checkpoint, or a path of them
            with dots. `like` is then that part, and no other array is read.

    Raises:
        ValueError: If the file is cut short, corrupted, foreign or from a newer release, or if
            `like` differs from what was saved in a shape, a dtype, a class or a static field.
    """
    with raise_in_all("Loading"), opened(as_path(path)) as file:
        return (file if part is None else file.part(part)).load(like, member)


def load_metadata(path: PathLike) -> dict[str, Json]:
    """The `metadata` that `save` was given, or an empty dict. It reads only the file's header."""
    with opened(as_path(path)) as file:
        return file.metadata


def as_path(path: object, name: str = "path") -> Path:
    if not isinstance(path, PathLike):
        raise TypeError(f"`{name}` must be a path, and comes first. Got {describe(path)}.")
    return Path(path).expanduser()


def save_with_notes(
    path: Path, tree: Tree, notes: Mapping[str, np.ndarray], metadata: Json = None
) -> None:
    found = outline(tree)
    for name, leaf in found.leaves.items():
        _check_leaf(name, leaf)
    arrays = {name: leaf for name, leaf in found.leaves.items() if is_shaped(leaf)}
    arrays |= {_NOTE + name: note for name, note in notes.items()}
    entries = {name: _array_entry(array) for name, array in arrays.items()}
    values = {name: _value_to_json(x) for name, x in found.leaves.items() if name not in arrays}
    description = {"arrays": entries, "values": values, "static": found.static}
    description |= {"metadata": metadata} if metadata else {}
    tensors = {name: _tensor(entry) for name, entry in entries.items()}
    # The widest dtypes go first, so that every array starts at a multiple of its item size.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    contents = (pieces(arrays[name]) for name in tensors)
    with raise_in_all("Saving"):
        try:
            if is_main_process():
                _refuse_folder(path)
                write(path, tensors, contents, description)
        finally:  # The other processes must take part in gathering each array.
            for _ in () if is_single_process() else contents:
                pass


def _refuse_folder(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder: name a file. The newest of a folder of checkpoints is "
            "`rl.Checkpoints(folder).latest()`."
        )


def _check_leaf(name: str, leaf: Tree) -> None:
    where = f"`{name or 'tree'}`"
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
    stack, seen = [leaf], set()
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


def _array_entry(array: Tree) -> dict[str, Json]:
    """Describes an array for the file's header."""
    entry = {"dtype": array.dtype.name, "shape": list(array.shape)}
    if is_key(array):
        return entry | {"impl": str(jr.key_impl(array))}
    return entry if isinstance(array, jax.Array) else entry | {"numpy": True}


def _value_to_json(leaf: Tree) -> Json:
    """Encodes a leaf that is not an array for the file's header."""
    if type(leaf) is float and not math.isfinite(leaf):
        return {"float": str(leaf)}
    return leaf if type(leaf) in _JSON_TYPES else {"object": spell(leaf)}


def _value_from_json(value: Json) -> Json:
    return float(value["float"]) if isinstance(value, dict) and "float" in value else value


def _tensor(entry: dict[str, Json]) -> Tensor:
    if "impl" not in entry:
        return Tensor(tuple(entry["shape"]), jnp.dtype(entry["dtype"]))
    data = jax.eval_shape(lambda: jr.key_data(jr.key(0, impl=entry["impl"])))
    return Tensor((*entry["shape"], *data.shape), data.dtype)


def pieces(array: Tree) -> list[np.ndarray]:
    """Returns `array` as consecutive blocks of rows. On a CPU these are views of its shards."""
    if isinstance(array, jax.Array) and not is_key(array) and not is_global(array) and array.ndim:
        shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
        if all(shard.shape[1:] == array.shape[1:] for shard in shards.values()):
            return [np.asarray(shards[start]) for start in sorted(shards)]
    return [to_host(array)]


@contextlib.contextmanager
def opened(path: Path) -> Iterator["SavedTree"]:
    _refuse_folder(path)
    with path.open("rb") as file:
        yield SavedTree(Reader(path, file))


@final
class SavedTree:
    """Reads the tree and the notes in an open file."""

    def __init__(self, reader: Reader):
        self._reader, self.path, self._root = reader, reader.path, ""
        try:
            self.metadata = dict(reader.tree.get("metadata", {}))
            self._static, self._arrays = reader.tree["static"], reader.tree["arrays"]
            self.values = {name: _value_from_json(x) for name, x in reader.tree["values"].items()}
            texts = [*self._static.values(), *map(_kind, self.values.values())]
            if not all(isinstance(text, str) for text in texts):
                raise TypeError("A description is not text.")
            for name, entry in self._arrays.items():  # Validate sizes before allocating them.
                reader.offset(name, _tensor(entry))
        except DamagedFileError:
            raise
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise reader.corrupted("its header is malformed") from error

    def part(self, name: str) -> "SavedTree":
        """A reader of the subtree `name` alone."""
        names = [x for x in [*self._static, *self._arrays, *self.values] if not x.startswith(_NOTE)]

        def is_inside(other: str) -> bool:
            return other == name or other.startswith(f"{name}.")

        if not name or not any(map(is_inside, names)):
            near = [x for x in names if x.startswith(name[: name.rfind(".") + 1])]
            depth = name.count(".") + 1 if near else 1
            fields = sorted({".".join(x.split(".")[:depth]) for x in near or names} - {""})
            raise ValueError(
                f"{self.path} has no part {name!r}. Leave `part` out, or take one of {fields}."
            )
        part = copy.copy(self)
        part._root = name
        part._static, part._arrays, part.values = (
            {k: x for k, x in entries.items() if is_inside(k)}
            for entries in (self._static, self._arrays, self.values)
        )
        return part

    def array(self, name: str) -> np.ndarray:
        return self._stored(name).to_numpy()

    def has_same_arrays(self, tree: Tree) -> bool:
        """Whether the arrays of `tree`, which has passed `check_like`, are those in the file."""
        arrays = {name: x for name, x in outline(tree).leaves.items() if name in self._arrays}
        same = [self._reader.matches(name, pieces(x)) for name, x in arrays.items()]
        return all(same)  # Not short-circuited, since every process must gather every array.

    def _predates(self, like: Outline, name: str) -> bool:
        return self._reader.version < like.since.get(name, 1) and name not in self._arrays

    def notes(self) -> dict[str, np.ndarray]:
        names = [name for name in self._arrays if name.startswith(_NOTE)]
        return {name.removeprefix(_NOTE): self.array(name) for name in names}

    def check_data(self) -> None:
        for name in self._arrays:
            for _ in self._stored(name).chunks():  # Reading verifies the checksums.
                pass

    def check_like(self, like: Outline, index: tuple[int, ...] = (), name: str = "`like`") -> None:
        if not (difference := next(self._differences(like, len(index)), None)):
            return
        leaf, saved, given = difference
        remedy = "Build it with the arguments that the saved one was built with."
        if name == "`like`" and self._has_more_axes(leaf, like.leaves.get(leaf), len(index)):
            remedy += " To take one member of a population, pass `member=`."
        if not leaf and self._static.get("agent") == given:
            remedy = "To take the agent out of a run, pass `part='agent'`."
        if saved.startswith("shared data"):
            remedy = (
                "The file holds only a hash of the data. Build the run on the same buffer, which a "
                "function under `jit` or `eval_shape` must close over, or load `part='agent'`."
            )
        if ("float64" in saved) != ("float64" in given):
            remedy += " `jax_enable_x64` must be as it was, too."
        raise ValueError(
            f"{name} does not match {self.path}: `{leaf or 'the whole'}` is {saved} in the "
            f"file{', for one member' * bool(index)}, but {given} in {name}. {remedy}"
        )

    def _has_more_axes(self, name: str, leaf: Tree, axes: int) -> bool:
        saved = self._arrays.get(name)
        return saved is not None and is_shaped(leaf) and len(saved["shape"]) - axes > leaf.ndim

    def _differences(self, like: Outline, axes: int) -> Iterator[tuple[str, str, str]]:
        """Yields mismatches. A static field counts only if both have it, so classes can change."""
        for name, given in like.static.items():
            if self._static.get(name, given) != given:
                yield name, self._static[name], given
        saved = {name: _kind(value) for name, value in self.values.items()}
        for name, entry in self._arrays.items():
            if not name.startswith(_NOTE):
                saved[name] = f"{entry['dtype']}{entry['shape'][axes:]}"
        given = {name: _leaf_kind(leaf) for name, leaf in like.leaves.items()}
        for name in given | saved:
            if saved.get(name) != given.get(name) and not self._predates(like, name):
                in_file, in_like = self._static | saved, like.static | given
                yield name, in_file.get(name, "missing"), in_like.get(name, "missing")

    def load(self, like: T, member: Member = None) -> T:
        found, index = outline(like, self._root), self._as_index(member)
        self.check_like(found, index)
        leaves = [
            _zeros_like(leaf) if self._predates(found, name) else self._leaf(name, leaf, index)
            for name, leaf in found.leaves.items()
        ]
        return jax.tree.structure(like).unflatten(leaves)

    def _as_index(self, member: Member) -> tuple[int, ...]:
        if member is None:
            return ()
        index = tuple(map(operator.index, member if isinstance(member, tuple) else (member,)))
        entries = [entry for name, entry in self._arrays.items() if not name.startswith(_NOTE)]
        shapes = {tuple(entry["shape"][: len(index)]) for entry in entries}
        if len(shapes) != 1 or len(shape := shapes.pop()) != len(index):
            raise ValueError(
                f"{self.path} does not hold a population with {len(index)} leading "
                f"ax{'i' if len(index) == 1 else 'e'}s, so it has no member {member}."
            )
        if not all(-size <= i < size for i, size in zip(index, shape)):
            raise IndexError(f"There is no member {member} in a population of shape {shape}.")
        return tuple(i % size for i, size in zip(index, shape))

    def _leaf(self, name: str, like: Tree, index: tuple[int, ...]) -> Tree:
        if name in self.values:
            return like if isinstance(self.values[name], dict) else self.values[name]
        entry, stored = self._arrays[name], self._stored(name)
        for i in index:
            stored = stored.row(i)
        if "impl" in entry:
            keys = jr.wrap_key_data(stored.to_device(), impl=entry["impl"])
            return shard_like(like, lambda rows, _: keys[rows]) if is_sharded(like) else keys
        would_round = jax.dtypes.canonicalize_dtype(like.dtype) != like.dtype
        if would_round or (entry.get("numpy") and not isinstance(like, jax.Array)):
            return stored.to_numpy()
        if is_sharded(like):
            return shard_like(like, lambda rows, device: stored.rows(rows).to_device(device))
        return stored.to_device()

    def _stored(self, name: str) -> StoredArray:
        tensor = _tensor(self._arrays[name])
        return StoredArray(self._reader, name, tensor, 0, tensor.shape)


def _zeros_like(like: Tree) -> Array:
    zeros = np.zeros(like.shape, like.dtype)
    if is_sharded(like):
        return shard_like(like, lambda rows, device: jnp.copy(jax.device_put(zeros[rows], device)))
    return jnp.array(zeros)


def _kind(value: Json) -> str:
    return value["object"] if isinstance(value, dict) else f"a Python {type(value).__name__}"


def _leaf_kind(leaf: Tree) -> str:
    if is_shaped(leaf):
        return f"{leaf.dtype.name}{list(leaf.shape)}"
    return _kind(_value_from_json(_value_to_json(leaf)))
