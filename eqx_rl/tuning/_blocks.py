"""Building many members and training them in blocks, which share one compilation."""

import dataclasses
import math
from collections.abc import Callable
from types import ModuleType
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..backend._layout import Layout
from ..backend._memory import accelerator_bytes, check_fits, device_bytes, tree_bytes
from ..backend._processes import all_gather, is_single_process, to_local
from ..backend._shared import shared_in
from ..files._checkpoints import Checkpoints
from ..runs._run import AbstractRun
from ..support._arguments import as_optional_count
from ..support._tree import describe, map_arrays
from ..support._types import Count, Tree
from ..training._checks import check_devices, check_run
from ..training._driver import drive
from ..training._history import History, Span, columns_of, from_columns
from ..training._options import Options

Maker: TypeAlias = Callable[..., AbstractRun]
Settings: TypeAlias = dict[str, np.ndarray]
_SHARE_OF_MEMORY = 0.4  # Building a block, or evaluating one, may briefly hold it twice.


def closed_over(make: Maker) -> Maker:
    """Hides the arrays of an `eqx.Partial` from `jit`. Traced data is copied for each member."""
    if not any(map(eqx.is_array, jax.tree.leaves(make))):
        return make
    return lambda **arguments: make(**arguments)


def check_is_one_run(run: object, maker: str) -> AbstractRun:
    if not isinstance(run, AbstractRun) or run.population_shape:
        raise TypeError(f"{maker} must give one run, not a population. Got {describe(run)}.")
    return run


def train_in_blocks(
    make: Maker, keys: Array, settings: Settings, steps: int, size: int, options: Options
) -> tuple[Tree, History]:
    """Trains `size` members at a time, and returns the agents and the history of all.

    `keys` has the shape of the population, and each array of `settings` has its first axis.
    """
    shape = keys.shape
    members = keys.size
    keys = keys.ravel()
    agents = []
    histories = []
    count = -(-members // size)
    for block in range(count):
        # The last block is filled up with copies, so that it needs no compilation of its own.
        rows = np.minimum(block * size + np.arange(size), members - 1)
        runs = build(make, keys[rows], _arguments(settings, rows * shape[0] // members))
        check_devices(runs, options.data_devices)
        checkpoints = options.checkpoints
        if checkpoints:
            checkpoints = checkpoints._subfolder(f"block-{block}-of-size-{size}")
        label = options.progress
        if label and count > 1:
            label = f"{label}, block {block + 1} of {count}"
        try:
            block_options = dataclasses.replace(options, checkpoints=checkpoints, progress=label)
            runs, history = drive(runs, steps, block_options)
        except BaseException as error:
            vars(error)["finished"] = list(zip(agents, histories))
            raise
        agents.append(map_arrays(to_local, runs.agent))
        histories.append(history)
        del runs  # The next block needs their memory.
    joined = map_arrays(lambda *blocks: _join(jnp, blocks, shape), *agents)
    return joined, _join_histories(histories, settings, shape)


def choose_block_size(
    one: AbstractRun, members: int, most: Count | None, checkpoints: Checkpoints | None, data: int
) -> int:
    """The members in a block: what the checkpoints have, or else even blocks that fit."""
    most = as_optional_count(most, "block_size")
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
    most = most or members_that_fit(one, members, data)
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


def members_that_fit(one: AbstractRun, members: int, data: int) -> int:
    """How many runs fit beside the agents of all members, which are copied once at the end."""
    agents = 2 * members * tree_bytes(one.agent)
    each = tree_bytes(one)
    agents += sum(tree_bytes(shared.value) for shared in shared_in(one))  # It exists once.
    check_fits(agents + each, f"The agents of {members:,} members", "train fewer at once")
    room = _SHARE_OF_MEMORY * (all_gather(device_bytes()).min() - agents)
    if accelerator_bytes() is None:
        devices = 1
    else:
        devices = jax.device_count()
    return max(min(int(min(room / each, members * data)) * devices // data, members), 1)


def _arguments(settings: Settings, rows: Tree) -> dict[str, Tree]:
    """The settings in `rows`. One that never varies is a plain number, so it may be a size."""
    return {name: x[rows] if (x != x[0]).any() else x[0].item() for name, x in settings.items()}


def build(make: Maker, keys: Tree, settings: dict[str, Tree]) -> AbstractRun:
    """A block of runs, each built on the device that will train it."""
    layout = Layout.of(keys.shape)
    placed = _build_placed(make, layout.place((keys, settings), consume=False), layout)
    return check_run(layout.restore(placed, consume=True))


@eqx.filter_jit
def _build_placed(make: Maker, arguments: Tree, layout: Layout) -> AbstractRun:
    rest = []

    def build_one(arguments: Tree) -> Tree:
        arrays, others = eqx.partition(make(key=arguments[0], **arguments[1]), eqx.is_array)
        rest.append(others)
        return arrays

    return eqx.combine(layout.map(build_one, arguments), rest[-1])


def _join(xp: ModuleType, blocks: Tree, shape: tuple[int, ...]) -> Tree:
    joined = xp.concatenate(blocks)[: math.prod(shape)]
    return joined.reshape(*shape, *joined.shape[1:])


def _join_histories(
    histories: list[History], settings: Settings, shape: tuple[int, ...]
) -> History:
    records = max(history.steps.shape[-1] for history in histories)
    blocks = [_padded_columns(history, records) for history in histories]
    names = dict.fromkeys(name for block in blocks for name in block)  # Infos may differ.
    absent = np.full(blocks[0]["steps"].shape, np.nan)
    columns = {name: _join(np, [x.get(name, absent) for x in blocks], shape) for name in names}
    for name, values in settings.items():
        by_member = values.reshape(-1, *[1] * len(shape))
        columns[f"settings.{name}"] = np.broadcast_to(by_member, (*shape, records))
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
