"""The metadata that a checkpoint holds beside its run, and how `train` resumes from one."""

import dataclasses
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import final

import jax
import numpy as np

from ..core._layout import Layout
from ..core._processes import any_process, is_main_process, raise_in_all, to_host
from ..core._tree import map_arrays
from ..core._types import T
from ..files._checkpoints import Checkpoints, Notes
from ..files._identity import Identity
from ..files._identity_v1 import check_version_1, summarize
from ..files._names import outline
from ..files._save import SavedTree, opened
from ..files._tensors import DamagedFileError
from ..runs._run import AbstractRun
from ._history import with_prefix
from ._options import Options
from ._plan import Plan

_FROM_OPTIONS = "evaluation", "evaluations", "parent", "settings"


@final
@dataclasses.dataclass(frozen=True)
class CheckpointNotes:
    """A checkpoint's metadata. The field names are saved in files: do not rename them.

    Attributes:
        start: The `steps` and the `fingerprint` of the run with which the history began.
        now: The steps and the key of the run in the checkpoint.
        history: The columns of its history.
        pending: The totals since the last record, the `diverged` flags, and PBT's `parent`s.
        identity: Under `json`, the experiment's `Identity`. Version 1 has none.
    """

    start: Notes
    now: Notes = dataclasses.field(default_factory=dict)
    history: Notes = dataclasses.field(default_factory=dict)
    pending: Notes = dataclasses.field(default_factory=dict)
    identity: Notes = dataclasses.field(default_factory=dict)

    @staticmethod
    def from_flat(notes: Notes) -> "CheckpointNotes":
        fields = dataclasses.fields(CheckpointNotes)
        return CheckpointNotes(*(with_prefix(f"{field.name}.", notes) for field in fields))

    def to_flat(self) -> Notes:
        return {f"{part}.{name}": x for part in vars(self) for name, x in vars(self)[part].items()}

    def experiment(self) -> Identity | None:
        return Identity.from_bytes(self.identity["json"]) if self.identity else None

    def with_identity(self, identity: Identity | None) -> "CheckpointNotes":
        return dataclasses.replace(self, identity={"json": identity.to_bytes()} if identity else {})


def steps_and_key(run: AbstractRun) -> Notes:
    """Returns the steps and the key of a run, which together identify a moment in it."""
    return {"steps": run.steps, "key": to_host(run._key).copy()}


@final
class Resumption:
    """Checks a folder's checkpoints against one call of `train`, and loads the newest.

    Attributes:
        identity: The experiment that begins with `run`.
        start: The notes `start` of a folder that begins with it.
    """

    def __init__(self, run: AbstractRun, start: Notes, plan: Plan, options: Options):
        self.run, self.start, self.last = run, start, plan.steps_after(plan.iterations)
        self.identity = Identity.of(run, options.pbt, options.evaluate)
        self.extras, self.donate = options.extra_columns, options.donate
        self.data_devices = options.data_devices

    def resume(self, checkpoints: Checkpoints) -> tuple[AbstractRun, CheckpointNotes]:
        """Returns the run and the notes of the newest intact checkpoint.

        That is `run` itself if the folder is empty, or if `run` is where the checkpoint ends.
        """
        files, here, causes = checkpoints._clean_and_list(), steps_and_key(self.run), []
        if (unsaved := checkpoints._failed_write_notes()) is not None:
            notes = CheckpointNotes.from_flat(unsaved)
            if _is_at(notes, here):
                self._check_columns(checkpoints.folder, notes)
                return self.run, notes
        for path in files:
            try:
                found = self._resume_from(path, here)
            except DamagedFileError as error:
                causes.append(str(error))
                continue
            _rename_damaged(files, causes)
            return found
        if files:
            raise ValueError(
                f"No checkpoint in {checkpoints.folder} is whole: delete them to start again. "
                + causes[0]
            )
        return self.run, CheckpointNotes(self.start).with_identity(self.identity)

    def _resume_from(self, path: Path, here: Notes) -> tuple[AbstractRun, CheckpointNotes]:
        notes = _read(path, self._read_notes)
        if _is_at(notes, here):
            return self.run, self._notes_to_continue(path, notes)
        summary = {} if notes.identity else summarize(self.run)
        _read(path, lambda file: self._check_experiment(file, notes, summary))
        like = self._abstract_run()
        if self.donate:  # Delete the run before loading another, since both may not fit.
            _read(path, SavedTree.check_data)
            for leaf in jax.tree.leaves(self.run):
                if isinstance(leaf, jax.Array) and not leaf.is_deleted():
                    leaf.delete()
        if not notes.identity:
            notes = dataclasses.replace(notes, start=self.start).with_identity(self.identity)
        return _read(path, lambda file: file.load(like)), notes

    def _notes_to_continue(self, path: Path, notes: CheckpointNotes) -> CheckpointNotes:
        """Returns the notes to go on with. A run edited by hand counts as a new experiment."""
        with opened(path) as file:
            is_unchanged = file.has_same_arrays(self.run)
        if (saved := notes.experiment()) is not None:
            is_unchanged &= saved.has_settings_of(self.identity)
        return notes if is_unchanged else notes.with_identity(self.identity)

    def _abstract_run(self) -> AbstractRun:
        """Returns the run's shapes, with `train`'s sharding unless that reshapes the run."""
        layout = Layout.of(self.run.population_shape, self.data_devices)
        sharding = layout.sharding if layout.keeps_shape else None
        run = self.run
        return map_arrays(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), run)

    def _read_notes(self, file: SavedTree) -> CheckpointNotes:
        file.check_like(outline(self.run), name="the run")
        notes = CheckpointNotes.from_flat(file.notes())
        self._check_columns(file.path, notes)
        return notes

    def _check_columns(self, path: Path, notes: CheckpointNotes) -> None:
        if not notes.history:
            raise ValueError(
                f"{path} was written by `rl.save`, so it has no history to resume. Move it away, "
                "and train the run that `rl.load` reads from it."
            )
        extras = {x for x in notes.history if x.split(".")[0] in _FROM_OPTIONS}
        if odd := sorted(extras ^ set(self.extras)):
            has, lacks = ("has", "does not record") if odd[0] in extras else ("lacks", "records")
            raise ValueError(
                f"The history in {path} {has} `{odd[0]}`, which this call {lacks}. Pass `evaluate` "
                "and `pbt` as before, or name another folder."
            )

    def _check_experiment(self, file: SavedTree, notes: CheckpointNotes, summary: Notes) -> None:
        if (saved := notes.experiment()) is not None:
            saved.check(self.identity, file.path)
        else:
            check_version_1(file, notes.start, self.run, summary, pbt="parent" in self.extras)
        if (notes.now["steps"] > self.last).any():
            raise ValueError(
                f"{file.path} has made {notes.now['steps'].max():,} steps, but this call ends at "
                f"{self.last.max():,}. Raise `steps`, or give each call of `train` its own folder."
            )


def _is_at(notes: CheckpointNotes, here: Notes) -> bool:
    return all(np.array_equal(x, notes.now[name]) for name, x in here.items())


def _read(path: Path, f: Callable[[SavedTree], T]) -> T:
    """Applies `f` to the open file in each process. All raise if any finds it damaged."""
    results, cause = [], f"Another process found {path} damaged."
    with raise_in_all("Resuming"):
        try:
            with opened(path) as file:
                results.append(f(file))
        except DamagedFileError as error:
            cause = str(error)
    if any_process(not results):
        raise DamagedFileError(cause)
    return results[0]


def _rename_damaged(files: list[Path], causes: list[str]) -> None:
    """Renames the newest `len(causes)` files, which are damaged, so that `keep` ignores them."""
    for cause in causes:
        warnings.warn(f"Resuming from {files[len(causes)].name} instead: {cause}", stacklevel=7)
    with raise_in_all("Setting damaged checkpoints aside"):
        for path in files[: len(causes)] if is_main_process() else ():
            path.replace(path.with_suffix(".damaged"))
