"""Training every setting with every seed."""

import contextlib
from collections.abc import Mapping

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import numpy as np

from ..backend._random import as_key
from ..files._checkpoints import Checkpoints
from ..files._names import outline, spell
from ..runs._run import AbstractRun
from ..support._arguments import as_count
from ..support._tree import describe, to_jax_dtype
from ..support._types import Count, Key, Tree
from ..training._history import History
from ..training._options import Evaluations, Options
from ..training._train import warn_if_diverged
from ._blocks import (
    Maker,
    Settings,
    check_is_one_run,
    choose_block_size,
    closed_over,
    train_in_blocks,
)
from ._settings import as_values

_MOST_DISTINCT = 16


def sweep(
    make: Maker,
    settings: Mapping[str, Tree],
    steps: Count,
    *,
    seeds: Count,
    key: Key,
    progress: bool = True,
    records: Count = 100,
    evaluate: Evaluations | None = None,
    checkpoints: Checkpoints | None = None,
    block_size: Count | None = None,
    data_devices: Count = 1,
) -> tuple[Tree, History]:
    """Trains every setting with every seed, as one compiled population.

    A population that is too large for memory goes in blocks, one after another, which share one
    compilation. Only agents and histories are kept.

    Args:
        make: Builds one run, as `make(key=key, **setting)`.
        settings: By name, one value for each setting, as from `grid` or `random_draw`.
        steps: Environment steps for each member.
        seeds: How many members have each setting.
        key: Split into one key for each seed. All settings get the same keys.
        progress: As for `train`.
        records: As for `train`.
        evaluate: As for `train`. It is given one block of runs at a time.
        checkpoints: As for `train`. Each block has a folder inside this one.
        block_size: The most members to train at once. By default, as many as fit in memory.
        data_devices: As for `train`.

    Returns:
        The agents, as a population `[settings, seeds]`, and their `History`, whose `settings` say
        which is which. A stop raises as in `train`, with the block under way as the exception's
        `run` and `history`, and the `(agents, history)` of each earlier one in its `finished`.
    """
    steps = as_count(steps, "steps", minimum=0)
    seeds = as_count(seeds, "seeds")
    label = "training" if progress else None
    records = as_count(records, "records")
    data = as_count(data_devices, "data_devices")
    options = Options(records, True, [], evaluate, checkpoints, None, label, data)
    settings = _as_settings(settings)
    keys = jr.split(as_key(key), seeds)
    shape = len(next(iter(settings.values()))), seeds
    make = closed_over(make)
    one = _example_run(make, settings, keys[0])
    keys = jnp.broadcast_to(keys, shape)
    with checkpoints._locked() if checkpoints else contextlib.nullcontext():
        size = choose_block_size(one, keys.size, block_size, checkpoints, data)
        agents, history = train_in_blocks(make, keys, settings, steps, size, options)
    warn_if_diverged(history)
    return agents, history


def _as_settings(settings: Tree) -> dict[str, np.ndarray]:
    if not isinstance(settings, Mapping) or not settings or "key" in settings:
        raise TypeError(
            "`settings` must be a dict of values by name, as `rl.grid` and `rl.random_draw` give, "
            f"with at least one name and without `key`. Got {describe(settings)}."
        )
    columns = {name: as_values(name, values) for name, values in settings.items()}
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"Every name needs one value for each setting, but their numbers are {lengths}. For "
            "all combinations, pass `rl.grid(**settings)`."
        )
    for name, column in columns.items():
        _check_fits_jax(name, column)
    return columns


def _check_fits_jax(name: str, column: np.ndarray) -> None:
    """Checks that a setting's values survive the cast to JAX's dtype, and stay distinct."""
    values = np.unique(column)
    if len(values) == 1:
        return
    cast = to_jax_dtype(values, f"The setting `{name}`")
    # In a large random draw, two values may be close by chance, which is no error.
    merged = (cast[1:] == cast[:-1]) & (len(values) <= _MOST_DISTINCT)
    if merged.any():
        i = merged.argmax()
        raise ValueError(
            f"The setting `{name}` has {values[i]} and {values[i + 1]}, which are one number in "
            f"{cast.dtype}. Drop one, or turn on `jax_enable_x64`."
        )


def _example_run(make: Maker, settings: Settings, key: Key) -> AbstractRun:
    """The shapes of one run. It tries the extreme settings, which `jit` would leave unchecked."""
    extremes = {int(pick(x)) for x in settings.values() for pick in (np.argmin, np.argmax)}
    # Floats go in as arrays, since a plain `dropout=0.0` builds no dropout layer.
    rows = [
        {name: np.asarray(x[i]) if x.dtype.kind == "f" else x[i] for name, x in settings.items()}
        for i in sorted(extremes)
    ]
    runs = [eqx.filter_eval_shape(lambda row=row: make(key=key, **row)) for row in rows]
    run = check_is_one_run(runs[0], "`make`")
    for other in runs[1:]:
        _check_same_form(run, other)
    return run


def _check_same_form(*runs: AbstractRun) -> None:
    """Compares functions by name, since each call of `make` may define them anew."""
    a, b = (x.static | {k: spell(leaf) for k, leaf in x.leaves.items()} for x in map(outline, runs))
    for name in a | b:
        if a.get(name) != b.get(name):
            raise ValueError(
                f"`{name}` is {a.get(name)} for one setting and {b.get(name)} for another. Members "
                "differ only in arrays: for sizes or switches, make one sweep for each."
            )
