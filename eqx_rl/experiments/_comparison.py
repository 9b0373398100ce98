"""The results of a comparison: scores, curves, tables and figures."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, final

import jax.random as jr
import numpy as np

from ..files._save import PathLike, as_path
from ..reporting._csv import write_table
from ..reporting._plots import FigureBase, as_plain_text, new_figure, plot_curves
from ..reporting._statistics import bootstrap_interval, interquartile_mean
from ..support._extras import import_extra
from ..training._history import History

_PANELS_IN_A_ROW = 3


@final
@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare` found. Printed, it is a table of each task's interquartile means.

    Attributes:
        histories: `histories[method][task]` is a `History` `[seeds, records]`, whose `evaluation`
            is the learning curve.
    """

    histories: dict[str, dict[str, History]]

    @property
    def methods(self) -> list[str]:
        return list(self.histories)

    @property
    def tasks(self) -> list[str]:
        """In the order of the last axis of the scores."""
        return list(self.histories[self.methods[0]])

    @property
    def scores(self) -> dict[str, np.ndarray]:
        """By method, the final evaluations `[seeds, tasks]`, as rliable takes them too.

        A seed that diverged has NaN.
        """
        return {
            method: np.stack([_curves(x)[:, -1] for x in by_task.values()], axis=1)
            for method, by_task in self.histories.items()
        }

    def normalized(self, references: Mapping[str, tuple[float | int, float | int]]) -> "Comparison":
        """The same results, with all tasks' evaluations on one scale, so that they can be pooled.

        Args:
            references: By task, the returns that are to count as 0 and as 1, such as those of
                random play and of an expert.
        """
        for task in self.tasks:
            pair = np.asarray(references.get(task, ()), float)
            if pair.shape != (2,) or not np.isfinite(pair).all() or pair[0] >= pair[1]:
                raise ValueError(
                    f"`references` needs returns `(low, high)` with `low < high` for each of "
                    f"{self.tasks}, but has {references.get(task)} for {task!r}."
                )

        def scaled(history: History, low: float | int, high: float | int) -> History:
            return dataclasses.replace(history, evaluation=(_curves(history) - low) / (high - low))

        return Comparison(
            {
                method: {task: scaled(x, *references[task]) for task, x in by_task.items()}
                for method, by_task in self.histories.items()
            }
        )

    def columns(self, *, curves: bool = False) -> dict[str, list[Any]]:
        """A tidy table as a dict of lists: `method`, `task`, `seed`, `steps`, `score`, `diverged`.

        It has a row for the end of each run or, with `curves`, for each of its records.
        """
        rows = []
        for method, by_task in self.histories.items():
            for task, history in by_task.items():
                seeds, records = history.steps.shape
                first = 0 if curves else records - 1
                arrays = history.steps, _curves(history), history.diverged
                for seed in range(seeds):
                    numbers = [x[seed, first:].tolist() for x in arrays]
                    rows += [(method, task, seed, *row) for row in zip(*numbers)]
        names = "method", "task", "seed", "steps", "score", "diverged"
        return dict(zip(names, map(list, zip(*rows))))

    def to_pandas(self, *, curves: bool = False) -> Any:
        """`columns` as a `DataFrame`. It needs the extra `pandas`."""
        pandas = import_extra("pandas", "pandas", "`Comparison.to_pandas`")
        return pandas.DataFrame(self.columns(curves=curves))

    def to_csv(self, path: PathLike, *, curves: bool = False) -> None:
        """Writes `columns`. Names stay text in a spreadsheet, as those of a `CSVLogger` do."""
        write_table(as_path(path), self.columns(curves=curves))

    def plot_curves(self, *, value: str = "evaluation") -> FigureBase:
        """A panel for each task, with each method's curve as `rl.plot_curves` draws it."""
        tasks = self.tasks
        width = min(len(tasks), _PANELS_IN_A_ROW)
        height = math.ceil(len(tasks) / width)
        figure = new_figure(4.2 * width, 3.2 * height, "`Comparison.plot_curves`")
        for place, task in enumerate(tasks, start=1):
            axes = figure.add_subplot(height, width, place, title=as_plain_text(task))
            histories = {method: by_task[task] for method, by_task in self.histories.items()}
            plot_curves(histories, value=value, axes=axes)
            axes.locator_params(axis="x", nbins=4)
        return figure

    def __repr__(self) -> str:
        scores = self.scores
        columns = [["", *self.tasks]]
        for method, by_seed in scores.items():
            middles = interquartile_mean(by_seed, axis=0)
            lows, highs = bootstrap_interval(by_seed, axis=0, resamples=2_000, key=jr.key(0))
            cells = [_cell(*row) for row in np.stack([middles, lows, highs], axis=1).tolist()]
            columns.append([method, *cells])
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        seeds = len(scores[self.methods[0]])
        title = f"The interquartile mean of {seeds} seeds, and its 95% bootstrap interval:"
        return "\n".join([title, *("   ".join(row).rstrip() for row in zip(*padded))])


def _curves(history: History) -> np.ndarray:
    assert history.evaluation is not None
    return history.evaluation


def _cell(middle: float, low: float, high: float) -> str:
    if math.isnan(middle):
        return "a seed diverged"
    return f"{middle:.4g} ({low:.4g} to {high:.4g})"
