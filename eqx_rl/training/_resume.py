"""What a checkpoint holds beside its run, and how a call of `train` picks up from one."""

import dataclasses
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any, final

import equinox as eqx
import jax
import numpy as np

from ..core._processes import in_any, is_first, to_host, together
from ..core._tree import map_arrays
from ._checkpoints import Checkpoints, Notes
from ._devices import Layout
from ._files import opened
from ._history import under
from ._names import outline
from ._run import AbstractRun, Report
from ._tensors import DamagedFileError


def identity(run: AbstractRun) -> Notes:
    """What tells one experiment from another, on any machine.

    That is each member's steps, its key and other single numbers, and the mean magnitude of each
    array of its agent. A checksum would change with the rounding of the initial weights.
    """
    shape, found = run.population_shape, {"steps": run.steps}
    for name, leaf in outline(run).leaves.items():
        if eqx.is_array(leaf) and leaf.shape == shape:
            found[name] = to_host(leaf).copy()
    for name, leaf in outline(run.agent).leaves.items():
        if eqx.is_inexact_array(leaf) and leaf.shape != shape and leaf.size:
            magnitudes = np.abs(to_host(leaf)).reshape(*shape, -1)
            found[f"magnitude.agent.{name}"] = np.asarray(magnitudes.mean(-1, np.float64))
    return found


@final
@dataclasses.dataclass(frozen=True)
class Course:
    """How a run came to be where a checkpoint has it. Files name these fields, so they stay.

    Attributes:
        start: The `identity` of the run with which the folder began.
        now: The steps and the key of the run in the checkpoint.
        history: The columns of its history.
        pending: The sums of the report since the last record, and under PBT the `parent`s.
    """

    start: Notes
    now: Notes = dataclasses.field(default_factory=dict)
    history: Notes = dataclasses.field(default_factory=dict)
    pending: Notes = dataclasses.field(default_factory=dict)

    @staticmethod
    def from_notes(notes: Notes) -> "Course":
        return Course(*(under(f"{field.name}.", notes) for field in dataclasses.fields(Course)))

    def to_notes(self) -> Notes:
        return {f"{part}.{name}": x for part in vars(self) for name, x in vars(self)[part].items()}

    def report(self, empty: Report) -> Report:
        sums = [self.pending.get(name, nothing) for name, nothing in sums_of(empty).items()]
        return jax.tree.structure(empty).unflatten(sums)


def sums_of(report: Report) -> Notes:
    return {name: np.asarray(total) for name, total in outline(report).leaves.items()}


def position(run: Any) -> Notes:
    """The steps and the key of a run, which no other run or moment shares."""
    return {"steps": run.steps, "key": to_host(run._key).copy()}


def resume(
    checkpoints: Checkpoints, run: Any, last: np.ndarray, extras: Collection[str], *, donate: bool
) -> tuple[AbstractRun, Course]:
    """The newest whole checkpoint of a call that trains `run` up to the steps `last`.

    That is `run` itself if the folder is empty, or if `run` is where the checkpoint ends. `extras`
    are the columns that the call adds to its history.
    """
    call = _Call(run, identity(run), position(run), last, set(extras))
    files, causes = checkpoints._prepare(), []
    for path in files:
        cause = ""
        with together("Resuming"):
            try:
                found = call.read(path, donate=donate)
            except DamagedFileError as error:
                found, cause = None, str(error)
        if not in_any(found is None) and found is not None:  # Each reads only its own part.
            _set_aside(files, causes)
            resumed, course = found
            return call.trade_for(path) if resumed is None else resumed, course
        causes.append(cause or f"Another process found {path} damaged.")
    if files:
        raise ValueError(
            f"No checkpoint in {checkpoints.folder} is whole: delete them to start again. "
            + causes[0]
        )
    return run, Course(call.identity)


def _set_aside(files: list[Path], causes: list[str]) -> None:
    """Renames the first of `files`, for their `causes`, so that they do not count as kept."""
    for cause in causes:
        warnings.warn(f"Resuming from {files[len(causes)].name} instead: {cause}", stacklevel=6)
    with together("Setting damaged checkpoints aside"):
        for path in files[: len(causes)] if is_first() else ():
            path.replace(path.with_suffix(".damaged"))


@final
@dataclasses.dataclass(frozen=True)
class _Call:
    """What a checkpoint is checked against. Its methods are not collective, so they may raise."""

    run: AbstractRun
    identity: Notes
    position: Notes
    last: np.ndarray
    extras: set[str]

    def read(self, path: Path, *, donate: bool) -> tuple[AbstractRun | None, Course]:
        """With `donate` the file is only checked, since both runs may not fit in memory."""
        with opened(path) as file:
            file.check_like(outline(self.run), name="the run")
            course = Course.from_notes(file.notes())
            self._check_columns(path, course)
            if all(np.array_equal(x, course.now[name]) for name, x in self.position.items()):
                return self.run, course
            self._check_start(path, course)
            self._check_steps(path, course)
            if not donate:
                return file.load(self._like()), course
            file.check_data()
            return None, course

    def trade_for(self, path: Path) -> AbstractRun:
        like = self._like()
        for leaf in jax.tree.leaves(self.run):
            if isinstance(leaf, jax.Array) and not leaf.is_deleted():
                leaf.delete()
        with together("Resuming"), opened(path) as file:
            return file.load(like)

    def _like(self) -> AbstractRun:
        """The run's shapes, with the sharding that `train` will give it if that has them too."""
        layout = Layout.of(self.run.population_shape)
        sharding = layout.sharding if layout.padded_shape == layout.shape else None
        return map_arrays(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), self.run
        )

    def _check_columns(self, path: Path, course: Course) -> None:
        if not course.history:
            raise ValueError(
                f"{path} was written by `rl.save`, so it has no history to resume. Move it away, "
                "and train the run that `rl.load` reads from it."
            )
        extras = {x for x in course.history if x.startswith(("evaluation", "parent", "settings."))}
        if odd := sorted(extras ^ self.extras):
            has, lacks = ("has", "does not record") if odd[0] in extras else ("lacks", "records")
            raise ValueError(
                f"The history in {path} {has} `{odd[0]}`, which this call {lacks}. Pass `evaluate` "
                "and `pbt` as before, or name another folder."
            )

    def _check_start(self, path: Path, course: Course) -> None:
        for name, given in self.identity.items():
            saved = course.start.get(name, given)
            tolerance = 1e-4 if given.dtype.kind == "f" else 0
            differs = ~np.isclose(given, saved, tolerance, 0, equal_nan=True)
            if differs.any():
                raise ValueError(
                    f"{path} is from another experiment: at its start `{name}` was "
                    f"{saved[differs][0]!s}, but this run has {given[differs][0]!s}. Build the run "
                    "as before to resume, or give this call of `train` a folder of its own."
                )

    def _check_steps(self, path: Path, course: Course) -> None:
        if (course.now["steps"] > self.last).any():
            raise ValueError(
                f"{path} has made {course.now['steps'].max():,} steps, but this call ends at "
                f"{self.last.max():,}. Raise `steps`, or give each call of `train` its own folder."
            )
