"""What `train` records."""

import dataclasses
from typing import final

import numpy as np

from ._run import Report


@final
@dataclasses.dataclass(frozen=True)
class History:
    """The course of one call of `train`, as NumPy arrays `[*members, records]`.

    Attributes:
        steps: The environment steps that the run had made in all, at each record.
        episode_return: The mean return of the training episodes that ended since the record
            before. If none did it repeats the last value, and it is NaN until the first one ends.
        episodes: How many episodes that mean is over.
        diverged: Whether the agent held a NaN, or has reported a metric that is not finite.
        metrics: By name, the mean of each scalar that the agent reported from its updates since
            the record before; NaN if it made none.
        interrupted: One boolean: whether Ctrl-C ended the call.
    """

    steps: np.ndarray
    episode_return: np.ndarray
    episodes: np.ndarray
    diverged: np.ndarray
    metrics: dict[str, np.ndarray]
    interrupted: bool = False


@final
class Recorder:
    """Builds a `History`, one record at a time."""

    def __init__(self, shape: tuple[int, ...], metrics: list[str], most: int):
        def column(dtype: type) -> np.ndarray:
            return np.zeros((*shape, most), dtype)

        self._count = 0
        self._all = History(
            steps=column(np.int64),
            episode_return=column(np.float64),
            episodes=column(np.int64),
            diverged=column(np.bool_),
            metrics={name: column(np.float64) for name in metrics},
        )

    def record(self, steps: np.ndarray, report: Report, has_nan: np.ndarray) -> None:
        """Adds a record from the report on the stretch since the last one."""
        history, i = self._all, self._count
        history.steps[..., i] = steps
        history.episodes[..., i] = report.episodes
        before = history.episode_return[..., i - 1] if i else np.nan
        history.episode_return[..., i] = _mean(report.total_return, report.episodes, before)
        history.diverged[..., i] = has_nan | history.diverged[..., i - 1]
        for name, total in report.metrics.items():
            history.metrics[name][..., i] = _mean(total, report.updates, np.nan)
            history.diverged[..., i] |= ~np.isfinite(total)
        self._count += 1

    def history(self, *, interrupted: bool = False) -> History:
        full, n = self._all, self._count
        return History(
            steps=full.steps[..., :n],
            episode_return=full.episode_return[..., :n],
            episodes=full.episodes[..., :n],
            diverged=full.diverged[..., :n],
            metrics={name: values[..., :n] for name, values in full.metrics.items()},
            interrupted=interrupted,
        )


def _mean(total: object, count: object, otherwise: object) -> np.ndarray:
    total, count = np.asarray(total, np.float64), np.asarray(count)
    return np.where(count > 0, total / np.maximum(count, 1), np.asarray(otherwise))
