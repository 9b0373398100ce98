"""A chunk of iterations as one compiled loop, whatever the run and its source."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from ..backend._compile import for_our_devices
from ..backend._layout import Layout
from ..backend._loops import any_member, loop
from ..backend._memory import tree_bytes
from ..backend._shared import reshared, substitute
from ..core._divergence import count_infinities
from ..support._tree import is_shaped
from ..support._types import Tree
from ._dataset import Recorded
from ._run import AbstractRun, Collected
from ._totals import Report, add_report

_CACHE_BYTES = 2**20
_COPY_BYTES = 2**26


def advance(
    data: Recorded,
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

    def chunk(carry: Tree, counts: Array, data: Recorded) -> Tree:
        def iterate(carry: tuple[AbstractRun, Array]) -> tuple[AbstractRun, Array]:
            return _iterate(*carry, data, lockstep)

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


def block_size(run: AbstractRun, layout: Layout) -> int:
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


def _iterate(run: AbstractRun, totals: Array, data: Recorded, lockstep: bool) -> tuple[Tree, Array]:
    collected = _collect_ahead(run)

    def learn(carry: tuple[AbstractRun, Array]) -> tuple[AbstractRun, Array]:
        run, totals = carry
        run, report = _step(run, data, lockstep, collected)
        return run, add_report(totals, report)

    if collected is None:
        return learn((run, totals))
    # A loop of no turns leaves the buffer in place, where a `cond` would copy it.
    _, source = collected
    return loop(any_member(source.has_succeeded).astype(jnp.int32), learn, (run, totals))


def _collect_ahead(run: AbstractRun) -> Collected | None:
    """An iteration's steps, if it has to know that there are any before it changes the run."""
    if not run._source.can_fail:
        return None
    return _collect(run)


# Each has a `jit` of its own, so that finding the shapes of a report costs no second trace.


@eqx.filter_jit
def _collect(run: AbstractRun) -> Collected:
    _, key, _ = run._keys()
    return run._collect(run._behaviour_policy(), key)


@eqx.filter_jit
def _step(
    run: AbstractRun, data: Recorded, lockstep: bool, collected: Collected | None
) -> tuple[AbstractRun, Report]:
    new, report = substitute(run, data)._step(lockstep=lockstep, collected=collected)
    return reshared(new, run), report


@eqx.filter_jit
def report_of(run: AbstractRun, data: Recorded, layout: Layout, lockstep: bool) -> Report:
    def of_member(run: AbstractRun, data: Recorded) -> Report:
        _, report = _step(run, data, lockstep, _collect_ahead(run))
        return report

    return layout.map(of_member, run, data)


def refuse_callbacks(shapes: AbstractRun, data: Recorded, layout: Layout, lockstep: bool) -> None:
    """Lowers a step, so that what JAX cannot partition fails before the run has been donated."""

    arrays, static = eqx.partition(shapes, is_shaped)

    def step_member(run: AbstractRun, data: Recorded) -> Tree:
        return eqx.filter(_step(run, data, lockstep, _collect_ahead(run)), eqx.is_array)

    def step(arrays: Tree, data: Recorded) -> Tree:
        run = eqx.combine(arrays, static)
        return layout.map(step_member, run, data)

    try:
        jax.jit(for_our_devices(step)).lower(arrays, data)
    except NotImplementedError as error:
        error.add_note(
            "With several groups of `data_devices`, a run cannot use callbacks or `eqx.error_if`. "
            "Remove them, or set `data_devices` to 1 or to the number of all devices."
        )
        raise
