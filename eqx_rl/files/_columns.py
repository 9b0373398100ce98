"""Finding the columns of recorded steps in a mapping, a data frame or a file."""

import contextlib
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ..backend._memory import check_fits
from ..core._data import Masked, Transition
from ..support._extras import import_extra
from ..support._tree import describe
from ..support._types import Tree
from ._save import as_path

Column: TypeAlias = Any
"""One field of all steps: an array, or a dict or a sequence of them."""

Columns: TypeAlias = dict[str, Tree]
"""By D4RL's name, an array with a row for each step, or a dict of such columns."""

_NAMES = {
    "observations": ("observation", "obs", "states", "state"),
    "next_observations": ("next_observation", "next_obs", "next_states", "next_state"),
    "actions": ("action",),
    "rewards": ("reward",),
    "terminals": ("terminal", "terminated", "terminations", "termination"),
    "timeouts": ("timeout", "truncated", "truncations", "truncation"),
    "dones": ("done",),
    "action_masks": ("action_mask",),
    "episodes": ("episode", "episode_id", "episode_ids", "episode_index"),
    "steps": ("step", "timestep", "timesteps"),
}
_STANDARD = {alias: name for name, aliases in _NAMES.items() for alias in (name, *aliases)}
_ANY_NAME = "|".join(sorted(_STANDARD, key=len, reverse=True)).replace("_", "[_ -]")
# A name alone, or with an index as in `obs_0` and `obs[0]`, or with a key as in `obs.goal`.
_COLUMN = re.compile(rf"({_ANY_NAME})(?:[_ \[]?(\d+)\]?|[./](.+))?", re.IGNORECASE)
_A_TIME_OUT = re.compile("trunc|time.?out", re.IGNORECASE)
_AN_END = re.compile("termin|done|trunc|time.?out", re.IGNORECASE)


def read_columns(source: Tree) -> Columns:
    """The columns of `source` that have a known name. No other is read."""
    if isinstance(source, str | os.PathLike):
        with _opened(as_path(source, "columns")) as file:
            return read_columns(file)
    has_parts = isinstance(source, Transition)
    if has_parts:
        source = {name: x for name, x in vars(source).items() if x is not None}
    elif hasattr(source, "dropna") and hasattr(source, "columns"):  # A pandas frame.
        source = source.dropna(how="all")
        source = {name: source[name].to_numpy() for name in source.columns}
    if not isinstance(source, Mapping):
        raise TypeError(
            "`columns` must be a dict of arrays, a data frame, the path of an .npz or HDF5 file, "
            f"or a list of episodes. Got {describe(source)[:200]}."
        )
    matches = {name: _COLUMN.fullmatch(str(name).strip()) for name in source}
    columns: Columns = {}
    for name, match in matches.items():
        if match is not None:
            standard = _STANDARD[re.sub("[ -]", "_", match[1].lower())]
            path = [standard, *re.split("[./]", match[2] or match[3] or "")]
            column = source[name]
            if isinstance(column, tuple) and not has_parts:  # Its rows, as `zip(*steps)` gives.
                column = list(column)
            _insert(columns, list(filter(None, path)), _as_arrays(column, name), name)
    unread = [name for name, x in matches.items() if x is None and _AN_END.search(str(name))]
    if columns.keys() & {"terminals", "dones"}:
        # Even beside those, an unread time-out would join two episodes, or count as terminal.
        unread = [x for x in unread if "timeouts" not in columns and _A_TIME_OUT.search(str(x))]
    if unread:
        raise ValueError(
            f"The column `{unread[0]}` seems to mark the ends of episodes, but is not read. Rename "
            "it to `terminals` or `timeouts`, with the flag beside the last action, or drop it."
        )
    return {name: _joined(column, name) for name, column in columns.items()}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Mapping[str, Tree]]:
    suffix = path.suffix.lower()
    if suffix not in (".npz", ".h5", ".hdf5"):
        raise ValueError(
            f"{path} is neither an .npz nor an HDF5 file (.h5, .hdf5). Read a table with pandas, "
            "as in `pandas.read_csv(path)`, and pass the frame."
        )
    with path.open("rb") as stream:
        try:
            if suffix == ".npz":
                file = np.lib.npyio.NpzFile(stream, allow_pickle=False)
            else:
                file = import_extra("h5py", "hdf5", "An HDF5 file").File(stream, "r")
        except (OSError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is damaged, or is no {suffix} file: {error}") from error
        with file:
            yield file


def _as_arrays(column: Column, name: object) -> Tree:
    if isinstance(column, Mapping):
        return {key: _as_arrays(column[key], f"{name}.{key}") for key in column}
    if isinstance(column, Masked):
        return _as_arrays(vars(column), name)
    if isinstance(column, tuple):  # The parts of a tuple space.
        return {str(i): _as_arrays(x, f"{name}.{i}") for i, x in enumerate(column)}
    if hasattr(column, "chunks"):  # An HDF5 array may claim far more than its file holds.
        check_fits(column.nbytes, f"The column `{name}`", "read a part of the file yourself")
    try:
        array = np.asarray(column)
        if array.dtype == object and array.ndim == 1 and len(array):  # A frame's cells.
            if isinstance(array[0], Mapping):
                return _as_arrays({key: [x[key] for x in array] for key in array[0]}, name)
            array = np.array([np.asarray(cell) for cell in array])
    except (KeyError, ValueError) as error:
        raise ValueError(f"The rows of `{name}` differ in their form: {error}") from error
    return array


def _insert(columns: Columns, path: list[str], column: Column, name: object) -> None:
    for key in path[:-1]:
        columns = columns.setdefault(key, {})
    if not isinstance(columns, dict) or path[-1] in columns:
        raise ValueError(f"`{name}` and another column both hold the {path[0]}: drop one of them.")
    columns[path[-1]] = column


def _joined(column: Column, name: str) -> Tree:
    """Makes one array of numbered columns with a number in each row, such as `obs_0`, `obs_1`."""
    if not isinstance(column, dict):
        return column
    parts = {key: _joined(x, f"{name}.{key}") for key, x in column.items()}
    if not parts or not all(str(key).isdecimal() for key in parts):
        return parts
    numbers = sorted(map(int, parts))
    if numbers[0] > 1 or numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        raise ValueError(f"The columns of `{name}` have the numbers {numbers}: some are missing.")
    ordered = [parts[key] for key in sorted(parts, key=int)]
    is_plain = all(
        isinstance(x, np.ndarray) and x.ndim == 1 and x.shape == np.shape(ordered[0])
        for x in ordered
    )
    return np.stack(ordered, 1) if is_plain else tuple(ordered)
