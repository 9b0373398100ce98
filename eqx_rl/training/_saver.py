"""The checkpoints of one call of `train`."""

import dataclasses
import time
from typing import final

import jax
import numpy as np

from ..backend._processes import to_host
from ..files._identity import Identity
from ..files._migrations import FIRST_RELEASE
from ..runs._run import AbstractRun
from ._history import fingerprinted_arrays, fingerprints
from ._notes import CheckpointNotes
from ._options import Options
from ._plan import Plan
from ._recorder import Recorder
from ._resume import Resumption, steps_and_key


@final
class Saver:
    """Resumes from the newest checkpoint, and writes the next ones. Without any it does nothing.

    Attributes:
        notes: What the newest checkpoint holds beside its run.
        changed_at: The last iteration at which a callback changed the run. A checkpoint notes it,
            so that a resumed call does not make that change twice.
    """

    def __init__(self, run: AbstractRun, plan: Plan, options: Options):
        self._plan = plan
        self._options = options
        arrays = jax.tree.map(to_host, fingerprinted_arrays(run))
        start = {"steps": plan.start, "fingerprint": fingerprints(arrays, plan.start.shape)}
        self.notes = CheckpointNotes(start)
        self.changed_at = None
        self._saved = (0, None)
        self.saved_at = time.monotonic()

    def resume(self, run: AbstractRun) -> AbstractRun:
        options = self._options
        plan = self._plan
        if options.checkpoints is None:
            return run
        resumption = Resumption(run, self.notes.start, plan, options)
        self._identity = resumption.identity
        run, self.notes = resumption.resume(options.checkpoints)
        iteration = plan.iteration_at(run.steps)
        if "changed" in self.notes.pending:
            self.changed_at = iteration
        else:
            self.changed_at = None
        self._saved = iteration, self.changed_at
        return run

    @property
    def began_in_older_release(self) -> bool:
        return self.notes.built_by == FIRST_RELEASE

    def next_due(self, done: int) -> int:
        """The next iteration that must end a chunk, for a checkpoint by steps."""
        checkpoints = self._options.checkpoints
        return self._plan.next_multiple(checkpoints and checkpoints._steps, done)

    def is_due(self, by_steps: bool, unsaved_seconds: float) -> bool:
        checkpoints = self._options.checkpoints
        return bool(checkpoints and (by_steps or unsaved_seconds >= checkpoints._seconds))

    def is_behind(self, done: int) -> bool:
        return self._options.checkpoints is not None and self._saved != (done, self.changed_at)

    def save(self, run: AbstractRun, done: int, recorder: Recorder) -> None:
        options = self._options
        changed = {"changed": np.array(True)}
        pending = recorder.pending() | (changed if self.changed_at == done else {})
        now = steps_and_key(run)
        history = recorder.columns()
        notes = dataclasses.replace(self.notes, now=now, history=history, pending=pending)
        if (experiment := notes.experiment()) is not None:
            now = Identity.of(run, options.pbt, options.evaluate, arrays=False)
            notes = notes.with_identity(experiment.without_state(self._identity, now))
        assert options.checkpoints is not None
        options.checkpoints._write(run, int(run.steps.max()), notes)
        self.notes = notes
        self._saved = (done, self.changed_at)
        self.saved_at = time.monotonic()
