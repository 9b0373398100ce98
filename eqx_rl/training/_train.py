"""The one driver."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from ..core._arguments import as_count, canonical
from ..core._population import check_population, refuse_list
from ..core._processes import is_single_process
from ..core._structure import check_coefficients, describe
from ..core._tracing import is_traced
from ..core._types import Count
from ..envs._gymnax import GymnaxEnv
from ..files._checkpoints import Checkpoints
from ..runs._run import AbstractRun
from ..tuning._pbt import PBT
from ._callbacks import Callback
from ._driver import Driver, Options
from ._history import History
from ._zero_rate import warn_if_not_learning

Run = TypeVar("Run")


def train(
    run: Run,
    steps: Count,
    *,
    progress: bool = True,
    callbacks: Iterable[Callback] | Callback = (),
    donate: bool = False,
    records: Count = 100,
    evaluate: Callable[[Any], Any] | None = None,
    checkpoints: Checkpoints | None = None,
    pbt: PBT | None = None,
) -> tuple[Run, History]:
    """Trains one run, or a population of runs spread over all devices.

    It compiles once, whatever `steps` is, and goes in chunks of about half a second. Ctrl-C or
    SIGTERM ends it after the chunk under way, with a warning and the run so far. If a callback or a
    host environment raises, the exception carries the run and the history so far as its attributes
    `run` and `history`. Under `jax.distributed` all processes call it with the same arguments.

    Args:
        run: A run, or a population of them with any number of leading axes.
        steps: Further environment steps for each member. A run remembers the total asked of it,
            so `a` and then `b` steps give the same bits as `a + b`.
        progress: Whether to show a progress bar.
        callbacks: Each is called as `callback(run, history)` after every record, and stops the
            training by returning `True`.
        donate: Whether to update `run` in place, which halves the memory needed but leaves `run`
            unusable. A run that a callback receives then lasts only for that call.
        records: How many evenly spaced records to keep, at most. Each round of `pbt` adds one.
        evaluate: Called as `evaluate(run)` for every record, with a run that lasts only for that
            call. It gives scores `[*members, ...]`, whose means become `history.evaluation`.
        checkpoints: Where to save the run and its history now and then. If there are any
            already, the call goes on from the newest, and ends as an uninterrupted one would.
        pbt: Replaces the worst members with changed copies of the best, now and then.

    Returns:
        The trained run and its `History`.
    """
    checked, steps = check_run(run), as_count(steps, "steps", minimum=0)
    options = as_options(records, donate, callbacks, evaluate, checkpoints, pbt)
    if pbt is not None:
        pbt._check(checked)
    trained, history = Driver(checked, steps, options).drive(progress, warn)
    return cast(Run, trained), history


def as_options(
    records: Any, donate: bool, callbacks: Any, evaluate: Any, checkpoints: Any, pbt: Any
) -> Options:
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    if not all(map(callable, callbacks)):
        raise TypeError(f"`callbacks` must be functions of `(run, history)`, got {callbacks}.")
    for name, value, kind, example in [
        ("evaluate", evaluate, Callable, "`lambda run: rl.evaluate(run.agent, env, ...)`"),
        ("checkpoints", checkpoints, Checkpoints, "`rl.Checkpoints(folder)`"),
        ("pbt", pbt, PBT, "`rl.PBT(coefficients, ...)`"),
    ]:
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"`{name}` must be something like {example}, got {describe(value)}.")
    return Options(as_count(records, "records"), donate, callbacks, evaluate, checkpoints, pbt)


def check_run(run: Any) -> AbstractRun:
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
    members = math.prod(run.population_shape)
    if not is_single_process() and members > 1 and members % jax.device_count():
        raise ValueError(
            f"{members} members cannot be shared among the {jax.device_count()} devices of "
            f"{jax.process_count()} processes: train a multiple of {jax.device_count()}."
        )
    run = _with_jax_dtypes(run)
    for env in jax.tree.leaves(run.env, is_leaf=lambda x: isinstance(x, GymnaxEnv)):
        if isinstance(env, GymnaxEnv):  # `eqx.tree_at` passes its constructor by.
            env._check_effects(env.params)
    warn_if_not_learning(run.agent)
    return run


def _with_jax_dtypes(run: AbstractRun) -> AbstractRun:
    """NumPy arrays that `eqx.tree_at` put in, as training will hold them and files store them."""

    def cast(path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | np.generic):
            return leaf
        return canonical(leaf, f"`run{jax.tree_util.keystr(path)}`")

    return jax.tree.map_with_path(cast, run)


def warn(history: History, stacklevel: int = 4) -> None:
    if history.interrupted:
        message = "Interrupted: returning the run as of its last whole chunk."
        warnings.warn(message, stacklevel=stacklevel)
    diverged = history.diverged[..., -1:].any(-1)  # PBT may have replaced those of earlier records.
    if diverged.any():
        members = [i[0] if len(i) == 1 else tuple(i) for i in np.argwhere(diverged).tolist()]
        who = f"Members {members}" if diverged.ndim else "The run"
        warnings.warn(
            f"{who} diverged: see `history.diverged`. Try a lower learning rate or "
            "`max_grad_norm`, and `rl.check_env` on your own environment.",
            RuntimeWarning,
            stacklevel=stacklevel,
        )
