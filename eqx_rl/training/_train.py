"""The one driver."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast, final

import equinox as eqx
import jax
import numpy as np

from ..core._arguments import as_count
from ..core._counter import Counter
from ..core._population import check_population, refuse_list
from ..core._structure import check_coefficients, describe
from ..core._tracing import is_traced
from ..core._tree import replace
from ..core._types import Count
from ._engine import Engine
from ._gymnasium_run import GymnasiumRun
from ._history import History, Recorder
from ._host_engine import HostEngine
from ._interrupt import deferred_interrupt
from ._progress import Progress
from ._run import AbstractRun

Run = TypeVar("Run")
Callback = Callable[[Any, History], Any]

_CHUNK_SECONDS = 0.5


def train(
    run: Run,
    steps: Count,
    *,
    progress: bool = True,
    callbacks: Iterable[Callback] | Callback = (),
    donate: bool = False,
    records: Count = 100,
) -> tuple[Run, History]:
    """Trains one run, or a population of runs spread over all devices.

    It compiles once, whatever `steps` is, and goes in chunks of about half a second. Ctrl-C ends
    it after the chunk under way, with a warning and the run so far. If a callback or a host
    environment raises, the exception carries the run and the history so far as its attributes
    `run` and `history`.

    Args:
        run: A run, or a population of them with any number of leading axes.
        steps: Further environment steps for each member. A run remembers the total asked of it,
            so `a` and then `b` steps give the same bits as `a + b`.
        progress: Whether to show a progress bar.
        callbacks: Each is called as `callback(run, history)` after every record, and stops the
            training by returning `True`.
        donate: Whether to update `run` in place, which halves the memory needed but leaves `run`
            unusable. A run that a callback receives then lasts only for that call.
        records: How many evenly spaced records to keep, at most.

    Returns:
        The trained run and its `History`.
    """
    checked = _check_run(run)
    steps, records = as_count(steps, "steps", minimum=0), as_count(records, "records")
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    if not all(map(callable, callbacks)):
        raise TypeError(f"`callbacks` must be functions of `(run, history)`, got {callbacks}.")
    driver = _Driver(checked, steps, records)
    bar = Progress(driver.iterations * checked.steps_per_iteration, show=progress)
    try:
        try:
            driver.drive(checked, donate, bar, callbacks)
        except KeyboardInterrupt:
            if not driver.whole:
                raise
            driver.interrupted = True
        trained, history = driver.finish()
        _warn(history)
    except Exception as error:
        if driver.whole:
            trained, history = driver.finish()
            vars(error).update(run=trained, history=history)
            error.add_note("The run and history so far are this exception's `run` and `history`.")
        raise
    finally:
        bar.close()
    return cast(Run, trained), history


@final
class _Driver:
    """The state of one call of `train`."""

    def __init__(self, run: AbstractRun, steps: int, records: int):
        self._stride, self._start = run.steps_per_iteration, run.steps
        # Steps made through `run.step` were never asked of `train`, and do not count towards it.
        asked = run._asked.on_host()
        self._goal = np.where(self._start - asked < self._stride, asked, self._start) + steps
        self.iterations = max(-(-int(np.max(self._goal - self._start)) // self._stride), 0)
        records = min(records, self.iterations)
        self._marks = [self.iterations * (i + 1) // records for i in range(records)]
        self._recorded = 0
        self._started = self.interrupted = False
        self._result: tuple[AbstractRun, History] | None = None

    @property
    def whole(self) -> bool:
        """Whether there is a run to hand back."""
        return self._started and self.engine.whole

    def drive(self, run: Any, donate: bool, bar: Progress, callbacks: list[Callback]) -> None:
        with deferred_interrupt():
            kind = HostEngine if isinstance(run, GymnasiumRun) else Engine
            self.engine = kind(run, donate=donate)
            self.recorder = Recorder(run.population_shape, self.engine.metrics, len(self._marks))
            self._started = True
        self._advance(0)
        bar.compiled()
        chunk = 1
        for mark in self._marks:
            while self._done < mark:
                count, began = min(chunk, mark - self._done), time.perf_counter()
                self._advance(count)
                bar.advance(count * self._stride)
                fitting = count * _CHUNK_SECONDS / max(time.perf_counter() - began, 1e-6)
                chunk = max(1, min(int(fitting), 8 * chunk, 2**30))
            self.record()
            history = self.recorder.history()
            bar.show(history)
            run = self._run(last=False) if callbacks else None
            answers = [callback(run, history) for callback in callbacks]
            if any(map(_is_true, answers)):
                return

    def _advance(self, count: int) -> None:
        with deferred_interrupt():
            self.engine.advance(count)

    @property
    def _done(self) -> int:
        return self.engine.iterations

    @property
    def _made(self) -> np.ndarray:
        return np.asarray(self._start + self._done * self._stride)

    def record(self) -> None:
        """Records the iterations since the last record, if there were any."""
        if self._done > self._recorded:
            with deferred_interrupt():
                self.recorder.record(self._made, *self.engine.take_report())
                self._recorded = self._done

    def finish(self) -> tuple[AbstractRun, History]:
        if self._result is None:
            # A Ctrl-C this late has nothing left to stop.
            with contextlib.suppress(KeyboardInterrupt), deferred_interrupt():
                self.record()
                history = self.recorder.history(interrupted=self.interrupted)
                self._result = self._run(last=True), history
        if self._result is None:
            raise KeyboardInterrupt
        return self._result

    def _run(self, *, last: bool) -> AbstractRun:
        """The run so far. One that stops early is not owed the rest of its steps."""
        return replace(
            self.engine.run(last=last), _asked=Counter(np.minimum(self._goal, self._made))
        )


def _is_true(answer: Any) -> bool:
    is_scalar = isinstance(answer, bool) or (eqx.is_array(answer) and answer.shape == ())
    return is_scalar and np.asarray(answer).dtype == bool and bool(answer)


def _check_run(run: Any) -> AbstractRun:
    refuse_list(run, "train")
    if not isinstance(run, AbstractRun):
        raise TypeError(
            f"`train` takes a run, got {describe(run)}. Make one with `rl.OffPolicyRun` or a "
            "function of `rl.presets`."
        )
    for leaf in jax.tree.leaves(run):
        if is_traced(leaf):
            raise TypeError(
                "`train` loops on the host, so it cannot go under `jit` or `vmap`. Pass it the "
                "whole population, or transform `run.step` instead."
            )
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise ValueError("This run has been donated: go on with the one that `train` returned.")
    check_population(run, run.population_shape, "run")
    check_coefficients(run, "run")
    return run


def _warn(history: History) -> None:
    if history.interrupted:
        warnings.warn("Interrupted: returning the run as of its last whole chunk.", stacklevel=3)
    diverged = history.diverged.any(-1)
    if diverged.any():
        members = [i[0] if len(i) == 1 else tuple(i) for i in np.argwhere(diverged).tolist()]
        who = f"Members {members}" if diverged.ndim else "The run"
        warnings.warn(
            f"{who} diverged: see `history.diverged`. Try a lower learning rate or "
            "`max_grad_norm`, and `rl.check_env` on your own environment.",
            RuntimeWarning,
            stacklevel=3,
        )
