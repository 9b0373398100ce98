"""Training every setting with every seed."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np

from ..backend._layout import Layout
from ..backend._memory import accelerator_bytes, check_fits, device_bytes, tree_bytes
from ..backend._processes import all_gather, is_single_process, to_local
from ..backend._random import as_key
from ..backend._shared import shared_in
from ..files._checkpoints import Checkpoints
from ..files._names import outline, spell
from ..runs._run import AbstractRun
from ..support._arguments import as_count
from ..support._tree import describe, map_arrays, to_jax_dtype
from ..support._types import Count, Key, Tree
from ..training._checks import check_devices, check_run
from ..training._driver import drive
from ..training._history import History, Span, columns_of, from_columns
from ..training._options import Evaluations, Options
from ..training._train import warn_if_diverged
from ._settings import as_values, grid as grid, random_draw as random_draw

Maker: TypeAlias = Callable[..., AbstractRun]
Settings: TypeAlias = dict[str, np.ndarray]
_SHARE_OF_MEMORY = 0.4  # Building a block, or evaluating one, may briefly hold it twice.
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
    make = _closed_over(make)
    one = _example_run(make, settings, keys[0])
    members = shape[0] * seeds
    with checkpoints._locked() if checkpoints else contextlib.nullcontext():
        size = _choose_size(one, members, block_size, checkpoints, data)
        agents, histories = _train_blocks(make, settings, keys, steps, size, options)
    history = _join_histories(histories, settings, shape)
    warn_if_diverged(history)
    return map_arrays(lambda *blocks: _join(jnp, blocks, shape), *agents), history


def _closed_over(make: Maker) -> Maker:
    """Hides the arrays of an `eqx.Partial` from `jit`. Traced data is copied for each member."""
    if not any(map(eqx.is_array, jax.tree.leaves(make))):
        return make
    return lambda **arguments: make(**arguments)


def _train_blocks(
    make: Maker, settings: Settings, keys: Tree, steps: int, size: int, options: Options
) -> tuple[list[Tree], list[History]]:
    members = len(next(iter(settings.values()))) * len(keys)
    checkpoints = options.checkpoints
    agents = []
    histories = []
    count = -(-members // size)
    for block in range(count):
        # The last block is filled up with copies, so that it needs no compilation of its own.
        rows = np.minimum(block * size + np.arange(size), members - 1)
        setting, seed = np.divmod(rows, len(keys))
        runs = _build(make, keys[seed], _arguments(settings, setting))
        check_devices(runs, options.data_devices)
        if checkpoints:
            folder = checkpoints._subfolder(_folder(size, block))
        else:
            folder = None
        label = options.progress
        if label and count > 1:
            label = f"block {block + 1} of {count}"
        try:
            own = dataclasses.replace(options, checkpoints=folder, progress=label)
            runs, history = drive(runs, steps, own)
        except BaseException as error:
            vars(error)["finished"] = list(zip(agents, histories))
            raise
        agents.append(map_arrays(to_local, runs.agent))
        histories.append(history)
        del runs  # The next block needs their memory.
    return agents, histories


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
    run = runs[0]
    if not isinstance(run, AbstractRun) or run.population_shape:
        raise TypeError(f"`make` must give one run, not a population. Got {describe(run)}.")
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


def _folder(size: int, block: int) -> str:
    return f"block-{block}-of-size-{size}"


def _choose_size(
    one: AbstractRun, members: int, most: Count | None, checkpoints: Checkpoints | None, data: int
) -> int:
    """The members in a block: what the checkpoints have, or else even blocks that fit."""
    most = None if most is None else as_count(most, "block_size")
    if checkpoints:
        for folder in checkpoints.folder.glob("block-0-of-size-*"):
            size = int(folder.name.rpartition("-")[2])
            if Checkpoints(folder).latest() is None:
                continue
            if most is not None and size > max(most, jax.device_count()):
                raise ValueError(
                    f"The checkpoints in {folder.parent} are of blocks of {size} members, which is "
                    f"above `block_size={most}`: raise it, or name another folder."
                )
            return size
    most = most or _members_that_fit(one, members, data)
    groups = max(jax.device_count() // data, 1)
    unit = groups if not is_single_process() or most >= groups else 1
    if most < members:
        blocks = -(-members // max(most // unit * unit, unit))
    else:
        blocks = 1
    size = -(-members // blocks)
    if blocks == 1 and is_single_process():
        return size
    return -(-size // unit) * unit


def _members_that_fit(one: AbstractRun, members: int, data: int) -> int:
    """How many runs fit beside the agents of all members, which are copied once at the end."""
    agents = 2 * members * tree_bytes(one.agent)
    each = tree_bytes(one)
    agents += sum(tree_bytes(shared.value) for shared in shared_in(one))  # It exists once.
    check_fits(agents + each, f"The agents of {members:,} members", "sweep over fewer at once")
    room = _SHARE_OF_MEMORY * (all_gather(device_bytes()).min() - agents)
    if accelerator_bytes() is None:
        devices = 1
    else:
        devices = jax.device_count()
    return max(min(int(min(room / each, members * data)) * devices // data, members), 1)


def _arguments(settings: Settings, rows: Tree) -> dict[str, Tree]:
    """The settings in `rows`. One that never varies is a plain number, so it may be a size."""
    return {name: x[rows] if (x != x[0]).any() else x[0].item() for name, x in settings.items()}


def _build(make: Maker, keys: Tree, settings: dict[str, Tree]) -> AbstractRun:
    """A block of runs, each built on the device that will train it."""
    layout = Layout.of(keys.shape)
    placed = _build_placed(make, layout.place((keys, settings), consume=False), layout)
    return check_run(layout.restore(placed, consume=True))


@eqx.filter_jit
def _build_placed(make: Maker, arguments: Tree, layout: Layout) -> AbstractRun:
    rest = []

    def build(arguments: Tree) -> Tree:
        arrays, others = eqx.partition(make(key=arguments[0], **arguments[1]), eqx.is_array)
        rest.append(others)
        return arrays

    return eqx.combine(layout.map(build, arguments), rest[-1])


def _join(xp: ModuleType, blocks: Tree, shape: tuple[int, int]) -> Tree:
    joined = xp.concatenate(blocks)[: shape[0] * shape[1]]
    return joined.reshape(*shape, *joined.shape[1:])


def _join_histories(
    histories: list[History], settings: Settings, shape: tuple[int, int]
) -> History:
    records = max(history.steps.shape[-1] for history in histories)
    blocks = [_padded_columns(history, records) for history in histories]
    names = dict.fromkeys(name for block in blocks for name in block)  # Infos may differ.
    absent = np.full(blocks[0]["steps"].shape, np.nan)
    columns = {name: _join(np, [x.get(name, absent) for x in blocks], shape) for name in names}
    for name, values in settings.items():
        columns[f"settings.{name}"] = np.broadcast_to(values[:, None, None], (*shape, records))
    zeros = np.zeros(shape, np.int64)
    return from_columns(columns, span=Span(zeros, zeros, zeros))


def _padded_columns(history: History, records: int) -> dict[str, np.ndarray]:
    """Pads with the last steps and with NaN: a block that was resumed may have more records."""
    width = (0, 0), (0, records - history.steps.shape[-1])
    columns = {}
    for name, x in columns_of(history).items():
        if name in ("steps", "diverged") and x.size:
            columns[name] = np.pad(x, width, "edge")
        else:
            columns[name] = np.pad(x, width, constant_values=np.nan if x.dtype.kind == "f" else 0)
    return columns
