"""Plots of histories and of scores. They need the extra `plot`."""

import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax.random as jr
import numpy as np
import numpy.typing as npt

from ..support._extras import import_extra
from ..support._tree import describe
from ..training._history import History, columns_of, short_columns
from ._statistics import Summary, bootstrap_interval, interquartile_mean, performance_profile

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import FigureBase
else:
    Axes = FigureBase = object

Histories = History | Mapping[Any, History]
Curve = tuple[str, np.ndarray, np.ndarray]  # A label, steps, and values `[members, records]`.
_RESAMPLES = 2_000
_MAX_LINES = 10  # Matplotlib's colours repeat after that.


def plot_curves(
    histories: Histories, *, value: str | None = None, axes: Axes | None = None
) -> FigureBase:
    """Plots learning curves: the members' interquartile mean and its 95% bootstrap interval.

    A curve has a gap where any of its members has no value.

    Args:
        histories: A `History`, or a dict of them by label. That of a sweep has a curve for each
            setting, of which the 10 that end highest are coloured and named.
        value: `"episode_return"`, `"evaluation"`, or the name of a metric, a setting, an entry
            of the info or a named evaluation. `"evaluations"` draws each of those, and
            `"evaluations.success"` that entry of the info of each. By default it is the
            evaluations, if every history has some, and otherwise the training return.
        axes: Matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The Matplotlib figure.
    """
    if isinstance(histories, Mapping):
        named = dict(histories)
    else:
        named = {"": histories}
    value = _choose_value(list(named.values()), value)
    columns = [
        (", ".join(filter(None, [str(label), name])), history, column)
        for label, history in named.items()
        for name, column in _columns(history, value).items()
    ]
    curves = [curve for column in columns for curve in _curves(*column)]
    ends = np.array([interquartile_mean(values[:, -1]) for _, _, values in curves])
    shown = np.argsort(-ends)[: max(_MAX_LINES, len(columns))]
    axes = _axes_or_new(axes, "`plot_curves`")
    lines = {}
    for i, (label, steps, values) in enumerate(curves):
        middle = interquartile_mean(values, 0)
        if i not in shown:
            axes.plot(steps, middle, color="0.8", linewidth=0.8, zorder=0)
            continue
        (line,) = axes.plot(steps, middle, marker="o" if len(steps) == 1 else None)
        axes.fill_between(steps, *_interval(values, 0), color=line.get_color(), alpha=0.2, lw=0)
        lines[line] = label
    return _add_labels(axes, lines, "environment steps per member", value)


def plot_sweep(
    history: History, setting: str, *, value: str | None = None, axes: Axes | None = None
) -> FigureBase:
    """Plots a sweep's final scores against one setting, with seeds summarised as in `plot_curves`.

    A grid has a line for each combination of the other settings, and a random draw has points.
    The axis is logarithmic if the setting is positive and spans a factor of 10 or more.

    Args:
        history: From `sweep`.
        setting: The name of the setting along the horizontal axis.
        value: As for `plot_curves`. Of several named evaluations, it draws the first.
        axes: Likewise.

    Returns:
        The Matplotlib figure.
    """
    value = _choose_value([history], value)
    if setting not in (settings := _sweep_settings(history)):
        raise ValueError(
            f"`history` must come from a `sweep` over {setting!r}, but its settings are "
            f"{list(settings)}."
        )
    x = settings.pop(setting)
    scores = next(iter(_columns(history, value).values()))[..., -1]
    labels = np.array([_label(settings, i) for i in range(len(x))])
    is_grid = len(set(labels)) < len(x) and len(set(labels)) <= _MAX_LINES
    axes = _axes_or_new(axes, "`plot_sweep`")
    lines = {}
    for label in dict.fromkeys(labels) if is_grid else [""]:
        rows = [i for i in np.argsort(x) if not is_grid or labels[i] == label]
        (line,) = axes.plot(x[rows], interquartile_mean(scores[rows], 1), "o-" if is_grid else "o")
        axes.vlines(x[rows], *_interval(scores[rows], 1), color=line.get_color(), alpha=0.5)
        lines[line] = str(label)
    if 0 < 10 * x.min() <= x.max():
        axes.set_xscale("log")
    return _add_labels(axes, lines, setting, value)


def plot_iqm(scores: Mapping[str, npt.ArrayLike], *, axes: Axes | None = None) -> FigureBase:
    """Plots each method's interquartile mean over all tasks, within its 95% bootstrap interval.

    Args:
        scores: By method, `[runs]`, or `[runs, tasks]` on a common scale.
        axes: As for `plot_curves`.

    Returns:
        The Matplotlib figure.
    """
    by_method = _finite_scores(scores)
    axes = _axes_or_new(axes, "`plot_iqm`")
    for row, x in enumerate(by_method.values()):
        axes.hlines(row, *_interval(x, None), color=f"C{row}", linewidth=10, alpha=0.6)
        axes.plot(interquartile_mean(x), row, "k|", markersize=14)
    axes.set_yticks(range(len(by_method)), list(map(as_plain_text, by_method)))
    axes.set(xlabel="interquartile mean of the scores", ylim=(len(by_method) - 0.5, -0.5))
    return axes.figure


def plot_profiles(
    scores: Mapping[str, npt.ArrayLike],
    thresholds: npt.ArrayLike | None = None,
    *,
    axes: Axes | None = None,
) -> FigureBase:
    """Plots each method's `performance_profile`, within its 95% bootstrap band.

    Args:
        scores: As for `plot_iqm`.
        thresholds: By default 101, from just below the lowest score to just above the highest.
        axes: As for `plot_curves`.

    Returns:
        The Matplotlib figure.
    """
    by_method = _finite_scores(scores)
    if thresholds is None:
        pooled = np.concatenate([x.ravel() for x in by_method.values()])
        margin = 0.02 * (np.ptp(pooled) or 1)
        thresholds = np.linspace(pooled.min() - margin, pooled.max() + margin, 101)
    levels = np.sort(np.asarray(thresholds, np.float64), axis=None)
    profile = functools.partial(performance_profile, thresholds=levels)
    axes = _axes_or_new(axes, "`plot_profiles`")
    lines = {}
    for method, x in by_method.items():
        (line,) = axes.plot(levels, profile(x))
        band = bootstrap_interval(x, statistic=profile, resamples=_RESAMPLES, key=jr.key(0))
        axes.fill_between(levels, *band, color=line.get_color(), alpha=0.2, lw=0)
        lines[line] = method
    return _add_labels(axes, lines, "score", "share of runs above it")


def _finite_scores(scores: Mapping[str, npt.ArrayLike]) -> dict[str, np.ndarray]:
    if not isinstance(scores, Mapping) or not scores:
        raise TypeError(f"`scores` must be a dict of arrays by method, got {describe(scores)}.")
    arrays = {str(method): np.asarray(x, np.float64) for method, x in scores.items()}
    for method, x in arrays.items():
        if not np.isfinite(x).all():
            raise ValueError(
                f"Some scores of {method!r} are not finite, as those of a run that diverged. Put "
                "in the score of a failure with `np.nan_to_num`."
            )
    return arrays


def _choose_value(histories: list[History], value: str | None) -> str:
    if not histories or not all(isinstance(history, History) for history in histories):
        given = next((x for x in histories if not isinstance(x, History)), {})
        raise TypeError(f"Expected a `History`, or a dict of them by label, got {describe(given)}.")
    if not all(history.steps.size for history in histories):
        raise ValueError("A history without records cannot be plotted: train for some steps.")
    if value or not all(x.evaluations or x.evaluation is not None for x in histories):
        return value or "episode_return"
    if any(history.evaluations for history in histories):
        return "evaluations"
    return "evaluation"


def _columns(history: History, value: str) -> dict[str, np.ndarray]:
    """The column of each named evaluation if `value` asks for those, and otherwise the one."""
    entry = value.removeprefix("evaluations.")
    if value == "evaluations":
        return history.evaluations or {"": _column(history, "evaluation")}
    infos = {name: history.evaluation_info.get(f"{name}.{entry}") for name in history.evaluations}
    infos = {name: x for name, x in infos.items() if x is not None}
    is_entry = infos and entry != value and entry not in history.evaluations
    return infos if is_entry else {"": _column(history, value)}


def _column(history: History, name: str) -> np.ndarray:
    columns = history.evaluation_info | history.info | history.evaluations
    columns |= columns_of(history) | short_columns(history)
    if name not in columns:
        names = list(short_columns(history))
        raise ValueError(f"The history has no {name!r}: choose from {names}.")
    return columns[name]


def _sweep_settings(history: History) -> dict[str, np.ndarray]:
    """A sweep's settings, with one value for each. Other histories have none."""
    is_sweep = history.parent is None and history.steps.ndim == 3
    if is_sweep:
        return {name: x[:, 0, 0] for name, x in history.settings.items()}
    return {}


def _label(settings: dict[str, np.ndarray], i: int) -> str:
    """Labels setting `i` with the values of the hyperparameters that vary."""
    varied = {name: x[i] for name, x in settings.items() if (x != x[0]).any()}
    return ", ".join(f"{name}={value:.4g}" for name, value in varied.items())


def _curves(label: str, history: History, values: np.ndarray) -> Iterator[Curve]:
    """Yields a curve for each setting of a sweep, or one for any other history."""
    steps = history.steps
    settings = _sweep_settings(history)
    shape = len(steps) if settings else 1, -1, steps.shape[-1]
    for i, (own_steps, own) in enumerate(zip(steps.reshape(shape), values.reshape(shape))):
        yield ", ".join(filter(None, [label, _label(settings, i)])), own_steps.mean(0), own


def _interval(scores: np.ndarray, axis: int | None) -> tuple[Summary, Summary]:
    return bootstrap_interval(scores, axis, resamples=_RESAMPLES, key=jr.key(0))


def _axes_or_new(axes: Axes | None, user: str) -> Axes:
    if axes is not None:
        return axes
    return new_figure(7, 4, user).subplots()


def new_figure(width: float | int, height: float | int, user: str) -> Any:
    figure = import_extra("matplotlib.figure", "plot", user).Figure
    return figure(figsize=(width, height), layout="constrained")


def as_plain_text(label: str) -> str:
    """Matplotlib reads `$` as maths, and hides a label that starts with `_`."""
    return label.replace("$", r"\$").replace("_", " _", label.startswith("_"))


def _add_labels(axes: Axes, lines: dict[Any, str], x: str, y: str) -> FigureBase:
    for line, label in lines.items():
        line.set_label(as_plain_text(label) or None)
    if any(lines.values()):
        axes.legend(fontsize="small")
    axes.set(xlabel=x, ylabel=y.replace("episode_return", "training return"))
    return axes.figure
