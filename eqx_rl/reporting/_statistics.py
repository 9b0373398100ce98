"""Summaries of a few noisy runs (Agarwal et al., 2021)."""

from collections.abc import Callable

import jax.random as jr
import numpy as np
import numpy.typing as npt
from jaxtyping import ArrayLike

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
    resamples = as_count(resamples, "resamples")
    if not 0 < confidence < 1:
        raise ValueError(f"`confidence` must be between 0 and 1, such as 0.95, got {confidence}.")
    if axis is None and scores.ndim > 2:
        raise ValueError(
            f"`scores` must be [runs] or [runs, tasks], got shape {scores.shape}. Average over "
            "episodes first, or pass the `axis` of the runs."
        )
    generator = np.random.default_rng(np.asarray(jr.key_data(as_key(key))))

    def resample(count: int) -> np.ndarray:
        if axis is None:
            rows = generator.integers(len(scores), size=(count, *scores.shape))
            return np.take_along_axis(scores[None], rows, 1).reshape(count, -1)
        runs = scores.shape[axis]
        return _move_axis_last(scores, axis)[..., generator.integers(runs, size=(count, runs))]

    step = max(_MAX_SCORES_IN_MEMORY // scores.size, 1)
    counts = [min(step, resamples - done) for done in range(0, resamples, step)]
    values = np.concatenate([statistic(resample(count), axis=-1) for count in counts], axis=-1)
    with np.errstate(invalid="ignore"):
        low, high = np.quantile(values, [(1 - confidence) / 2, (1 + confidence) / 2], axis=-1)
    return low, high


def _as_scores(scores: npt.ArrayLike) -> np.ndarray:
    scores = np.atleast_1d(np.asarray(scores, np.float64))
    if not scores.size:
        raise ValueError(f"`scores` has shape {scores.shape}: there must be at least one.")
    return scores


def _move_axis_last(scores: np.ndarray, axis: int | None) -> np.ndarray:
    if axis is None:
        return scores.ravel()
    return np.moveaxis(scores, axis, -1)
