"""Running a cell along sequences in which episodes end, in the fastest form that it allows.

All arrays here have the leading axes `[steps, sequences]`, and a first state `[sequences]`.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..support._tree import select
from ..support._types import CellState, Network, Tree
from . import _gated_cells as gated
from ._cells import first_state, has_own_start, is_linear, next_state, own_start

Inputs = Float[Array, "steps sequences input_size"]
Ends = Bool[Array, "steps sequences"]


def scan_cell(cell: Network, inputs: Inputs, state: CellState, ends: Ends) -> CellState:
    """The state after each step. The step after one that `ends` an episode begins afresh."""
    if is_linear(cell) and has_own_start(cell):
        fresh = own_start(cell)
        first = jax.vmap(select, (0, 0, None))(state[1], state[0], fresh)
        return _associative(cell, inputs, first, fresh, ends), jnp.ones_like(ends)
    if is_linear(cell):
        return _associative(cell, inputs, state, first_state(cell), ends)
    if gated.fits(cell):
        return gated.scan(cell, inputs, state, ends)
    return _step_by_step(cell, inputs, state, ends)


def _step_by_step(cell: Network, inputs: Inputs, state: CellState, ends: Ends) -> CellState:
    @jax.vmap
    def step(state: CellState, given: tuple[Array, Array]) -> tuple[CellState, CellState]:
        state = next_state(cell, given[0], state)
        return select(given[1], first_state(cell), state), state

    return lax.scan(step, state, (inputs, ends))[1]


def _associative(cell: Network, inputs: Inputs, state: Array, fresh: Array, ends: Ends) -> Array:
    """For a cell that is `a * state + b`. Two such steps in a row are again one such step."""

    def compose(earlier: Tree, later: Tree) -> Tree:
        a, b, had_start = earlier
        later_a, later_b, has_start = later
        # A factor of 0 would let a NaN through to the next episode.
        b = later_a * jnp.where(has_start, 0, b) + later_b
        return later_a * jnp.where(has_start, 0, a), b, had_start | has_start

    a, b = jax.vmap(jax.vmap(cell.coefficients))(inputs)
    starts = jnp.concatenate([jnp.zeros_like(ends[:1]), ends[:-1]])[..., None]
    before = jnp.where(starts, fresh[None, None], 0).at[0].set(state)
    return lax.associative_scan(compose, (a, a * before + b, starts))[1]
