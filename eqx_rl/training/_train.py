"""The entry to the one driver."""

import warnings
from collections.abc import Iterable
from typing import TypeVar, cast

import numpy as np

from ..files._checkpoints import Checkpoints
from ..support._arguments import as_count
from ..support._types import Count
from ._callbacks import Callback
from ._checks import check_devices, check_run
from ._driver import drive
from ._history import History
from ._options import AbstractTuner, Evaluations, Options

Run = TypeVar("Run")


def train(
    run: Run,
    steps: Count,
    *,
    progress: bool = True,
    callbacks: Iterable[Callback] | Callback = (),
    donate: bool = False,
    records: Count = 100,
    evaluate: Evaluations | None = None,
    checkpoints: Checkpoints | None = None,
    pbt: AbstractTuner | None = None,
    data_devices: Count = 1,
) -> tuple[Run, History]:
    """Trains one run, or a population of runs spread over all devices.

    It compiles once, whatever `steps` is, and goes in chunks of about half a second. Ctrl-C or
    SIGTERM ends it after the chunk under way and a checkpoint, by raising `KeyboardInterrupt` or
    `SystemExit`. That exception, or one from a callback or a host environment, carries the run and
    the history so far as its attributes `run` and `history`. Under `jax.distributed` all processes
    call it with the same arguments.

    Args:
        run: A run, or a population of them with any number of leading axes.
        steps: Further environment steps for each member. A run remembers the total asked of it,
            so `a` and then `b` steps give the same bits as `a + b`.
        progress: Whether to show a progress bar.
        callbacks: Each is called as `callback(run, history)` after every record. It may return
            `True` to stop the training, or a changed run to go on with. A part of a run is refused.
        donate: Whether to update `run` in place, which halves the memory needed but leaves `run`
            unusable. A run that a callback receives then lasts only for that call.
        records: How many evenly spaced records to keep, at most. Each round of `pbt` adds one.
        evaluate: Called as `evaluate(run)` for every record, with a run that lasts only for that
            call. It gives scores `[*members, ...]`, whose means become `history.evaluation`,
            or `(scores, info)`. A dict of such functions fills `history.evaluations`.
        checkpoints: Where to save the run and its history now and then. If there are any
            already, the call goes on from the newest, and ends as an uninterrupted one would.
        pbt: A `PBT`, which now and then replaces the worst members with changed copies of the best.
        data_devices: How many devices share the work of each member. They split its environments
            and its batches, and sum their gradients. The members are spread over such groups.

    Returns:
        The trained run and its `History`.

    Example:
        ```python
        run, history = rl.train(rl.presets.pqn(env, key=key), 2_048, progress=False)
        ```
    """
    data_devices = as_count(data_devices, "data_devices")
    checked = check_run(run)
    steps = as_count(steps, "steps", minimum=0)
    if callable(callbacks):
        callbacks = [callbacks]
    else:
        callbacks = list(callbacks)
    records = as_count(records, "records")
    label = "training" if progress else None
    options = Options(records, donate, callbacks, evaluate, checkpoints, pbt, label, data_devices)
    check_devices(checked, data_devices)
    if pbt is not None:
        pbt._check(checked)
    trained, history = drive(checked, steps, options)
    try:
        warn_if_diverged(history)
    except RuntimeWarning as error:  # The user has made warnings errors.
        vars(error).update(run=trained, history=history)
        raise
    return cast(Run, trained), history


def warn_if_diverged(history: History) -> None:
    diverged = history.diverged[..., -1:].any(-1)  # PBT may have replaced those of earlier records.
    if diverged.any():
        members = [i[0] if len(i) == 1 else tuple(i) for i in np.argwhere(diverged).tolist()]
        who = f"Members {members}" if diverged.ndim else "The run"
        warnings.warn(
            f"{who} diverged: see `history.diverged`. Try a lower learning rate or "
            "`max_grad_norm`, and `rl.check_env` on your own environment.",
            RuntimeWarning,
            stacklevel=3,
        )
