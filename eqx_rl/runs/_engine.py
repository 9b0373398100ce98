"""Holding a run on the devices while `train` advances it, a chunk of iterations at a time."""

import abc
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from ..backend._layout import Layout
from ..backend._memory import accelerator_bytes, check_fits, tree_bytes
from ..backend._processes import is_global, to_host, to_local
from ..backend._shared import shared_in, substitute
from ..support._tree import map_arrays
from ..support._types import Tree
from ._donation import CopyBeforeDonating
from ._totals import Report, Totals

CHUNK_SECONDS = 0.5


class AbstractEngine(abc.ABC):
    """Holds a run for `train`, and updates it in place. Each source of experience has its kind.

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
    most_records: int = 1

    def __init__(self, run: Tree, *, donate: bool, consume: bool, data_devices: int = 1):
        self._layout = layout = Layout.of(run.population_shape, data_devices)
        self._donate, self._shown = donate, CopyBeforeDonating()
        if not consume:
            _check_copy_fits(run, layout.groups)
        self._lockstep, self._shared = _in_lockstep(run), []
        run = self._take_shared(run)
        # Tracing first brings out any error before a donated run has been touched.
        self.totals = Totals.zeros(layout.shape, self._prepare(run))
        self.infinities = np.zeros(layout.shape, np.float32)
        self._run = layout.place(run, consume=consume)

    def _take_shared(self, run: Tree) -> Tree:
        """Moves the data that the members share out of `run`, and into `_data` on the devices."""
        shared = shared_in(run)
        if not shared or shared != self._shared:
            self._shared, self._data = shared, [self._layout.place_shared(x.value) for x in shared]
        return substitute(run, [x.as_shapes() for x in shared])

    @abc.abstractmethod
    def _prepare(self, run: Tree) -> Report:
        """Gets ready to advance `run`, and returns the shapes of its report."""

    @abc.abstractmethod
    def advance(self, iterations: int) -> None:
        """Makes further iterations. 0 of them compiles."""

    def advance_through(self, counts: Sequence[int], record: Callable[[], None]) -> None:
        """Advances by each count in turn, and calls `record` between them.

        There `iterations`, `totals` and `infinities` are up to date, but the run may be ahead.
        """
        (count,) = counts
        self.advance(count)

    def _donated(self) -> Tree:
        """The placed run, for a call that updates it in place."""
        self._run, self.is_intact = self._shown.safe_to_donate(self._run), False
        return self._run

    def evolve(self, f: Callable[[Tree, Layout], Tree]) -> np.ndarray:
        """Donates the placed run to `f(run, layout) -> (run, parents)`, and returns the parents."""
        self._run, parents = f(self._donated(), self._layout)
        self._lockstep, self.is_intact = _in_lockstep(self._run), True
        return to_host(parents)

    def replace(self, run: Tree) -> None:
        """Goes on with a changed run. Only the arrays that are new to the engine are copied."""
        self._lockstep, run = _in_lockstep(run), self._take_shared(run)
        if (names := Totals.zeros((), self._prepare(run)).names) != self.totals.names:
            odd = sorted(set(names) ^ set(self.totals.names))
            raise ValueError(
                f"A callback returned a run that reports other numbers than the history has: {odd}."
                " Stop there, and call `train` again with the new run."
            )
        own = {id(x): x for x in jax.tree.leaves(self._run)} if self._layout.keeps_shape else {}
        self._run = map_arrays(
            lambda x: own.pop(id(x)) if id(x) in own else self._layout.place(x, consume=False), run
        )

    def read(self, where: Callable[[Tree], Tree]) -> Tree:
        """The arrays `where(run)` in NumPy, without the cost of putting the whole run together."""
        return jax.tree.map(self._layout.to_host, where(self._run))

    def inspect(self, f: Callable[[Tree], None]) -> None:
        """Shows `f` the run as it lies on the devices, where some members may stand twice."""
        f(self._run)

    def run(self, *, final: bool = False, keep_usable: bool = False) -> Tree:
        """The run so far. After a `final` call, the engine must not be used again.

        With `keep_usable`, later iterations leave its arrays alone, unless the run was donated.
        """
        if final:
            run = self._layout.restore(self._run, consume=not self._shown.is_referenced())
            return substitute(run, self._shared) if self._shared else run
        run = self._shown.share(self._run) if keep_usable and not self._donate else self._run
        return self._layout.restore_on_demand(
            substitute(run, self._shared) if self._shared else run
        )


def _check_copy_fits(run: Tree, devices: int) -> None:
    """Checks the device that holds most of `run`, and that gets its share of a copy."""
    needed = 2 * tree_bytes(run)
    if accelerator_bytes() is not None:
        arrays = [x for x in jax.tree.leaves(run) if isinstance(x, jax.Array)]
        held = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)
        needed = held + tree_bytes(run) // devices
    remedy = "pass `donate=True`, or lower the buffer's `capacity`"
    check_fits(needed, "The run, and the copy that keeps it usable,", remedy)


def _in_lockstep(run: Tree) -> bool:
    """`run._in_lockstep()`, which needs numbers of all members. Other processes may hold some."""

    def gather(array: Tree) -> Tree:
        is_needed = is_global(array) and array.shape == run.population_shape
        return to_local(array) if is_needed else array

    return map_arrays(gather, run)._in_lockstep()
