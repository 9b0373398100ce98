"""Advancing a run on the devices, a chunk of iterations at a time."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..core._divergence import count_infinities
from ..core._layout import Layout
from ..core._memory import accelerator_bytes, check_fits, tree_bytes
from ..core._processes import is_global, to_host, to_local, tree_to_host
from ..core._tree import loop, map_arrays
from ..core._types import Tree
from ._compile import tuned_jit
from ._donation import Loan
from ._run import AbstractRun, Report
from ._totals import Totals, add_report

_CACHE_BYTES, _COPY_BYTES = 2**20, 2**26
_CHUNK_SECONDS, _BYTES_PER_CHUNK_SECOND = 0.5, 2**28
_LONGEST_CHUNK_SECONDS = 10.0  # Schedulers commonly kill a job 30 seconds after their SIGTERM.


def advance(
    run: Any, totals: Array, count: Any, layout: Layout, block: int, lockstep: bool
) -> Tree:
    """`count` iterations of a placed run. The count is an array, so one program serves for all."""

    def iterate(carry: tuple[Any, Array]) -> tuple[AbstractRun, Array]:
        run, report = _step(carry[0], lockstep)
        return run, add_report(carry[1], report)

    def chunk(carry: tuple[AbstractRun, Array, Array], count: Array) -> Tree:
        run, totals = loop(count, iterate, carry[:2])
        return eqx.filter(run, eqx.is_array), totals, count_infinities(run.agent)

    carry = run, totals, jnp.zeros(layout.padded_shape, jnp.float32)
    arrays, totals, infinities = layout.update(chunk, carry, count, block=block)
    return eqx.combine(arrays, run), totals, infinities


def _block_size(run: AbstractRun, layout: Layout) -> int:
    """How many members a device takes through a whole chunk before it turns to the next ones.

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
def _step(run: Any, lockstep: bool) -> tuple[AbstractRun, Report]:
    return run._step(lockstep=lockstep)


@eqx.filter_jit
def _report(run: Any, layout: Layout, lockstep: bool) -> Report:
    return layout.map(lambda run: _step(run, lockstep)[1], run)


class AbstractEngine(abc.ABC):
    """Holds a run for `train`, and updates it in place.

    Attributes:
        iterations: How many have been made.
        whole: False while the run has been donated to a call that has not returned.
        totals: The sums of the reports of the iterations. The driver resets them.
        chunk_seconds: How long one call of `advance` should last.
    """

    iterations: int = 0
    whole: bool = True
    totals: Totals
    chunk_seconds: float = _CHUNK_SECONDS

    @abc.abstractmethod
    def advance(self, iterations: int) -> None:
        """Makes further iterations. 0 of them compiles."""

    @abc.abstractmethod
    def infinities(self) -> np.ndarray:
        """`count_infinities` of each member's agent, after a call of `advance`."""

    @abc.abstractmethod
    def read(self, where: Callable[[Any], Tree]) -> Tree:
        """The arrays `where(run)` in NumPy, without the cost of putting the whole run together."""

    @abc.abstractmethod
    def run(self, *, last: bool = False, lasting: bool = False) -> AbstractRun:
        """The run so far. If it is `lasting` and was not donated, later iterations leave it usable.

        After a call with `last`, the engine is spent.
        """


def check_copy_fits(run: AbstractRun, devices: int = 1) -> None:
    """Checks the device that holds most of `run`, and that gets its share of a copy."""
    needed = 2 * tree_bytes(run)
    if accelerator_bytes() is not None:
        arrays = [x for x in jax.tree.leaves(run) if isinstance(x, jax.Array)]
        held = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)
        needed = held + tree_bytes(run) // devices
    check_fits(
        needed,
        "The run, and the copy that keeps it usable,",
        "pass `donate=True`, or lower the buffer's `capacity`",
    )


@final
class Engine(AbstractEngine):
    """The engine of runs in JAX environments, whose chunks never leave the devices.

    With `consume`, it takes over the arrays of `run`.
    """

    def __init__(self, run: AbstractRun, *, donate: bool, consume: bool):
        self._layout = layout = Layout.of(run.population_shape)
        self._block, self._lockstep = _block_size(run, layout), _in_lockstep(run)
        self._donate, self._loan = donate, Loan()
        if self._block < layout.share:  # A chunk must be long enough to pay for its copying.
            seconds = tree_bytes(run) / len(layout.devices) / _BYTES_PER_CHUNK_SECOND
            self.chunk_seconds = min(max(seconds, _CHUNK_SECONDS), _LONGEST_CHUNK_SECONDS)
        if not consume:
            check_copy_fits(run, len(layout.devices))
        # Tracing first brings out any error before a donated run has been touched.
        placed = jax.tree.map(self._placed_shape, run)
        shapes = eqx.filter_eval_shape(_report, placed, layout, self._lockstep)
        self.totals = Totals.zeros(layout.shape, shapes.metrics)
        self._infinities = np.zeros(layout.shape, np.float32)
        self._run = layout.place(run, consume=consume)

    def _placed_shape(self, leaf: Any) -> Any:
        if not eqx.is_array(leaf):
            return leaf
        shape = self._layout.padded_shape + leaf.shape[len(self._layout.shape) :]
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    def _donated(self) -> AbstractRun:
        """The placed run, for a call that updates it in place."""
        self._run = self._loan.take_back(self._run)
        self.whole = False
        return self._run

    def advance(self, iterations: int) -> None:
        count, layout = np.asarray(iterations, np.int32), self._layout
        totals = layout.pad(self.totals.array)
        self._run, *results = tuned_jit(advance, donate="all")(
            self._donated(), totals, count, layout, self._block, self._lockstep
        )
        totals, self._infinities = map(layout.to_host, tree_to_host(results))
        self.totals = dataclasses.replace(self.totals, array=totals)
        self.iterations, self.whole = self.iterations + iterations, True

    def change(self, f: Callable[[Any, Layout], tuple[Any, Any]]) -> np.ndarray:
        """Donates the placed run to `f(run, layout) -> (run, array)`, and returns that array."""
        self._run, result = f(self._donated(), self._layout)
        self._lockstep, self.whole = _in_lockstep(self._run), True
        return to_host(result)

    def infinities(self) -> np.ndarray:
        return self._infinities

    def read(self, where: Callable[[Any], Tree]) -> Tree:
        return jax.tree.map(self._layout.to_host, where(self._run))

    def run(self, *, last: bool = False, lasting: bool = False) -> AbstractRun:
        if last:
            return self._layout.restore(self._run, consume=not self._loan.is_kept())
        run = self._loan.lend(self._run) if lasting and not self._donate else self._run
        return self._layout.restore_on_demand(run)


def _in_lockstep(run: AbstractRun) -> bool:
    """A run decides that from the numbers of all its members, which other processes may hold."""

    def gather(array: Any) -> Any:
        is_needed = is_global(array) and array.shape == run.population_shape
        return to_local(array) if is_needed else array

    return map_arrays(gather, run)._in_lockstep()
