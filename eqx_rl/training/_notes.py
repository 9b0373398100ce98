"""What a checkpoint holds beside its run."""

import dataclasses
import itertools
import re
from typing import final

import numpy as np

from ..files._checkpoints import Checkpoints, Notes
from ..files._identity import Identity
from ..files._save import PathLike, as_path
from ..files._saved_tree import SavedTree, opened
from ..files._tensors import RELEASE, Json
from ._history import GROUPS, History, from_columns, with_prefix

_GROUPS = "start", "now", "history", "pending", "identity"
_KINDS = {"steps": "i", "episode_return": "f", "episodes": "i", "diverged": "b"}
_OPTIONAL_KINDS = {"evaluation": "f", "parent": "i", "episode_length": "f", "step_reward": "f"}
_RETIRED = re.compile(r"evaluations\.(.*-)?earlier-\d+")


@final
@dataclasses.dataclass(frozen=True)
class CheckpointNotes:
    """The names of the first five fields are saved in files: do not rename them.

    Attributes:
        start: The `steps` and the `fingerprint` of the run with which the history began.
        now: The steps and the key of the run in the checkpoint.
        history: The columns of its history.
        pending: The totals since the last record, the `diverged` flags, and PBT's `parent`s.
        identity: Under `json`, the experiment's `Identity`. Format 1 has none.
        built_by: The release that began the experiment.
        metadata: The user's own notes.
    """

    start: Notes
    now: Notes = dataclasses.field(default_factory=dict)
    history: Notes = dataclasses.field(default_factory=dict)
    pending: Notes = dataclasses.field(default_factory=dict)
    identity: Notes = dataclasses.field(default_factory=dict)
    built_by: str = RELEASE
    metadata: Json = None

    @staticmethod
    def read(file: SavedTree) -> "CheckpointNotes":
        flat = file.notes()
        if not flat:
            raise ValueError(
                f"{file.path} was written by `rl.save`, so it has no history to resume or to read. "
                "Move it away from any checkpoints, and train the run that `rl.load` reads from it."
            )
        groups = {group: with_prefix(f"{group}.", flat) for group in _GROUPS}
        notes = CheckpointNotes(**groups, built_by=file.table.built_by, metadata=file.metadata)
        with file.validating("its notes are malformed"):
            notes._validate(tuple(file.table.arrays["steps_done.words"]["shape"][:-1]))
            if notes.experiment() is None and file.table.version > 1:
                raise ValueError("Its identity is missing.")
        return notes

    def _validate(self, members: tuple[int, ...]) -> None:
        """Arrays are made by these shapes. One with no items could claim any, at no cost."""
        records = self.history["steps"].shape[-1]
        expected = [(self.start["steps"], members, "i"), (self.now["steps"], members, "i")]
        expected.append((self.start.get("fingerprint", self.start["steps"]), members, "i"))
        for name in _KINDS | self.history:
            is_grouped = name.partition(".")[0] in GROUPS and "." in name
            kind = "f" if is_grouped else (_KINDS | _OPTIONAL_KINDS)[name]
            expected.append((self.history[name], (*members, records), kind))
        for name, total in self.pending.items():
            if name.startswith("host_info."):
                shape = (*members, 2)
            else:
                shape = members
            kind = {"diverged": "b", "parent": "i", "changed": "b"}.get(name, "fi")
            expected.append((total, () if name == "changed" else shape, kind))
        if 0 in members or self.now["key"].shape[: len(members)] != members:
            raise ValueError("It has no members, or a key for others.")
        if any(x.shape != shape or x.dtype.kind not in kinds for x, shape, kinds in expected):
            raise ValueError("An array has the wrong shape or dtype.")
        for parents in (x["parent"] for x in (self.history, self.pending) if "parent" in x):
            if ((parents < 0) | (parents >= members[-1])).any():
                raise ValueError("A parent is no member.")

    def to_flat(self) -> Notes:
        return {f"{group}.{k}": x for group in _GROUPS for k, x in getattr(self, group).items()}

    def experiment(self) -> Identity | None:
        if self.identity:
            return Identity.from_bytes(self.identity["json"])
        return None

    def with_identity(self, identity: Identity) -> "CheckpointNotes":
        return dataclasses.replace(self, identity={"json": identity.to_bytes()})

    def with_retired(self, column: str) -> tuple["CheckpointNotes", str]:
        """Moves the scores in `column`, and their infos, to an evaluation whose name it returns."""
        old = column.partition(".")[2]
        names = (f"{old}-earlier-{i}".removeprefix("-") for i in itertools.count(1))
        new = next(name for name in names if f"evaluations.{name}" not in self.history)
        history = dict(self.history)
        history[f"evaluations.{new}"] = history[column]
        history[column] = np.full_like(history[column], np.nan)
        prefix = f"evaluation_info.{old}." if old else "evaluation_info."
        for name in with_prefix(prefix, self.history):
            if not is_retired(f"evaluations.{name.partition('.')[0]}"):
                history[f"evaluation_info.{new}.{name}"] = history.pop(prefix + name)
        return dataclasses.replace(self, history=history), new


def is_retired(column: str) -> bool:
    """Whether `column` has the scores of an `evaluate` that has since been replaced."""
    return _RETIRED.fullmatch(column) is not None


def load_history(path: PathLike) -> History:
    """The history in a checkpoint, up to its last record. The run is not read.

    Args:
        path: A checkpoint, or its folder for the newest one. A sweep has a folder for each block.
    """
    path = as_path(path)
    newest = Checkpoints(path).latest() if path.is_dir() else path
    if newest is None:
        inside = sorted({file.parent.name for file in path.glob("*/step-*.safetensors")})
        if inside:
            remedy = f"Name one of its folders, {inside}."
        else:
            remedy = "Name the one that has them."
        raise FileNotFoundError(f"There is no checkpoint in {path}. {remedy}")
    with opened(newest) as file:
        return from_columns(CheckpointNotes.read(file).history)
