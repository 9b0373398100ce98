"""Summaries of a few noisy runs (Agarwal et al., 2021)."""

from collections.abc import Callable, Mapping

import jax.random as jr
import numpy as np
import numpy.typing as npt
from jaxtyping import ArrayLike, Float, Real

from ..backend._random import as_key
from ..support._arguments import as_count
from ..support._types import Count, Key

_MAX_SCORES_IN_MEMORY = 2**22
Summary = np.ndarray | np.floating


def interquartile_mean(scores: npt.ArrayLike, axis: int | None = None) -> Summary:
    """The mean of the middle half of the scores, in float64. It is NaN if any score is.

    A quarter of the scores, rounded down, is dropped at each end, as in rliable.

    Args:
        scores: An array of any shape.
        axis: The axis to summarise; by default, all scores together.
    """
    ordered = np.sort(_move_axis_last(_as_scores(scores), axis), axis=-1)
    count = ordered.shape[-1]
    with np.errstate(invalid="ignore"):
        mean = ordered[..., count // 4 : count - count // 4].mean(-1)
    # NaN sorts last, where it would be dropped as if it were the best score.
    return np.where(np.isnan(ordered[..., -1]), np.nan, mean)[()]


def bootstrap_interval(
    scores: npt.ArrayLike,
    axis: int | None = None,
    *,
    statistic: Callable[..., ArrayLike] = interquartile_mean,
    confidence: float | int = 0.95,
    resamples: Count = 10_000,
    key: Key,
) -> tuple[Summary, Summary]:
    """The percentile bootstrap interval `(low, high)` of `statistic(scores, axis)`.

    Runs are resampled, so give one score for each: the mean of its episodes. With fewer than about
    10 runs, the interval covers the truth less often than `confidence` says.

    Args:
        scores: Without `axis`, `[runs]` or `[runs, tasks]`. The runs of each task are then
            resampled separately and then pooled for the statistic: rliable's stratified bootstrap.
        axis: The axis of the runs, for one interval at each place along the other axes.
        statistic: Called as `statistic(scores, axis=-1)`, as `np.mean` and `np.median` can be.
        confidence: The share of the resampled statistics that the interval holds.
        resamples: How many to draw.
        key: For the resampling.
    """
    scores = _as_scores(scores)
    if axis is None and scores.ndim > 2:
        raise ValueError(
            f"`scores` must be [runs] or [runs, tasks], got shape {scores.shape}. Average over "
            "episodes first, or pass the `axis` of the runs."
        )

    def resampled(generator: np.random.Generator, count: int) -> ArrayLike:
        if axis is None:
            rows = generator.integers(len(scores), size=(count, *scores.shape))
            drawn = np.take_along_axis(scores[None], rows, 1).reshape(count, -1)
        else:
            runs = scores.shape[axis]
            drawn = _move_axis_last(scores, axis)[..., generator.integers(runs, size=(count, runs))]
        return statistic(drawn, axis=-1)

    return _percentile_interval(resampled, scores.size, confidence, resamples, key)


def probability_of_improvement(a: npt.ArrayLike, b: npt.ArrayLike) -> np.floating:
    """The chance that a run of `a` outscores a run of `b`, on a task drawn at random.

    A tie counts as half. Scores meet only within a task, so tasks need no common scale. It is NaN
    if any score is.

    Args:
        a: Scores `[runs, tasks]`, or `[runs]` for one task.
        b: Scores on the same tasks, of any number of runs.
    """
    a, b = _on_same_tasks(a, b)
    return _improvement(a, b, np.ones((1, *a.shape)), np.ones((1, *b.shape)))[0]


def improvement_interval(
    a: npt.ArrayLike,
    b: npt.ArrayLike,
    *,
    confidence: float | int = 0.95,
    resamples: Count = 10_000,
    key: Key,
) -> tuple[Summary, Summary]:
    """The percentile bootstrap interval `(low, high)` of `probability_of_improvement(a, b)`.

    The runs of each method on each task are resampled separately. The keywords are those of
    `bootstrap_interval`.
    """
    a, b = _on_same_tasks(a, b)

    def resampled(generator: np.random.Generator, count: int) -> np.ndarray:
        def times_drawn(runs: int, tasks: int) -> np.ndarray:
            return generator.multinomial(runs, np.full(runs, 1 / runs), (count, tasks)).swapaxes(
                1, 2
            )

        return _improvement(a, b, times_drawn(*a.shape), times_drawn(*b.shape))

    return _percentile_interval(resampled, a.size + b.size, confidence, resamples, key)


def performance_profile(
    scores: npt.ArrayLike, thresholds: npt.ArrayLike | float | int, axis: int | None = None
) -> Summary:
    """For each threshold, the share of runs that score above it. It is NaN if any score is.

    Args:
        scores: `[runs]`, or `[runs, tasks]` on a common scale.
        thresholds: A number, or an array of them, whose axes come first in the result.
        axis: The axis to summarise; by default, all scores together.
    """
    scores = _move_axis_last(_as_scores(scores), axis)
    thresholds = np.asarray(thresholds, np.float64)
    shares = np.array([(scores > x).mean(-1) for x in thresholds.flat])
    shares = shares.reshape(thresholds.shape + scores.shape[:-1])
    return np.where(np.isnan(scores).any(-1), np.nan, shares)[()]


def _improvement(
    a: Float[np.ndarray, "runs_a tasks"],
    b: Float[np.ndarray, "runs_b tasks"],
    a_counts: Real[np.ndarray, "resamples runs_a tasks"],
    b_counts: Real[np.ndarray, "resamples runs_b tasks"],
) -> Float[np.ndarray, " resamples"]:
    """The mean Mann-Whitney statistic, with each run counted so often. It forms no pairs."""
    if np.isnan(a).any() or np.isnan(b).any():
        return np.full(len(a_counts), np.nan)
    wins = np.zeros(len(a_counts))
    for task in range(a.shape[1]):
        order = np.argsort(b[:, task])
        ordered = b[order, task]
        among_lowest = np.pad(b_counts[:, order, task].cumsum(1), ((0, 0), (1, 0)))
        below = among_lowest[:, np.searchsorted(ordered, a[:, task], "left")]
        below_or_level = among_lowest[:, np.searchsorted(ordered, a[:, task], "right")]
        wins += (a_counts[:, :, task] * (below + below_or_level) / 2).sum(1)
    return wins / (a.size * len(b))


def _percentile_interval(
    resampled: Callable[[np.random.Generator, int], ArrayLike],
    size: int,
    confidence: float | int,
    resamples: Count,
    key: Key,
) -> tuple[Summary, Summary]:
    """`resampled(generator, count)` gives the statistics `[..., count]` of `size` scores each."""
    resamples = as_count(resamples, "resamples")
    if not 0 < confidence < 1:
        raise ValueError(f"`confidence` must be between 0 and 1, such as 0.95, got {confidence}.")
    generator = np.random.default_rng(np.asarray(jr.key_data(as_key(key))))
    step = max(_MAX_SCORES_IN_MEMORY // size, 1)
    counts = [min(step, resamples - done) for done in range(0, resamples, step)]
    values = np.concatenate([resampled(generator, count) for count in counts], axis=-1)
    with np.errstate(invalid="ignore"):
        low, high = np.quantile(values, [(1 - confidence) / 2, (1 + confidence) / 2], axis=-1)
    return low, high


def _on_same_tasks(a: npt.ArrayLike, b: npt.ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    a = _as_scores(a)
    b = _as_scores(b)
    if max(a.ndim, b.ndim) > 2 or a[0].size != b[0].size:
        raise ValueError(
            f"Both need scores [runs, tasks] on the same tasks, got shapes {a.shape} and {b.shape}."
        )
    return a.reshape(len(a), -1), b.reshape(len(b), -1)


def _as_scores(scores: npt.ArrayLike) -> np.ndarray:
    if isinstance(scores, Mapping):
        raise TypeError(f"`scores` is a dict of {list(scores)}: pass the array of one of those.")
    scores = np.atleast_1d(np.asarray(scores, np.float64))
    if not scores.size:
        raise ValueError(f"`scores` has shape {scores.shape}: there must be at least one.")
    return scores


def _move_axis_last(scores: np.ndarray, axis: int | None) -> np.ndarray:
    if axis is None:
        return scores.ravel()
    return np.moveaxis(scores, axis, -1)
