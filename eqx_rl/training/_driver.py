"""One call of `train`: the loop on the host, and what happens between its chunks."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any, final

import jax
import numpy as np

from ..core._counter import Counter
from ..core._processes import all_gather, any_process, is_single_process, raise_in_all, to_host
from ..core._tree import replace
from ..files._checkpoints import Checkpoints
from ..files._identity import Identity
from ..runs._engine import AbstractEngine, Engine
from ..runs._gymnasium_run import GymnasiumRun
from ..runs._host_engine import HostEngine
from ..runs._run import AbstractRun
from ..tuning._pbt import PBT
from ._callbacks import AbstractLogger, Callback, LoggingPace, asks_to_stop
from ._evaluate import mean_scores
from ._history import History, Recorder, columns_of
from ._interrupt import Interrupts
from ._progress import Progress
from ._resume import CheckpointNotes, Resumption, position
from ._span import Span, fingerprinted_arrays, fingerprints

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
        # The last iterations of warm-up. A chunk that was sized there could last minutes after.
        self._slower = np.unique((run._warmup_steps() - self._start - 1) // self._stride)
        self._resumed = self._recorded = self._saved = 0
        self._chunk, self._saved_at = 1, time.monotonic()
        self._started = self._interrupted = self._partial = False
        self._parent: np.ndarray | None = None
        self._infinities: np.ndarray | None = None  # How many each agent began with.
        self._interrupts, self._logging = Interrupts(), LoggingPace()
        self._result: tuple[AbstractRun, History] | None = None
        if np.ptp(all_gather(self._iterations, len(self._marks), self._start.size), axis=0).any():
            raise ValueError("All processes must give `train` the same run, `steps` and `records`.")

    def drive(
        self, progress: bool, warn: Callable[[History], None], label: str = "training"
    ) -> tuple[AbstractRun, History]:
        """Trains. An exception carries the run so far, also one that `warn` raises."""
        checkpoints = self._options.checkpoints
        with contextlib.ExitStack() as stack:
            stack.enter_context(checkpoints._locked() if checkpoints else contextlib.nullcontext())
            bar = Progress(self._iterations * self._stride, label, show=progress)
            stack.callback(bar.close)
            stack.enter_context(self._interrupts.listening())
            try:
                self._until_interrupted(bar)
                trained, history = self._finish()
                warn(history)
            except BaseException as error:
                if self._whole and isinstance(error, Exception):
                    self._rescue(error)
                elif self._started and is_single_process():
                    with contextlib.suppress(Exception):
                        self._call(self._loggers)
                raise
        return trained, history

    def _until_interrupted(self, bar: Progress) -> None:
        # Several processes must stop at the same point, so they put a signal off until they meet.
        try:
            with contextlib.nullcontext() if is_single_process() else self._interrupts.deferred():
                self._begin()
                self._loop(bar)
                self._save()
        except KeyboardInterrupt:
            if not self._whole:
                raise
            self._interrupted, self._interrupts.pending = True, False
            with contextlib.suppress(KeyboardInterrupt):
                self._save()
            with contextlib.suppress(KeyboardInterrupt):
                self._record_the_rest()
                self._call(self._options.callbacks if self._partial else self._loggers)

    def _rescue(self, error: Exception) -> None:
        """Saves and logs the work so far, and hands it to `error`, which nothing here may hide."""
        steps = [self._save, self._record_the_rest]
        steps += [lambda logger=logger: self._call([logger]) for logger in self._loggers]
        for step in steps if self._result is None else ():
            try:
                step()
            except Exception as later:
                if str(later) != str(error):
                    error.add_note(f"Saving the work so far failed too: {later!r}")
        trained, history = self._finish()
        vars(error).update(run=trained, history=history)
        error.add_note(_NOTE)

    def _begin(self) -> None:
        run, options, shape = self._given, self._options, self._start.shape
        extras = self._extra_columns()
        with self._interrupts.deferred():
            fingerprint = fingerprints(jax.tree.map(to_host, fingerprinted_arrays(run)), shape)
            self._notes = CheckpointNotes({"steps": self._start, "fingerprint": fingerprint})
            if options.checkpoints is not None:
                self._identity = Identity.of(run, options.pbt, options.evaluate)
                last = np.asarray(self._start + self._iterations * self._stride)
                run, self._notes = Resumption(
                    run, self._identity, self._notes.start, last, extras, options.donate
                ).resume(options.checkpoints)
                self._resumed = self._saved = self._iteration_of(run.steps)
            kind: Any = HostEngine if isinstance(run, GymnasiumRun) else Engine
            consume = options.donate or run is not self._given
            self._engine: AbstractEngine = kind(run, donate=options.donate, consume=consume)
            totals, earlier = self._engine.totals, self._notes.history
            self._recorder = Recorder(shape, totals.metrics, extras, len(self._marks), earlier)
            self._engine.totals = totals.restarted(self._notes.pending)
            self._parent = self._notes.pending.get("parent")
            if earlier and earlier["steps"].size:
                # Totals from before this call wait for its first record, if it makes one.
                self._recorded = max(self._iteration_of(earlier["steps"][..., -1]), 0)
            self._started = True

    def _extra_columns(self) -> dict[str, Any]:
        columns: dict[str, Any] = {"evaluation": float} if self._options.evaluate else {}
        if (pbt := self._options.pbt) is not None:
            columns |= {f"settings.{name}": float for name in pbt._getters()} | {"parent": np.int64}
        return columns

    def _loop(self, bar: Progress) -> None:
        with self._interrupts.deferred():
            self._engine.advance(0)
            diverged = self._notes.pending.get("diverged", False)
            self._infinities = np.where(diverged, np.nan, self._engine.infinities())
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
            bar.show(self._recorder.history())
            must_show = is_due or mark == self._iterations
            if (must_show or not self._can_wait()) and self._call(self._options.callbacks):
                return

    def _can_wait(self) -> bool:
        """Whether this record can go to the loggers with the next, since that will come soon."""
        if not self._loggers or len(self._loggers) < len(self._options.callbacks):
            return False
        return not any_process(self._logging.is_due())

    def _advance(self, mark: int) -> bool:
        """Makes one chunk towards `mark`, and says whether a checkpoint is then due."""
        checkpoints = self._options.checkpoints
        due = self._passing(checkpoints._steps, self._done) if checkpoints else self._iterations
        slower = self._slower[self._slower > self._done].min(initial=mark)
        self._chunk = 1 if self._done in self._slower else self._chunk
        count = min(self._chunk, min(int(slower), due) - self._done)
        change = self._pbt_round()
        with (
            self._interrupts.deferred()
        ):  # A round and its first chunk go together, or it would repeat.
            if change is not None:
                assert isinstance(self._engine, Engine) and self._infinities is not None
                self._parent = self._engine.change(change)
                self._infinities = np.take_along_axis(self._infinities, self._parent, -1)
            began = time.perf_counter()
            self._engine.advance(count)
        seconds, unsaved = time.perf_counter() - began, time.monotonic() - self._saved_at
        seconds, unsaved, pressed = all_gather(seconds, unsaved, self._interrupts.pending).max(0)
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
        with raise_in_all("Scoring for PBT"):
            return pbt._round(self._run(), steps, self._diverged())

    def _record(self, evaluate: Callable[[Any], Any] | None) -> None:
        """Records the iterations since the last record, if there were any."""
        if self._done <= self._recorded:
            return
        extras: dict[str, Any] = {"evaluation": np.nan} if self._options.evaluate else {}
        if evaluate is not None:
            with raise_in_all("`evaluate`"):
                scores = evaluate(self._run())
                extras["evaluation"] = mean_scores(scores, self._start.shape, "evaluate")
        with self._interrupts.deferred():
            extras |= self._pbt_columns()
            totals = self._engine.totals
            self._recorder.record(self._made, totals.sums(), self._diverged(), extras)
            self._engine.totals = totals.restarted({})
            self._recorded, self._parent = self._done, None

    def _record_the_rest(self) -> None:
        """Ends the history with what has happened since the last record, unevaluated."""
        self._partial |= self._done > self._recorded
        self._record(evaluate=None)

    def _diverged(self) -> np.ndarray:
        allowed = np.inf if self._infinities is None else self._infinities
        return np.asarray(~(self._engine.infinities() <= allowed))

    def _pbt_columns(self) -> dict[str, np.ndarray]:
        pbt, engine, shape = self._options.pbt, self._engine, self._start.shape
        if pbt is None:
            return {}
        parent = np.indices(shape)[-1] if self._parent is None else self._parent
        values = {f"settings.{name}": engine.read(get) for name, get in pbt._getters().items()}
        means = {name: x.reshape(*shape, -1).mean(-1) for name, x in values.items()}
        return means | {"parent": parent}

    def _call(self, callbacks: list[Callback]) -> bool:
        """Shows `callbacks` the run and the history so far, and says whether any asks to stop."""
        if not callbacks:
            return False
        needs_run = not all(isinstance(callback, AbstractLogger) for callback in callbacks)
        history, run = self._history(), self._run(lasting=True) if needs_run else None
        with raise_in_all("A callback"):
            answers = [callback(run, history) for callback in callbacks]
            stop = any(list(map(asks_to_stop, answers)))
        return any_process(stop)

    def _history(self) -> History:
        start, unknown = self._notes.start, np.zeros_like(self._start)
        end = unknown
        if self._whole and self._done <= self._recorded:
            end = fingerprints(self._engine.read(fingerprinted_arrays), self._start.shape)
        span = Span(start["steps"], start.get("fingerprint", unknown), end, self._partial)
        return self._recorder.history(interrupted=self._interrupted, span=span)

    def _save(self) -> None:
        """Writes a checkpoint, if there have been iterations since the last one."""
        options = self._options
        if options.checkpoints is None or self._done == self._saved or self._partial:
            return
        with self._interrupts.deferred():
            run, pending = self._run(), self._engine.totals.to_notes()
            pending |= {"diverged": self._diverged()}
            pending |= {} if self._parent is None else {"parent": self._parent}
            history = columns_of(self._recorder.history())
            notes = dataclasses.replace(
                self._notes, now=position(run), history=history, pending=pending
            )
            if (experiment := notes.experiment()) is not None:
                now = Identity.of(run, options.pbt, options.evaluate, arrays=False)
                notes = notes.of_experiment(experiment.without_state(self._identity, now))
            options.checkpoints._write(run, int(run.steps.max()), notes.to_flat())
            self._notes, self._saved, self._saved_at = notes, self._done, time.monotonic()

    def _finish(self) -> tuple[AbstractRun, History]:
        if self._result is None:
            # A signal this late has nothing left to stop.
            with contextlib.suppress(KeyboardInterrupt), self._interrupts.deferred():
                self._record_the_rest()
                history = self._history()
                self._result = self._run(last=True), history
        if self._result is None:
            raise KeyboardInterrupt
        return self._result

    def _run(self, **how: bool) -> AbstractRun:
        """The run so far. One that stops early is not owed the rest of its steps."""
        return replace(self._engine.run(**how), _asked=Counter(np.minimum(self._goal, self._made)))

    @property
    def _loggers(self) -> list[Callback]:
        return [x for x in self._options.callbacks if isinstance(x, AbstractLogger)]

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
