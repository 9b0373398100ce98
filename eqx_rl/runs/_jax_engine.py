"""Advancing a run whose whole iteration is compiled, so that a chunk never leaves the devices."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from ..backend._compile import for_our_devices, tuned_jit
from ..backend._layout import Layout
from ..backend._loops import loop
from ..backend._memory import tree_bytes
from ..backend._processes import tree_to_host
from ..backend._shared import reshared, substitute
from ..core._divergence import count_infinities
from ..support._structure import is_shaped
from ..support._tree import map_arrays
from ..support._types import Tree
from ._engine import CHUNK_SECONDS, AbstractEngine
from ._run import AbstractRun
from ._totals import Report, add_report

_CACHE_BYTES, _COPY_BYTES = 2**20, 2**26
_BYTES_PER_CHUNK_SECOND = 2**28
_LONGEST_CHUNK_SECONDS = 10.0  # Schedulers commonly kill a job 30 seconds after their SIGTERM.


def advance(
    data: Tree,
    run: AbstractRun,
    totals: Array,
    counts: ArrayLike,
    layout: Layout,
    block: int,
    lockstep: bool,
) -> Tree:
    """Stretches of `counts` iterations of a placed run, each with a row of `totals` of its own.

    Stretches of -1 are left out. The counts are an array, so one program serves for all.
    """

    def chunk(carry: Tree, counts: Array, data: Tree) -> Tree:
        def iterate(carry: tuple[AbstractRun, Array]) -> tuple[AbstractRun, Array]:
            run, report = _step(carry[0], data, lockstep)
            return run, add_report(carry[1], report)

        def stretch(carry: Tree) -> Tree:
            i, run, totals, infinities = carry
            run, sums = loop(counts[i], iterate, (run, totals[i]))
            put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=i, axis=0)
            return i + 1, run, put(totals, sums), put(infinities, count_infinities(run.agent))

        run = reshared(substitute(carry[0], data)._begin(), carry[0])
        _, *carry = loop(jnp.sum(counts >= 0), stretch, (jnp.int32(0), run, *carry[1:]))
        return eqx.filter(tuple(carry), eqx.is_array)

    carry = run, totals, jnp.zeros(totals.shape[:-2], jnp.float32)
    arrays, totals, infinities = layout.update(chunk, carry, counts, data, block=block)
    return eqx.combine(arrays, run), totals, infinities


def _block_size(run: AbstractRun, layout: Layout) -> int:
    """How many members a device trains at a time, each block for a whole chunk.

    A CPU does best with as many agents as fit a core's cache. A block is copied out and back once
    a chunk, so it has to be small, or a small part of the population.
    """
    fitting = max(_CACHE_BYTES * layout.members // max(tree_bytes(run.agent), 1), 1)
    cheap_to_copy = fitting == 1 and tree_bytes(run) <= _COPY_BYTES * layout.groups
    if layout.devices[0].platform != "cpu" or not (cheap_to_copy or layout.share >= 4 * fitting):
        return layout.share
    sizes = range(fitting, fitting // 2, -1)
    return next((size for size in sizes if layout.share % size == 0), fitting)


@eqx.filter_jit  # So that finding the shapes of a report costs no second trace.
def _step(run: AbstractRun, data: Tree, lockstep: bool) -> tuple[AbstractRun, Report]:
    new, report = substitute(run, data)._step(lockstep=lockstep)
    return reshared(new, run), report


@eqx.filter_jit
def _report(run: AbstractRun, data: Tree, layout: Layout, lockstep: bool) -> Report:
    return layout.map(lambda run, data: _step(run, data, lockstep)[1], run, data)


def _refuse_callbacks(shapes: AbstractRun, data: Tree, layout: Layout, lockstep: bool) -> None:
    """Lowers a step, so that what JAX cannot partition fails before the run has been donated."""

    arrays, static = eqx.partition(shapes, is_shaped)

    def step(arrays: Tree, data: Tree) -> Tree:
        run = eqx.combine(arrays, static)
        return layout.map(lambda x, y: eqx.filter(_step(x, y, lockstep), eqx.is_array), run, data)

    try:
        jax.jit(for_our_devices(step)).lower(arrays, data)
    except NotImplementedError as error:
        error.add_note(
            "With several groups of `data_devices`, a run cannot use callbacks or `eqx.error_if`. "
            "Remove them, or set `data_devices` to 1 or to the number of all devices."
        )
        raise


@final
class JaxEngine(AbstractEngine):
    most_records = 32

    def _prepare(self, run: AbstractRun) -> Report:
        layout = self._layout
        self._block = _block_size(run, layout)
        if self._block < layout.share:  # A chunk must be long enough to pay for its copying.
            seconds = tree_bytes(run) / layout.groups / _BYTES_PER_CHUNK_SECOND
            self.chunk_seconds = min(max(seconds, CHUNK_SECONDS), _LONGEST_CHUNK_SECONDS)

        def placed(x: Array | np.ndarray | np.generic) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(layout.padded_shape + x.shape[len(layout.shape) :], x.dtype)

        shapes, report = map_arrays(placed, run), for_our_devices(_report)
        if layout.data > 1 and layout.groups > 1:
            _refuse_callbacks(shapes, self._data, layout, self._lockstep)
        return eqx.filter_eval_shape(report, shapes, self._data, layout, self._lockstep)

    def advance(self, iterations: int) -> None:
        self.advance_through([iterations], lambda: None)

    def advance_through(self, counts: Sequence[int], record: Callable[[], None]) -> None:
        layout, first = self._layout, self.totals.array
        padded = np.array([*counts, *[-1] * (self.most_records - len(counts))], np.int32)
        totals = np.zeros((*layout.shape, self.most_records, *first.shape[-2:]), first.dtype)
        totals[..., 0, :, :] = first
        self._run, *results = tuned_jit(advance, donate="all-except-first")(
            self._data,
            self._donated(),
            layout.pad(totals),
            padded,
            layout,
            self._block,
            self._lockstep,
        )
        totals, infinities = map(layout.to_host, tree_to_host(results))
        for i, count in enumerate(counts):
            if i:
                record()
            self.totals = dataclasses.replace(self.totals, array=totals[..., i, :, :])
            self.iterations, self.infinities = self.iterations + count, infinities[..., i]
        self.is_intact = True
