"""One call of `train`: the loop on the host, and what happens between its chunks."""

import bisect
import contextlib
import time
from collections.abc import Callable
from typing import final

import numpy as np

from ..backend._processes import all_gather, any_process, is_single_process, raise_in_all
from ..core._sums import Counter
from ..runs._engine import Engine
from ..runs._run import AbstractRun
from ..support._tree import replace
from ..support._types import Tree
from ._buffer_checks import check_collected, check_recorded_goals
from ._callbacks import AbstractLogger, Callback, LoggingPace, call_each
from ._checks import check_changed
from ._evaluate import evaluation_columns
from ._history import History, from_columns
from ._interrupt import Interrupts
from ._options import Options
from ._plan import ChunkSize, Plan
from ._progress import Progress
from ._rate_check import check_rate_lasts
from ._recorder import Recorder
from ._saver import Saver

_NOTE = "The run and history so far are this exception's `run` and `history`."


def drive(run: AbstractRun, steps: int, options: Options) -> tuple[AbstractRun, History]:
    """Trains. An exception carries the run so far."""
    plan = Plan.of(run, steps, options.records, options.pbt and options.pbt.every_steps)
    checkpoints = options.checkpoints
    interrupts = Interrupts()
    with contextlib.ExitStack() as stack:
        stack.enter_context(checkpoints._locked() if checkpoints else contextlib.nullcontext())
        bar = Progress(plan.iterations * plan.stride, options.progress)
        stack.callback(bar.close)
        stack.enter_context(interrupts.listening())
        starting = stack.enter_context(contextlib.ExitStack())
        starting.enter_context(interrupts.deferred())
        return _Driver(run, plan, options, interrupts).train(starting, bar)


@final
class _Driver:
    """The engine holds the run, the recorder its history, and the saver its checkpoints."""

    def __init__(self, run: AbstractRun, plan: Plan, options: Options, interrupts: Interrupts):
        self._plan = plan
        self._options = options
        self._interrupts = interrupts
        self._saver = Saver(run, plan, options)
        resumed = self._saver.resume(run)
        # What an earlier release began must go on, though today it would be refused.
        self._checks_run = not self._saver.began_in_older_release
        if self._checks_run:
            check_rate_lasts(resumed, plan.iterations - plan.iteration_at(resumed.steps))
            check_recorded_goals(resumed)
        consume = options.donate or resumed is not run
        done = plan.iteration_at(resumed.steps)
        self._engine = Engine(
            resumed, donate=options.donate, consume=consume, data_devices=options.data_devices
        )
        self._engine.iterations = done
        self._recorder = Recorder(plan, self._engine, options.extra_columns, self._saver.notes)

    def train(self, starting: contextlib.ExitStack, bar: Progress) -> tuple[AbstractRun, History]:
        """`starting` puts signals off until there is a compiled run to hand back."""
        result = None
        try:
            self._until_interrupted(starting, bar)
            result = self._finish()
        except BaseException as error:
            if self._engine.is_intact and not isinstance(error, KeyboardInterrupt):
                run, history = result or self._rescue(error)
                _attach(error, run, history)
            elif is_single_process():  # The run is lost, but its last records can be logged.
                with contextlib.suppress(Exception):
                    self._call(self._loggers)
            raise
        if self._recorder.is_interrupted or self._interrupts.received is not None:
            # Returning would let the script go on, with a run that lacks steps.
            raise _attach(KeyboardInterrupt(), *result)
        return result

    def _until_interrupted(self, starting: contextlib.ExitStack, bar: Progress) -> None:
        try:
            with starting:
                self._engine.advance(0)
                self._recorder.watch_for_divergence()
                if is_single_process():  # Several processes put a signal off until they next meet.
                    starting.close()
                self._loop(bar)
                self._save()
        except KeyboardInterrupt:
            if not self._engine.is_intact:
                raise
            self._recorder.is_interrupted = True
            self._interrupts.pending = False
            with contextlib.suppress(KeyboardInterrupt):
                self._save()
            with contextlib.suppress(KeyboardInterrupt):
                self._record_the_rest()
                self._call(self._options.callbacks if self._recorder.is_partial else self._loggers)

    def _rescue(self, error: BaseException) -> tuple[AbstractRun, History]:
        """Saves and logs the work so far. A further error here must not hide `error`."""
        steps = [self._save, self._record_the_rest]
        steps += [lambda logger=logger: self._call([logger]) for logger in self._loggers]
        for step in steps:
            try:
                step()
            except Exception as later:
                if str(later) != str(error):
                    error.add_note(f"Saving the work so far failed too: {later!r}")
        return self._finish()

    def _loop(self, bar: Progress) -> None:
        plan = self._plan
        callbacks = self._options.callbacks
        resumed = self._done
        size = ChunkSize(plan.warmup_ends)
        logging = LoggingPace()
        is_due = False
        only_loggers = bool(callbacks) and len(self._loggers) == len(callbacks)
        bar.compiled(resumed * plan.stride)
        self._saver.saved_at = time.monotonic()
        most = self._records_in_a_chunk()
        # A run that resumes at a record shows it to the callbacks, which may not have seen it.
        at = bisect.bisect_left(plan.records, resumed)
        while marks := plan.records[at : at + most]:
            while self._done < marks[0]:
                is_due = self._advance(marks, size)
                bar.reach(self._done * plan.stride)
                if self._checks_run:
                    check_collected(self._engine)
                if is_due and self._done < marks[0]:
                    self._save()
            at = bisect.bisect_right(plan.records, self._done)
            self._record(evaluate=True)
            if is_due:  # After the record, so that resuming need not evaluate again.
                self._save()
            bar.show(from_columns(self._recorder.columns()))
            # Loggers are given records that come in quick succession together.
            can_wait = only_loggers and not is_due and self._done < plan.iterations
            if (not can_wait or any_process(logging.is_due())) and self._call(callbacks):
                return

    def _records_in_a_chunk(self) -> int:
        """Several can be made inside one compiled call, unless something needs the run at each."""
        options = self._options
        engine = self._engine
        saves_often = options.checkpoints and options.checkpoints._seconds < engine.chunk_seconds
        looks = options.evaluate or options.pbt or len(self._loggers) < len(options.callbacks)
        return 1 if saves_often or looks else engine.most_records

    def _advance(self, marks: list[int], size: ChunkSize) -> bool:
        """Makes a chunk towards the first mark, or to a later one. Says if a checkpoint is due."""
        due = self._saver.next_due(self._done)
        done = self._done
        end = done + size.next(done, min(marks[-1], due))
        evolve = self._pbt_round()
        ends = [mark for mark in marks if mark <= end] or [end]
        # A signal between a round and its first chunk would make a resumed run repeat the round.
        with self._interrupts.deferred():
            if evolve is not None:
                self._recorder.note_parents(self._engine.evolve(evolve))
            began = time.perf_counter()
            counts = np.diff([done, *ends]).tolist()
            self._engine.advance_through(counts, lambda: self._recorder.record({}))
        seconds = time.perf_counter() - began
        unsaved = time.monotonic() - self._saver.saved_at
        seconds, unsaved, is_stopped = all_gather(seconds, unsaved, self._interrupts.pending).max(0)
        if is_stopped:
            raise KeyboardInterrupt
        size.adapt(ends[-1] - done, seconds, self._engine.chunk_seconds)
        return self._saver.is_due(self._done == due, unsaved)

    def _pbt_round(self) -> Callable[..., Tree] | None:
        """A round that falls on the end of a call is the next call's."""
        pbt = self._options.pbt
        plan = self._plan
        done = self._done
        steps = int(plan.steps_after(done).max())
        if pbt is None or not steps or plan.next_multiple(pbt.every_steps, done - 1) != done:
            return None
        with raise_in_all("Scoring for PBT"):
            return pbt._round(self._run(), steps, self._recorder.diverged())

    def _record(self, *, evaluate: bool) -> None:
        """Records the iterations since the last record, if there were any."""
        if self._done <= self._recorder.recorded:
            return
        pbt = self._options.pbt
        shape = self._plan.start.shape
        evaluations = self._options.evaluations
        extras: dict[str, Tree] = dict.fromkeys(evaluations, np.nan)
        if evaluate:
            for column, f in evaluations.items():
                with raise_in_all("`evaluate`"):
                    extras |= evaluation_columns(column, f(self._run()), shape)
        with self._interrupts.deferred():
            if pbt:
                for name, get in pbt._getters().items():
                    extras[f"settings.{name}"] = self._engine.read(get).reshape(*shape, -1).mean(-1)
            self._recorder.record(extras)

    def _record_the_rest(self) -> None:
        """Ends the history with what has happened since the last record, unevaluated."""
        self._recorder.is_partial |= self._done > self._recorder.recorded
        self._record(evaluate=False)

    def _call(self, callbacks: list[Callback]) -> bool:
        """Shows `callbacks` the run and the history so far, and says whether any asks to stop."""
        if not callbacks:
            return False
        needs_run = not all(isinstance(callback, AbstractLogger) for callback in callbacks)
        history = self._recorder.history()
        shown = self._run(keep_usable=True) if needs_run else None
        with raise_in_all("A callback"):
            run, stop = call_each(callbacks, shown, history)
            # A resumed run must get each change once: it never has a partial record.
            may_change = not self._recorder.is_partial and self._saver.changed_at != self._done
            if is_changed := may_change and shown is not None and run is not shown:
                run = check_changed(run, shown, must_match=self._options.checkpoints is not None)
        if is_changed:
            with self._interrupts.deferred():
                self._engine.replace(run)
                del run, shown  # While they refer to the buffer, the engine would copy it.
                self._saver.changed_at = self._done
                self._engine.advance(0)
                self._recorder.watch_for_divergence(anew=True)
        return any_process(stop)

    def _save(self) -> None:
        """Writes a checkpoint, unless the last one holds this very run."""
        if self._saver.is_behind(self._done) and not self._recorder.is_partial:
            with self._interrupts.deferred():
                self._saver.save(self._run(), self._done, self._recorder)

    def _finish(self) -> tuple[AbstractRun, History]:
        result = None
        # A signal this late has no training left to stop. The caller raises for it.
        with contextlib.suppress(KeyboardInterrupt), self._interrupts.deferred():
            self._record_the_rest()
            history = self._recorder.history()
            result = self._run(final=True), history
        if result is None:
            raise KeyboardInterrupt
        return result

    def _run(self, **how: bool) -> AbstractRun:
        """The run so far. If it stops early, a later call does not make up the missing steps."""
        requested = np.minimum(self._plan.goal, self._plan.steps_after(self._done))
        return replace(self._engine.run(**how), _steps_requested=Counter(requested))

    @property
    def _loggers(self) -> list[Callback]:
        return [x for x in self._options.callbacks if isinstance(x, AbstractLogger)]

    @property
    def _done(self) -> int:
        return self._engine.iterations


def _attach(error: BaseException, run: AbstractRun, history: History) -> BaseException:
    vars(error).update(run=run, history=history)
    error.add_note(_NOTE)
    return error
