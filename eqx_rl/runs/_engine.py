"""Holding a run on the devices while `train` advances it, a chunk of iterations at a time."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import final

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from ..backend._compile import for_our_devices, tuned_jit
from ..backend._layout import Layout
from ..backend._memory import accelerator_bytes, check_fits, tree_bytes
from ..backend._processes import is_global, to_host, to_local, tree_to_host
from ..backend._shared import shared_in, substitute
from ..support._tree import map_arrays
from ..support._types import Leaf, Tree
from ._chunk import advance, block_size, refuse_callbacks, report_of
from ._donation import CopyBeforeDonating
from ._run import AbstractRun
from ._source import Session
from ._totals import Report, Totals

CHUNK_SECONDS = 0.5
_BYTES_PER_CHUNK_SECOND = 2**28
_LONGEST_CHUNK_SECONDS = 10.0  # Schedulers commonly kill a job 30 seconds after their SIGTERM.


@final
class Engine:
    """Holds a run for `train`, and updates it in place.

    With `consume`, it takes over the arrays of the run that it is given.

    Attributes:
        iterations: How many have been made.
        is_intact: False while the run has been donated to a call that has not returned.
        totals: The sums of the reports of the iterations. The driver resets them.
        infinities: `count_infinities` of each member's agent, after the last call of `advance`.
        chunk_seconds: How long one call of `advance` should last.
        most_records: How many stretches one call of `advance_through` can take.
    """

    iterations: int = 0
    is_intact: bool = True
    chunk_seconds: float = CHUNK_SECONDS
    most_records: int = 32

    def __init__(self, run: AbstractRun, *, donate: bool, consume: bool, data_devices: int = 1):
        layout = run._source.layout(run.env, run.population_shape, data_devices)
        self._layout = layout
        self._donate = donate
        self._shown = CopyBeforeDonating()
        self._session: Session = run._source.session(layout)
        if self._session.steps_all_members:
            self.most_records = 1  # What the host has seen is known only for a whole chunk.
        if not consume:
            _check_copy_fits(run, layout.groups)
        self._lockstep = _in_lockstep(run)
        self._shared = []
        run = self._take_shared(run)
        # Tracing first brings out any error before a donated run has been touched.
        self.totals = Totals.zeros(layout.shape, self._prepare(run))
        self.infinities = np.zeros(layout.shape, np.float32)
        self._run = layout.place(run, consume=consume)

    def _take_shared(self, run: AbstractRun) -> AbstractRun:
        """Moves the data that the members share out of `run`, and into `_data` on the devices."""
        shared = shared_in(run)
        if not shared or shared != self._shared:
            self._shared = shared
            self._data = [self._layout.place_shared(x.value) for x in shared]
        return substitute(run, [x.as_shapes() for x in shared])

    def _prepare(self, run: AbstractRun) -> Report:
        """Gets ready to advance `run`, and returns the shapes of its report."""
        layout = self._layout
        if self._session.steps_all_members:
            self._block = layout.share
        else:
            self._block = block_size(run, layout)
        if self._block < layout.share:  # A chunk must be long enough to pay for its copying.
            seconds = tree_bytes(run) / layout.groups / _BYTES_PER_CHUNK_SECOND
            self.chunk_seconds = min(max(seconds, CHUNK_SECONDS), _LONGEST_CHUNK_SECONDS)

        def placed(x: Array | np.ndarray | np.generic) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(layout.padded_shape + x.shape[len(layout.shape) :], x.dtype)

        shapes = self._session.prepare(run, map_arrays(placed, run))
        arguments = shapes, self._data, layout, self._lockstep
        if layout.data > 1 and layout.groups > 1:
            refuse_callbacks(*arguments)
        return eqx.filter_eval_shape(for_our_devices(report_of), *arguments)

    def advance(self, iterations: int) -> None:
        """Makes further iterations. 0 of them compiles."""
        self.advance_through([iterations], lambda: None)

    def advance_through(self, counts: Sequence[int], record: Callable[[], None]) -> None:
        """Advances by each count in turn, and calls `record` between them.

        There `iterations`, `totals` and `infinities` are up to date, but the run may be ahead.
        """
        layout = self._layout
        before = self.totals
        padded = np.array([*counts, *[-1] * (self.most_records - len(counts))], np.int32)
        totals = np.zeros(
            (*layout.shape, self.most_records, *before.array.shape[-2:]), before.array.dtype
        )
        totals[..., 0, :, :] = before.array
        self._session.begin_chunk(self._run, sum(counts))
        (run, *results), error = self._session.call(
            tuned_jit(advance, donate="all-except-first"),
            self._data,
            self._session.connect(self._donated()),
            layout.pad(totals),
            padded,
            layout,
            self._block,
            self._lockstep,
        )
        self._run = self._session.disconnect(run, self.totals)
        totals, infinities = map(layout.to_host, tree_to_host(results))
        for i, count in enumerate(counts):
            if i > 0:
                record()
            self.totals = dataclasses.replace(self.totals, array=totals[..., i, :, :])
            self.infinities = infinities[..., i]
            if error is not None:  # Only the iterations that got their steps have been made.
                count = int(
                    (self.totals.sums()["collections"] - before.sums()["collections"]).max()
                )
            self.iterations += count
        self.is_intact = True
        if error is not None:
            raise error

    def _donated(self) -> AbstractRun:
        """The placed run, for a call that updates it in place."""
        self._run = self._shown.safe_to_donate(self._run)
        self.is_intact = False
        return self._run

    def evolve(self, f: Callable[[Tree, Layout], Tree]) -> np.ndarray:
        """Donates the placed run to `f(run, layout) -> (run, parents)`, and returns the parents."""
        self._run, parents = f(self._donated(), self._layout)
        self._lockstep = _in_lockstep(self._run)
        self.is_intact = True
        parents = to_host(parents)
        self._session.note_parents(parents)
        return parents

    def replace(self, run: AbstractRun) -> None:
        """Goes on with a changed run. Only the arrays that are new to the engine are copied."""
        self._lockstep = _in_lockstep(run)
        run = self._take_shared(run)
        if (names := Totals.zeros((), self._prepare(run)).names) != self.totals.names:
            odd = sorted(set(names) ^ set(self.totals.names))
            raise ValueError(
                f"A callback returned a run that reports other numbers than the history has: {odd}."
                " Stop there, and call `train` again with the new run."
            )
        if self._layout.keeps_shape:
            own = {id(x): x for x in jax.tree.leaves(self._run)}
        else:
            own = {}
        self._run = map_arrays(
            lambda x: own.pop(id(x)) if id(x) in own else self._layout.place(x, consume=False), run
        )

    def read(self, where: Callable[[Tree], Tree]) -> Tree:
        """The arrays `where(run)` in NumPy, without the cost of putting the whole run together."""
        return jax.tree.map(self._layout.to_host, where(self._run))

    def inspect(self, f: Callable[[Tree], None]) -> None:
        """Shows `f` the run as it lies on the devices, where some members may stand twice."""
        f(self._run)

    def run(self, *, final: bool = False, keep_usable: bool = False) -> AbstractRun:
        """The run so far. After a `final` call, the engine must not be used again.

        With `keep_usable`, later iterations leave its arrays alone, unless the run was donated.
        """
        if final:
            run = self._layout.restore(self._run, consume=not self._shown.is_referenced())
            run = self._with_shared(run)
        elif keep_usable and not self._donate:
            run = self._layout.restore_on_demand(self._with_shared(self._shown.share(self._run)))
        else:
            run = self._layout.restore_on_demand(self._with_shared(self._run))
        self._session.note_handed_out(run, may_change=keep_usable)
        return run

    def _with_shared(self, run: AbstractRun) -> AbstractRun:
        return substitute(run, self._shared) if self._shared else run


def _check_copy_fits(run: AbstractRun, devices: int) -> None:
    """Checks the device that holds most of `run`, and that gets its share of a copy."""
    needed = 2 * tree_bytes(run)
    if accelerator_bytes() is not None:
        arrays = [x for x in jax.tree.leaves(run) if isinstance(x, jax.Array)]
        held = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)
        needed = held + tree_bytes(run) // devices
    remedy = "pass `donate=True`, or lower the buffer's `capacity`"
    check_fits(needed, "The run, and the copy that keeps it usable,", remedy)


def _in_lockstep(run: AbstractRun) -> bool:
    """`run._in_lockstep()`, which needs numbers of all members. Other processes may hold some."""

    def gather(array: Leaf) -> Leaf:
        is_needed = is_global(array) and array.shape == run.population_shape
        return to_local(array) if is_needed else array

    return map_arrays(gather, run)._in_lockstep()
