"""A callback of `train` that sends its history to Weights & Biases."""

import warnings
from collections.abc import Mapping
from typing import Any, final

import numpy as np

from ..core._extras import import_extra
from ..core._processes import is_main_process
from ..training._callbacks import AbstractLogger
from ..training._history import History, short_columns, table


@final
class WandbLogger(AbstractLogger):
    """Logs a history to one run of Weights & Biases, by steps. It needs the extra `wandb`.

    For a population, `episode_return` is the mean over the members that have a value, and
    `member-0/episode_return` one member's. Each record is logged once: to resume the W&B run with
    a checkpoint, pass `id=` and `resume="allow"`. Of several processes, only the first logs.

    Args:
        run: What `wandb.init` returned. By default the logger starts a run of its own.
        labels: By name, one value or one for each member. They go into the run's config.
        **settings: For `wandb.init`, such as `project`, `config` and `mode="offline"`.

    Attributes:
        run: The W&B run, which `finish` or a `with` block ends; `None` in the other processes.
    """

    def __init__(
        self, run: Any = None, *, labels: Mapping[str, object] | None = None, **settings: Any
    ):
        wandb = import_extra("wandb", "wandb", "`WandbLogger`")
        if run is not None and (settings or not isinstance(run, wandb.Run)):
            raise TypeError(
                "Give `WandbLogger` either what `wandb.init` returned, or keywords for it, as in "
                '`rl.WandbLogger(project="mine")`.'
            )
        if run is None and is_main_process():
            run = wandb.init(**{"reinit": "create_new"} | settings)
        self.run: Any = run if is_main_process() else None
        self._labels = dict(labels or {})
        self._next = 0 if self.run is None else self.run.step
        self._last: dict[str, float] = {}

    def __call__(self, run: object, history: History) -> None:
        columns = table(history, self._labels)
        if self.run is None or not history.steps.size:
            return
        count = history.steps.shape[-1]
        if not self._last:
            labels = {name: columns[name][..., 0].tolist() for name in self._labels}
            self.run.config.update(labels, allow_val_change=True)
        scalars = {name: x.reshape(-1, count) for name, x in short_columns(history).items()}
        steps = scalars["steps"].max(0)
        self._check_continues(scalars, steps)
        for record in np.flatnonzero(steps >= self._next):
            self._last, self._next = _row(scalars, record), int(steps[record]) + 1
            self.run.log(dict(self._last), step=self._next - 1, commit=True)

    def _check_continues(self, scalars: dict[str, np.ndarray], steps: np.ndarray) -> None:
        """W&B's steps only rise, so the records of a run that starts again would vanish unseen."""
        if not (earlier := np.flatnonzero(steps < self._next)).size:
            return
        if _row(scalars, earlier[-1]) != self._last if self._last else not self.run.resumed:
            warnings.warn(
                "The W&B run has later steps than these records, which it ignores. Give each "
                "training run a W&B run of its own.",
                stacklevel=2,
            )

    def finish(self) -> None:
        """Ends the W&B run, and waits until its records have been written."""
        if self.run is not None:
            self.run.finish()

    def __enter__(self) -> "WandbLogger":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if self.run is not None:
            self.run.finish(exit_code=int(kind is not None))


def _row(scalars: dict[str, np.ndarray], record: int | np.integer) -> dict[str, float]:
    row = {}
    for name, column in scalars.items():
        values = {i: x for i, x in enumerate(column[:, record].astype(float).tolist()) if x == x}
        if values and name != "parent":
            row[name] = sum(values.values()) / len(values)
        if len(column) > 1 and name != "steps":
            digits = len(str(len(column) - 1))
            row |= {f"member-{i:0{digits}d}/{name}": x for i, x in values.items()}
    return row
