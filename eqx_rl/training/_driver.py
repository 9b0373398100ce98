"""One call of `train`: the loop on the host, and what happens between its chunks."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, final

import equinox as eqx
import numpy as np

from ..core._counter import Counter
from ..core._processes import from_each, in_any, is_alone, together
from ..core._tree import replace
from ._checkpoints import Checkpoints
from ._engine import AbstractEngine, Engine
from ._evaluate import mean_scores
from ._gymnasium_run import GymnasiumRun
from ._history import History, Recorder, columns_of
from ._host_engine import HostEngine
from ._interrupt import deferred_interrupt
from ._pbt import PBT
from ._progress import Progress
from ._resume import Course, position, resume, sums_of
from ._run import AbstractRun

Callback: TypeAlias = Callable[[Any, History], Any]
_NOTE = "The run and history so far are this exception's `run` and `history`."


@final
@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords of `train`, checked."""

    records: int
    donate: bool
    callbacks: list[Callback]
    evaluate: Callable[[Any], Any] | None
    checkpoints: Checkpoints | None
    pbt: PBT | None


@final
class Driver:
    """The state of one call of `train`. It counts iterations from the run that was given."""

    def __init__(self, run: AbstractRun, steps: int, options: Options):
        self._given, self._options = run, options
        self._stride, self._start = run.steps_per_iteration, run.steps
        # Steps made through `run.step` were never asked of `train`, and do not count towards it.
        asked = run._asked.on_host()
        self._goal = np.where(self._start - asked < self._stride, asked, self._start) + steps
        self._iterations = max(-(-int(np.max(self._goal - self._start)) // self._stride), 0)
        records = min(options.records, self._iterations)
        marks = {self._iterations * (i + 1) // records for i in range(records)}
        self._marks = sorted(marks.union(self._rounds()))
        self._resumed = self._recorded = self._saved = 0
        self._chunk, self._saved_at = 1, time.monotonic()
        self._started = self._interrupted = False
        self._course, self._parent = Course({}), None
        self._pressed: list[bool] = []
        self._result: tuple[AbstractRun, History] | None = None
        if np.ptp(from_each(self._iterations, len(self._marks), self._start.size), axis=0).any():
            raise ValueError("All processes must give `train` the same run, `steps` and `records`.")

    def drive(
        self, progress: bool, warn: Callable[[History], None], label: str = "training"
    ) -> tuple[AbstractRun, History]:
        """Trains. An exception carries the run so far, also one that `warn` raises."""
        bar = Progress(self._iterations * self._stride, label, show=progress)
        try:
            self._until_interrupted(bar)
            trained, history = self._finish()
            warn(history)
        except Exception as error:
            if self._whole:
                trained, history = self._finish()
                vars(error).update(run=trained, history=history)
                error.add_note(_NOTE)
            raise
        finally:
            bar.close()
        return trained, history

    def _until_interrupted(self, bar: Progress) -> None:
        # Several processes must stop at the same point, so they put Ctrl-C off until they meet.
        interrupts = contextlib.nullcontext([]) if is_alone() else deferred_interrupt()
        try:
            with interrupts as self._pressed:
                self._begin()
                self._loop(bar)
                self._save()
        except KeyboardInterrupt:
            if not self._whole:
                raise
            self._interrupted = True
            with contextlib.suppress(KeyboardInterrupt):
                self._save()

    def _begin(self) -> None:
        run, options = self._given, self._options
        extras = self._extra_columns()
        with deferred_interrupt():
            if options.checkpoints is not None:
                last = self._start + self._iterations * self._stride
                run, self._course = resume(
                    options.checkpoints, run, np.asarray(last), extras, donate=options.donate
                )
                self._resumed = self._saved = self._iteration_of(run.steps)
            kind: Any = HostEngine if isinstance(run, GymnasiumRun) else Engine
            consume = options.donate or run is not self._given
            self._engine: AbstractEngine = kind(run, donate=options.donate, consume=consume)
            metrics, earlier = self._engine.metrics, self._course.history
            self._recorder = Recorder(self._start.shape, metrics, extras, len(self._marks), earlier)
            self._parent = self._course.pending.get("parent")
            if earlier:
                self._engine.restart_report(self._course.report(self._engine.report()[0]))
                if earlier["steps"].size:
                    self._recorded = self._iteration_of(earlier["steps"][..., -1])
            self._started = True

    def _extra_columns(self) -> dict[str, Any]:
        columns: dict[str, Any] = {"evaluation": float} if self._options.evaluate else {}
        if (pbt := self._options.pbt) is not None:
            columns |= {f"settings.{name}": float for name in pbt._getters()} | {"parent": np.int64}
        return columns

    def _loop(self, bar: Progress) -> None:
        with deferred_interrupt():
            self._engine.advance(0)
        bar.compiled(self._done * self._stride)
        self._saved_at, is_due = time.monotonic(), False
        # A run that resumes at a record shows it to the callbacks, which may not have seen it.
        for mark in (mark for mark in self._marks if mark >= self._resumed):
            while self._done < mark:
                is_due = self._advance(mark)
                bar.reach(self._done * self._stride)
                if is_due and self._done < mark:
                    self._save()
            self._record(evaluate=self._options.evaluate)
            if is_due:  # After the record, so that resuming need not evaluate again.
                self._save()
            history = self._recorder.history()
            bar.show(history)
            if self._should_stop(history):
                return

    def _advance(self, mark: int) -> bool:
        """Makes one chunk towards `mark`, and says whether a checkpoint is then due."""
        checkpoints = self._options.checkpoints
        due = self._passing(checkpoints._steps, self._done) if checkpoints else self._iterations
        count = min(self._chunk, mark - self._done, due - self._done)
        change = self._pbt_round()
        with deferred_interrupt():  # A round and its first chunk go together, or it would repeat.
            if change is not None:
                assert isinstance(self._engine, Engine)
                self._parent = self._engine.change(change)
            began = time.perf_counter()
            self._engine.advance(count)
        seconds, unsaved = time.perf_counter() - began, time.monotonic() - self._saved_at
        seconds, unsaved, pressed = from_each(seconds, unsaved, len(self._pressed)).max(0)
        if pressed:
            raise KeyboardInterrupt
        fitting = count * self._engine.chunk_seconds / max(seconds, 1e-6)
        self._chunk = max(1, min(int(fitting), 8 * self._chunk, 2**30))
        return bool(checkpoints and (self._done == due or unsaved >= checkpoints._seconds))

    def _passing(self, period: int | None, after: int) -> int:
        """The next iteration at whose end the steps have passed a multiple of `period`."""
        if period is None:
            return self._iterations
        start = int(self._start.max())
        multiple = ((start + after * self._stride) // period + 1) * period
        return -((start - multiple) // self._stride)

    def _rounds(self) -> Iterator[int]:
        """The iterations after which there is a round of PBT. One at the end is the next call's."""
        pbt, at = self._options.pbt, 0
        while pbt is not None and (at := self._passing(pbt.every_steps, at)) < self._iterations:
            yield at

    def _pbt_round(self) -> Callable[..., Any] | None:
        pbt, steps = self._options.pbt, int(self._made.max())
        if pbt is None or not steps or self._passing(pbt.every_steps, self._done - 1) != self._done:
            return None
        with together("Scoring for PBT"):
            return pbt._round(self._run(), steps)

    def _record(self, evaluate: Callable[[Any], Any] | None) -> None:
        """Records the iterations since the last record, if there were any."""
        if self._done <= self._recorded:
            return
        extras: dict[str, Any] = {"evaluation": np.nan} if self._options.evaluate else {}
        if evaluate is not None:
            with together("`evaluate`"):
                scores = evaluate(self._run())
                extras["evaluation"] = mean_scores(scores, self._start.shape, "evaluate")
        with deferred_interrupt():
            extras |= self._pbt_columns()
            self._recorder.record(self._made, *self._engine.report(), extras)
            self._engine.restart_report()
            self._recorded, self._parent = self._done, None

    def _pbt_columns(self) -> dict[str, np.ndarray]:
        pbt, engine, shape = self._options.pbt, self._engine, self._start.shape
        if pbt is None:
            return {}
        assert isinstance(engine, Engine)
        parent = np.indices(shape)[-1] if self._parent is None else self._parent
        values = {f"settings.{name}": engine.read(get) for name, get in pbt._getters().items()}
        means = {name: x.reshape(*shape, -1).mean(-1) for name, x in values.items()}
        return means | {"parent": parent}

    def _should_stop(self, history: History) -> bool:
        if not self._options.callbacks:
            return False
        run = self._run(lasting=True)
        with together("A callback"):
            answers = [callback(run, history) for callback in self._options.callbacks]
        return in_any(any(map(_is_true, answers)))

    def _save(self) -> None:
        """Writes a checkpoint, if there have been iterations since the last one."""
        if self._options.checkpoints is None or self._done == self._saved:
            return
        with deferred_interrupt():
            run, pending = self._run(), sums_of(self._engine.report()[0])
            pending |= {} if self._parent is None else {"parent": self._parent}
            history = columns_of(self._recorder.history())
            course = Course(self._course.start, position(run), history, pending)
            self._options.checkpoints._write(run, course.to_notes())
            self._saved, self._saved_at = self._done, time.monotonic()

    def _finish(self) -> tuple[AbstractRun, History]:
        if self._result is None:
            # A Ctrl-C this late has nothing left to stop.
            with contextlib.suppress(KeyboardInterrupt), deferred_interrupt():
                self._record(evaluate=None)
                history = self._recorder.history(interrupted=self._interrupted)
                self._result = self._run(last=True), history
        if self._result is None:
            raise KeyboardInterrupt
        return self._result

    def _run(self, **how: bool) -> AbstractRun:
        """The run so far. One that stops early is not owed the rest of its steps."""
        return replace(self._engine.run(**how), _asked=Counter(np.minimum(self._goal, self._made)))

    @property
    def _whole(self) -> bool:
        """Whether there is a run to hand back."""
        return self._started and self._engine.whole

    @property
    def _done(self) -> int:
        return self._resumed + self._engine.iterations

    @property
    def _made(self) -> np.ndarray:
        return np.asarray(self._start + self._done * self._stride)

    def _iteration_of(self, steps: np.ndarray) -> int:
        return int(np.max(steps - self._start)) // self._stride


def _is_true(answer: Any) -> bool:
    is_scalar = isinstance(answer, bool) or (eqx.is_array(answer) and answer.shape == ())
    return is_scalar and np.asarray(answer).dtype == bool and bool(answer)
