"""Advancing a run on the devices, a chunk of iterations at a time."""

import abc
import functools
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..core._memory import check_fits, tree_bytes
from ..core._tree import copy, has_nan, loop
from ..core._types import Tree
from ._devices import Layout
from ._run import AbstractRun, Report

_CACHE_BYTES, _COPY_BYTES = 2**20, 2**26
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


def advance(run: Any, report: Report, count: Any, layout: Layout, lockstep: bool) -> Tree:
    """`count` iterations of a placed run. The count is an array, so one program serves for all."""

    def iterate(carry: tuple[Any, Report]) -> tuple[AbstractRun, Report]:
        run, report = carry[0].step(lockstep=lockstep)
        return run, jax.tree.map(jnp.add, carry[1], report)

    def chunk(carry: tuple[AbstractRun, Report], count: Array) -> Tree:
        run, report = loop(count, iterate, carry)
        return eqx.filter(run, eqx.is_array), report, has_nan(run.agent)

    arrays, report, nan = layout.map(chunk, (run, report), count, in_turn=_go_in_turn(run, layout))
    return eqx.combine(arrays, run), report, nan


def _go_in_turn(run: AbstractRun, layout: Layout) -> bool:
    """Whether a CPU does better to make a whole chunk of one member before the next.

    That pays for agents too large to share a core's cache. It copies each member once a chunk, so
    it is kept to populations for which that costs little.
    """
    large_agents = tree_bytes(run.agent) > _CACHE_BYTES * layout.members
    cheap_to_copy = tree_bytes(run) <= _COPY_BYTES * len(layout.devices)
    return layout.devices[0].platform == "cpu" and large_agents and cheap_to_copy


@functools.cache
def _compiled_advance() -> Callable[..., Tree]:
    tuned = jax.default_backend() == "cpu" and _are_accepted(_CPU_OPTIONS)
    options = _CPU_OPTIONS if tuned else None
    return eqx.filter_jit(advance, donate="all", compiler_options=options)  # pyright: ignore


def _are_accepted(options: dict[str, Any]) -> bool:
    """XLA's options come and go between releases, and an unknown one is an error."""
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


@eqx.filter_jit
def _step(run: Any, layout: Layout) -> Report:
    return layout.map(lambda run: run.step()[1], run)


class AbstractEngine(abc.ABC):
    """Holds a run for `train`, and updates it in place.

    Attributes:
        iterations: How many have been made.
        whole: False while the run has been donated to a call that has not returned.
        metrics: The names of the scalars that the agent reports.
    """

    iterations: int = 0
    whole: bool = True
    metrics: list[str]

    @abc.abstractmethod
    def advance(self, iterations: int) -> None:
        """Makes further iterations. 0 of them compiles."""

    @abc.abstractmethod
    def take_report(self) -> tuple[Report, np.ndarray]:
        """The report on all iterations since the last call, and which agents hold a NaN."""

    @abc.abstractmethod
    def run(self, *, last: bool) -> AbstractRun:
        """The run so far. Unless it was donated, later iterations leave this one usable.

        After a call with `last`, the engine is spent.
        """


def check_copy_fits(run: AbstractRun) -> None:
    check_fits(
        2 * tree_bytes(run),
        "The run, and the copy that keeps it usable,",
        "pass `donate=True`, or lower the buffer's `capacity`",
    )


@final
class Engine(AbstractEngine):
    """The engine of runs in JAX environments, whose chunks never leave the devices."""

    def __init__(self, run: AbstractRun, *, donate: bool):
        self._layout = Layout.of(run.population_shape)
        self._lockstep = run._in_lockstep()
        self._donate, self._lent = donate, False
        if not donate:
            check_copy_fits(run)
        # Tracing first brings out any error before a donated run has been touched.
        placed = jax.tree.map(self._placed_shape, run)
        shapes = eqx.filter_eval_shape(_step, placed, self._layout)
        self.metrics = list(shapes.metrics)
        self._nothing = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        self._report, self._has_nan = self._nothing, np.zeros(self._layout.padded_shape, bool)
        self._run = self._layout.place(run, consume=donate)

    def _placed_shape(self, leaf: Any) -> Any:
        if not eqx.is_array(leaf):
            return leaf
        shape = self._layout.padded_shape + leaf.shape[len(self._layout.shape) :]
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    def advance(self, iterations: int) -> None:
        if self._lent:
            self._run, self._lent = copy(self._run), False
        count, self.whole = np.asarray(iterations, np.int32), False
        self._run, *results = _compiled_advance()(
            self._run, self._report, count, self._layout, self._lockstep
        )
        self._report, self._has_nan = jax.device_get(results)
        self.iterations, self.whole = self.iterations + iterations, True

    def take_report(self) -> tuple[Report, np.ndarray]:
        results = jax.tree.map(self._layout.to_host, (self._report, self._has_nan))
        self._report = self._nothing
        return results

    def run(self, *, last: bool) -> AbstractRun:
        self._lent = not self._donate
        return self._layout.restore(self._run, consume=last)
