"""Building a `History` one record at a time."""

from collections.abc import Mapping
from typing import final

import numpy as np
from jaxtyping import ArrayLike

from ..runs._engine import Engine
from ._history import (
    INFO_GROUPS,
    History,
    Span,
    fingerprinted_arrays,
    fingerprints,
    from_columns,
    with_prefix,
)
from ._notes import CheckpointNotes, is_retired
from ._plan import Plan

_COLUMNS = {
    "steps": np.int64,
    "episode_return": float,
    "episodes": np.int64,
    "diverged": bool,
    "episode_length": float,
    "step_reward": float,
}


@final
class Recorder:
    """The history of a call of `train`, which goes on from that in a checkpoint's `notes`.

    Attributes:
        recorded: The iteration of the last record.
        is_partial: Whether a stop has cut that record short.
        is_interrupted: Whether a signal has stopped the call.
    """

    def __init__(
        self, plan: Plan, engine: Engine, extras: Mapping[str, type], notes: CheckpointNotes
    ):
        self._plan = plan
        self._engine = engine
        self._start = notes.start
        earlier = notes.history
        reported = [x for x in engine.totals.names if "." in x]
        reported += sorted(x for x in earlier if x.startswith(INFO_GROUPS) or is_retired(x))
        dtypes = {**_COLUMNS, **dict.fromkeys(reported, float), **extras}
        self._count = earlier["steps"].shape[-1] if earlier else 0
        shape = *plan.start.shape, self._count + len(plan.records)
        self._columns = {name: np.zeros(shape, dtype) for name, dtype in dtypes.items()}
        if earlier:
            for name, column in self._columns.items():
                column[..., : self._count] = earlier.get(
                    name, np.nan
                )  # An agent may gain a metric.
        engine.totals = engine.totals.restarted(notes.pending)
        # Totals from before this call wait for its first record, if it makes one.
        if self._count:
            self.recorded = max(plan.iteration_at(earlier["steps"][..., -1]), 0)
        else:
            self.recorded = 0
        self.is_partial = self.is_interrupted = False
        self._parent = notes.pending.get("parent")
        # How many infinities each agent may have, such as constants. NaN once it has diverged.
        diverged = notes.pending.get("diverged", False) | self._last("diverged", False)
        self._allowed = np.where(diverged, np.nan, np.inf)

    def watch_for_divergence(self, *, anew: bool = False) -> None:
        """From now on, more infinities than the agents have mean divergence."""
        counts = self._engine.infinities
        if anew:
            self._allowed = counts
        else:
            self._allowed = np.minimum(self._allowed, counts)

    def diverged(self) -> np.ndarray:
        return np.asarray(~(self._engine.infinities <= self._allowed))

    def note_parents(self, parents: np.ndarray) -> None:
        self._parent, self._allowed = parents, np.take_along_axis(self._allowed, parents, -1)

    def pending(self) -> dict[str, np.ndarray]:
        """What a checkpoint has to keep of the stretch since the last record."""
        parent = {} if self._parent is None else {"parent": self._parent}
        return self._engine.totals.to_notes() | {"diverged": self.diverged()} | parent

    def record(self, extras: Mapping[str, ArrayLike]) -> None:
        """Adds a record of the iterations since the last one."""
        engine = self._engine
        sums = self._engine.totals.sums()
        diverged = self.diverged()
        last_return = self._last("episode_return", np.nan)
        last_length = self._last("episode_length", np.nan)
        record = {
            "steps": self._plan.steps_after(engine.iterations),
            "episodes": sums["episodes"],
            "episode_return": _mean(sums["total_return"], sums["episodes"], last_return),
            "episode_length": _mean(sums["total_length"], sums["episodes"], last_length),
            "step_reward": _mean(sums["step_reward"], sums["collections"], np.nan),
            "diverged": diverged,
            **extras,
        }
        if "parent" in self._columns:
            own = np.indices(diverged.shape)[-1]
            record["parent"] = own if self._parent is None else self._parent
        for name, total in with_prefix("metrics.", sums).items():
            record[f"metrics.{name}"] = _mean(total, sums["updates"], np.nan)
        for name, (total, count) in engine.totals.info().items():
            record[f"info.{name}"] = _mean(total, count, self._last(f"info.{name}", np.nan))
        for name in self._columns.keys() - record.keys():
            if name.startswith("info."):
                record[name] = self._last(name, np.nan)
            else:
                record[name] = np.nan
        for name, value in record.items():
            if name not in self._columns:
                self._columns[name] = np.full(self._columns["steps"].shape, np.nan)
            self._columns[name][..., self._count] = value
        engine.totals = engine.totals.restarted({})
        self._allowed = np.where(diverged, np.nan, self._allowed)
        self._count = self._count + 1
        self.recorded = engine.iterations
        self._parent = None

    def _last(self, name: str, otherwise: float | bool) -> np.ndarray:
        """The last record's value. A member that was replaced has its parent's."""
        if not self._count or name not in self._columns:
            return np.full(self._plan.start.shape, otherwise)
        last = self._columns[name][..., self._count - 1]
        if self._parent is None:
            return last
        return np.take_along_axis(last, self._parent, -1)

    def columns(self) -> dict[str, np.ndarray]:
        return {name: column[..., : self._count] for name, column in self._columns.items()}

    def history(self) -> History:
        engine = self._engine
        start = self._start
        end = unknown = np.zeros_like(self._plan.start)
        if engine.is_intact and engine.iterations <= self.recorded:
            end = fingerprints(engine.read(fingerprinted_arrays), unknown.shape)
        span = Span(start["steps"], start.get("fingerprint", unknown), end, self.is_partial)
        return from_columns(self.columns(), interrupted=self.is_interrupted, span=span)


def _mean(total: np.ndarray, count: np.ndarray, otherwise: ArrayLike) -> np.ndarray:
    return np.where(count > 0, total / np.maximum(count, 1), otherwise)
