"""Advancing a run whose whole iteration is compiled, so that a chunk never leaves the devices."""

import dataclasses
from collections.abc import Iterable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from ..core._divergence import count_infinities
from ..core._layout import Layout
from ..core._memory import tree_bytes
from ..core._processes import tree_to_host
from ..core._tree import loop, map_arrays
from ..core._types import Tree
from ._compile import for_our_devices, tuned_jit
from ._engine import CHUNK_SECONDS, AbstractEngine
from ._run import AbstractRun
from ._totals import Report, add_report

_CACHE_BYTES, _COPY_BYTES = 2**20, 2**26
_BYTES_PER_CHUNK_SECOND = 2**28
_LONGEST_CHUNK_SECONDS = 10.0  # Schedulers commonly kill a job 30 seconds after their SIGTERM.


def advance(
    run: AbstractRun, totals: Array, count: ArrayLike, layout: Layout, block: int, lockstep: bool
) -> Tree:
    """`count` iterations of a placed run. The count is an array, so one program serves for all."""

    def iterate(carry: tuple[AbstractRun, Array]) -> tuple[AbstractRun, Array]:
        run, report = _step(carry[0], lockstep)
        return run, add_report(carry[1], report)

    def chunk(carry: tuple[AbstractRun, Array, Array], count: Array) -> Tree:
        run, totals = loop(count, iterate, carry[:2])
        return eqx.filter(run, eqx.is_array), totals, count_infinities(run.agent)

    carry = run, totals, jnp.zeros(layout.padded_shape, jnp.float32)
    arrays, totals, infinities = layout.update(chunk, carry, count, block=block)
    return eqx.combine(arrays, run), totals, infinities


def _block_size(run: AbstractRun, layout: Layout) -> int:
    """How many members a device trains at a time, each block for a whole chunk.

    A CPU does best with as many agents as fit a core's cache. A block is copied out and back once
    a chunk, so it has to be small, or a small part of the population.
    """
    fitting = max(_CACHE_BYTES * layout.members // max(tree_bytes(run.agent), 1), 1)
    cheap_to_copy = fitting == 1 and tree_bytes(run) <= _COPY_BYTES * len(layout.devices)
    if layout.devices[0].platform != "cpu" or not (cheap_to_copy or layout.share >= 4 * fitting):
        return layout.share
    sizes = range(fitting, fitting // 2, -1)
    return next((size for size in sizes if layout.share % size == 0), fitting)


@eqx.filter_jit  # So that finding the shapes of a report costs no second trace.
def _step(run: AbstractRun, lockstep: bool) -> tuple[AbstractRun, Report]:
    return run._step(lockstep=lockstep)


@eqx.filter_jit
def _report(run: AbstractRun, layout: Layout, lockstep: bool) -> Report:
    return layout.map(lambda run: _step(run, lockstep)[1], run)


@final
class JaxEngine(AbstractEngine):
    def _prepare(self, run: AbstractRun) -> Iterable[str]:
        layout = self._layout
        self._block = _block_size(run, layout)
        if self._block < layout.share:  # A chunk must be long enough to pay for its copying.
            seconds = tree_bytes(run) / len(layout.devices) / _BYTES_PER_CHUNK_SECOND
            self.chunk_seconds = min(max(seconds, CHUNK_SECONDS), _LONGEST_CHUNK_SECONDS)

        def placed(x: Array | np.ndarray | np.generic) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(layout.padded_shape + x.shape[len(layout.shape) :], x.dtype)

        shapes = map_arrays(placed, run)
        return eqx.filter_eval_shape(
            for_our_devices(_report), shapes, layout, self._lockstep
        ).metrics

    def advance(self, iterations: int) -> None:
        count, layout = np.asarray(iterations, np.int32), self._layout
        totals = layout.pad(self.totals.array)
        self._run, *results = tuned_jit(advance, donate="all")(
            self._donated(), totals, count, layout, self._block, self._lockstep
        )
        totals, self.infinities = map(layout.to_host, tree_to_host(results))
        self.totals = dataclasses.replace(self.totals, array=totals)
        self.iterations, self.is_intact = self.iterations + iterations, True
