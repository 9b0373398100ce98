"""A callback of `train` that sends its history to Weights & Biases."""

import hashlib
import json
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, final

import numpy as np

from ..backend._processes import is_main_process
from ..support._extras import import_extra
from ..training._callbacks import AbstractLogger
from ..training._history import History, short_columns, span_of, table


@final
class WandbLogger(AbstractLogger):
    """Logs a history to one run of Weights & Biases, by steps. It needs the extra `wandb`.

    For a population, `episode_return` is the mean over the members that have a value, and
    `member-0/episode_return` one member's. Each record is logged once: to resume the W&B run with
    a checkpoint, pass `id=` and `resume="allow"`. For another training run, the logger starts a new
    W&B run; if it was given one, it refuses. Of several processes, only the first logs.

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
        self._labels = dict(labels or {})
        self._settings = settings if run is None else None
        self.run: Any = None
        if is_main_process():
            self._attach(run or wandb.init(**{"reinit": "create_new"} | settings))

    def _attach(self, run: Any) -> None:
        self.run = run
        self._has_labels = False
        self._logged: dict[int, str | None] = {}  # By steps, a digest; `None` for a partial record.
        # Offline, W&B forgets what a run of this id has logged. A ledger beside its runs does not.
        if run.offline:
            self._ledger = Path(run.dir).parent.parent / f".{run.id}.ledger"
        else:
            self._ledger = None
        if self._ledger is not None and self._ledger.exists():
            lines = self._ledger.read_text().split("\n")[:-1]  # A kill may have cut the last short.
            self._logged = dict(map(json.loads, lines))
        self._next = max([run.step, *(steps + 1 for steps in self._logged)])

    def __call__(self, run: object, history: History) -> None:
        columns = table(history, self._labels)
        if self.run is None or not history.steps.size:
            return
        count = history.steps.shape[-1]
        span = span_of(history)
        scalars = {name: x.reshape(-1, count) for name, x in short_columns(history).items()}
        steps = scalars["steps"].max(0)
        if span:
            start = int(span.start_steps.max())
        else:
            start = int(steps[0]) - 1
        if not self._continues(start, int(steps[0]), _row(scalars, 0)):
            self._start_another()
        if steps[0] < self._next:  # An earlier process has logged it.
            self._logged.setdefault(int(steps[0]), _digest(_row(scalars, 0)))
        if not self._has_labels:
            labels = {name: columns[name][..., 0].tolist() for name in self._labels}
            self.run.config.update(labels, allow_val_change=True)
            self._has_labels = True
        for record in np.flatnonzero(steps >= self._next):
            is_partial = span is not None and span.partial and record == count - 1
            self._log(int(steps[record]), _row(scalars, record), is_partial)

    def _continues(self, start: int, first: int, row: dict[str, float]) -> bool:
        """Whether a history that begins at `start`, with `row` at `first`, is the logged run's."""
        whole = {steps: digest for steps, digest in self._logged.items() if digest is not None}
        if not self._logged:  # All that is known is how far W&B has come.
            return self.run.resumed or first >= self._next
        return start >= max(whole, default=0) or whole.get(first) == _digest(row)

    def _start_another(self) -> None:
        """W&B's steps only rise, so the records of a run that starts again would vanish unseen."""
        if self._settings is None:
            raise ValueError(
                "The W&B run holds the records of another training run, and would drop these. Give "
                "each training run a W&B run of its own, or let `rl.WandbLogger` start them."
            )
        self.run.finish()
        settings = {k: x for k, x in self._settings.items() if k not in ("id", "resume")}
        wandb = import_extra("wandb", "wandb", "`WandbLogger`")
        self._attach(wandb.init(**{"reinit": "create_new", "id": secrets.token_hex(4)} | settings))

    def _log(self, steps: int, row: dict[str, float], is_partial: bool) -> None:
        self.run.log(dict(row), step=steps, commit=True)
        self._logged[steps] = None if is_partial else _digest(row)
        self._next = steps + 1
        if self._ledger is not None:
            with self._ledger.open("a") as ledger:
                ledger.write(json.dumps([steps, self._logged[steps]]) + "\n")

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


def _digest(row: dict[str, float]) -> str:
    """Of the columns that never change: a later evaluation or info may add others."""
    fixed = {k: x for k, x in row.items() if k.endswith(("episode_return", "episodes", "loss"))}
    return hashlib.sha256(json.dumps(fixed, sort_keys=True).encode()).hexdigest()[:16]
