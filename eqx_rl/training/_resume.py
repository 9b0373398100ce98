"""How `train` resumes from a checkpoint."""

import dataclasses
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import cast, final

import jax
import numpy as np

from ..backend._processes import any_process, is_main_process, raise_in_all, to_host
from ..files._checkpoints import Checkpoints, Notes
from ..files._identity import Identity, describe_change, mismatch_error
from ..files._older_starts import (
    differences_from_format_1,
    identity_from_format_2,
    start_of_format_1,
)
from ..files._older_tree import OlderTree
from ..files._saved_tree import SavedTree, opened
from ..files._table import Difference
from ..files._tensors import DamagedFileError
from ..runs._run import AbstractRun
from ..support._tree import map_arrays
from ..support._types import T
from ._notes import CheckpointNotes, is_retired
from ._options import Options
from ._plan import Plan

_FROM_OPTIONS = "evaluation", "evaluations", "parent", "settings"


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
        self.run = run
        self.start = start
        self.last = plan.steps_after(plan.iterations)
        self.identity = Identity.of(run, options.pbt, options.evaluate)
        self.extras = options.extra_columns
        self.donate = options.donate
        self.data_devices = options.data_devices
        self._options = options

    def resume(self, checkpoints: Checkpoints) -> tuple[AbstractRun, CheckpointNotes]:
        """Returns the run and the notes of the newest intact checkpoint.

        That is `run` itself if the folder is empty, or if `run` is where the checkpoint ends.
        """
        files = checkpoints._clean_and_list()
        here = steps_and_key(self.run)
        causes = []
        notes = checkpoints._failed_write_notes()
        if notes is not None and _is_at(notes, here):
            self._check_columns(checkpoints.folder, notes)
            changes = list(notes.experiment().evaluation_differences(self.identity))
            return self.run, self._with_todays_evaluate(notes, changes, checkpoints.folder)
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
        notes, older, version = _read(path, self._read_notes)
        saved = notes.experiment()
        given = self.identity
        if older is not None and saved is not None and version == 2:
            options = self._options
            saved = identity_from_format_2(saved)
            older.note_identity(saved)
            given = Identity.of(older.like, options.pbt, options.evaluate, with_names=True)
        excuses = older if version < 3 else None
        if saved:
            rescored = list(saved.evaluation_differences(given))
        else:
            rescored = []
        rescored = [x for x in rescored if not (excuses and excuses.is_same_evaluate(*x))]
        if _is_at(notes, here):
            notes = self._notes_to_continue(path, notes, version)
            return self.run, self._with_todays_evaluate(notes, rescored, path)
        if saved is not None:
            differences = saved.differences(given)
            differences = [x for x in differences if not (excuses and excuses.explains_start(*x))]
        else:
            differences = self._differences_from_format_1(path, notes, cast(OlderTree, older))
        with raise_in_all("Resuming"):
            self._check_experiment(path, notes, differences)
        like = self._abstract_run()
        if self.donate:  # Delete the run before loading another, since both may not fit.
            _read(path, SavedTree.check_data)
            for leaf in jax.tree.leaves(self.run):
                if isinstance(leaf, jax.Array) and not leaf.is_deleted():
                    leaf.delete()
        if version < 3:  # From here on, the script is held to all that it builds today.
            start = self.start if version == 1 else notes.start
            notes = dataclasses.replace(notes, start=start).with_identity(self.identity)
        run = _read(path, lambda file: file.load(like))
        return run, self._with_todays_evaluate(notes, rescored, path)

    def _notes_to_continue(
        self, path: Path, notes: CheckpointNotes, version: int
    ) -> CheckpointNotes:
        """Returns the notes to go on with. A run edited by hand counts as a new experiment."""
        with opened(path) as file:
            is_unchanged = file.has_same_arrays(self.run)
        saved = notes.experiment()
        if is_unchanged and version > 2 and saved and saved.has_settings_of(self.identity):
            return notes
        return notes.with_identity(self.identity)

    def _with_todays_evaluate(
        self, notes: CheckpointNotes, changes: list[Difference], path: Path
    ) -> CheckpointNotes:
        """Gives the scores of each function that has changed a curve of their own."""
        saved = notes.experiment()
        for column in self._options.evaluations:
            function = "evaluate" + column.removeprefix("evaluation").removeprefix("s")
            own = [x for x in changes if re.match(rf"{re.escape(function)}($|[. ])", x[0])]
            if not any_process(bool(own) and is_main_process()) or saved is None:
                continue
            notes = notes.with_identity(dataclasses.replace(saved, evaluate=self.identity.evaluate))
            if np.isnan(notes.history[column]).all():
                continue
            notes, name = notes.with_retired(column)
            if is_main_process():
                warnings.warn(
                    f"The records in {path} were scored by another `evaluate`: "
                    f"{describe_change(own[0])}. Their scores are now "
                    f"`history.evaluations[{name!r}]`.",
                    stacklevel=2,
                )
        return notes

    def _abstract_run(self) -> AbstractRun:
        """Returns the run's shapes, with `train`'s sharding unless that reshapes the run."""
        run = self.run
        layout = run._source.layout(run.env, run.population_shape, self.data_devices)
        sharding = layout.sharding if layout.keeps_shape else None
        return map_arrays(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), run)

    def _read_notes(self, file: SavedTree) -> tuple[CheckpointNotes, OlderTree | None, int]:
        older = file.check_like(self.run, name="the run")
        notes = CheckpointNotes.read(file)
        self._check_columns(file.path, notes)
        return notes, older, file.table.version

    def _check_columns(self, path: Path, notes: CheckpointNotes) -> None:
        extras = {x for x in notes.history if x.split(".")[0] in _FROM_OPTIONS}
        extras = {x for x in extras if x in self.extras or not is_retired(x)}
        if odd := sorted(extras ^ set(self.extras)):
            if odd[0] in extras:
                has = "has"
                lacks = "does not record"
            else:
                has = "lacks"
                lacks = "records"
            raise ValueError(
                f"The history in {path} {has} `{odd[0]}`, which this call {lacks}. Pass `evaluate` "
                "and `pbt` as before, or name another folder."
            )

    def _differences_from_format_1(
        self, path: Path, notes: CheckpointNotes, older: OlderTree
    ) -> list[Difference]:
        saved = dict(notes.start)
        given = start_of_format_1(older.like)
        if "parent" not in self.extras:  # PBT copies environments, so they are no constants.
            names = [x.removeprefix("constant.") for x in given if x.startswith("constant.")]
            saved |= _read(path, lambda file: {f"constant.{x}": file.array(x) for x in names})
        return list(differences_from_format_1(older, saved, given))

    def _check_experiment(
        self, path: Path, notes: CheckpointNotes, differences: list[Difference]
    ) -> None:
        if differences:
            raise mismatch_error(path, differences)
        if (notes.now["steps"] > self.last).any():
            raise ValueError(
                f"{path} has made {notes.now['steps'].max():,} steps, but this call ends at "
                f"{self.last.max():,}. Raise `steps`, or give each call of `train` its own folder."
            )


def _is_at(notes: CheckpointNotes, here: Notes) -> bool:
    return all(np.array_equal(x, notes.now[name]) for name, x in here.items())


def _read(path: Path, f: Callable[[SavedTree], T]) -> T:
    """Applies `f` to the open file in each process. All raise if any finds it damaged."""
    results = []
    cause = f"Another process found {path} damaged."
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
        warnings.warn(f"Resuming from {files[len(causes)].name} instead: {cause}", stacklevel=2)
    with raise_in_all("Setting damaged checkpoints aside"):
        if is_main_process():
            for path in files[: len(causes)]:
                path.replace(path.with_suffix(".damaged"))
