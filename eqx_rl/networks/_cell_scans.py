"""Running a cell along sequences in which episodes end, in the fastest form that it allows.

All arrays here have the leading axes `[steps, sequences]`, and a first state `[sequences]`.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..core._data import flatten_steps
from ..support._tree import select
from ..support._types import CellState, Network, Tree
from . import _gated_cells as gated
from ._cells import first_state, has_own_start, has_sequence_form, is_linear, next_state, own_start
from ._gated_cells import output_of

Inputs = Float[Array, "steps sequences input_size"]
Outputs = Float[Array, "steps sequences hidden_size"]
Ends = Bool[Array, "steps sequences"]


def replay_cell(
    cell: Network, inputs: Inputs, next_inputs: Inputs, state: CellState, ends: Ends
) -> tuple[Outputs, Outputs, CellState]:
    """Each step's output, that of a further step on its `next_inputs`, and the last state.

    The step after one that `ends` an episode begins afresh. So its input is no successor, which is
    why those are given apart.
    """
    if has_sequence_form(cell):
        return _by_own_form(cell, inputs, next_inputs, state, ends)
    states = scan_cell(cell, inputs, state, ends)
    step = jax.vmap(lambda x, state: output_of(next_state(cell, x, state)))
    outputs = output_of(states)
    next_outputs = step(*flatten_steps((next_inputs, states))).reshape(outputs.shape)
    return outputs, next_outputs, jax.tree.map(lambda x: x[-1], states)


def _by_own_form(
    cell: Network, inputs: Inputs, next_inputs: Inputs, state: CellState, ends: Ends
) -> tuple[Outputs, Outputs, CellState]:
    each_sequence = jax.vmap(cell.sequence, in_axes=(1, 1, 0, 1), out_axes=(1, 1, 0))
    if not has_own_start(cell):
        return each_sequence(inputs, next_inputs, state, ends)
    outputs, next_outputs, last = each_sequence(inputs, next_inputs, _begun(cell, state), ends)
    return outputs, next_outputs, (last, jnp.ones_like(ends[0]))


def _begun(cell: Network, state: CellState) -> CellState:
    """For a cell with an `initial_state`: its own state in each sequence, without our flag."""
    own, has_begun = state
    return jax.vmap(select, (0, 0, None))(has_begun, own, own_start(cell))


def scan_cell(cell: Network, inputs: Inputs, state: CellState, ends: Ends) -> CellState:
    """The state after each step."""
    if is_linear(cell) and has_own_start(cell):
        states = _associative(cell, inputs, _begun(cell, state), own_start(cell), ends)
        return states, jnp.ones_like(ends)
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
