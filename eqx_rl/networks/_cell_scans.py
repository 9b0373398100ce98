"""Running a cell along sequences in which episodes end, in the fastest form that it allows.

All arrays here have the leading axes `[steps, sequences]`, and a first state `[sequences]`.
"""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..core._tree import select
from ..core._types import Tree
from ._cells import first_state, next_state, output_of

Inputs = Float[Array, "steps sequences input_size"]
Ends = Bool[Array, "steps sequences"]
Gates = Callable[[Array, Array, Tree], Tree]
"""The next state, from the projections of the input and of the output, and from the state."""


def scan_cell(cell: Tree, inputs: Inputs, state: Tree, ends: Ends) -> Tree:
    """The state after each step. The step after one that `ends` an episode begins afresh."""
    if callable(getattr(cell, "coefficients", None)):
        return _associative(cell, inputs, state, ends)
    if type(cell) in _GATES:
        return _gated(cell, inputs, state, ends)
    return step_by_step(cell, inputs, state, ends)


def step_by_step(cell: Tree, inputs: Inputs, state: Tree, ends: Ends) -> Tree:
    @jax.vmap
    def step(state: Tree, given: tuple[Array, Array]) -> tuple[Tree, Tree]:
        state = next_state(cell, given[0], state)
        return select(given[1], first_state(cell), state), state

    return lax.scan(step, state, (inputs, ends))[1]


def _associative(cell: Tree, inputs: Inputs, state: Array, ends: Ends) -> Array:
    """For a cell that is `a * state + b`. Two such steps in a row are again one such step."""

    def compose(earlier: Tree, later: Tree) -> Tree:
        (a, b, had_start), (later_a, later_b, has_start) = earlier, later
        # A factor of 0 would let a NaN through to the next episode.
        b = later_a * jnp.where(has_start, 0, b) + later_b
        return later_a * jnp.where(has_start, 0, a), b, had_start | has_start

    a, b = jax.vmap(jax.vmap(cell.coefficients))(inputs)
    starts = jnp.concatenate([jnp.zeros_like(ends[:1]), ends[:-1]])[..., None]
    before = jnp.where(starts, first_state(cell)[None, None], 0).at[0].set(state)
    return lax.associative_scan(compose, (a, a * before + b, starts))[1]


def _gru(of_input: Array, of_output: Array, state: Array) -> Array:
    (xr, xz, xn), (hr, hz, hn) = jnp.split(of_input, 3, -1), jnp.split(of_output, 3, -1)
    candidate = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
    return candidate + jax.nn.sigmoid(xz + hz) * (state - candidate)


def _lstm(of_input: Array, of_output: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
    admit, keep, candidate, show = jnp.split(of_input + of_output, 4, -1)
    content = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
    return jax.nn.sigmoid(show) * jnp.tanh(content), content


_GATES: dict[type, Gates] = {eqx.nn.GRUCell: _gru, eqx.nn.LSTMCell: _lstm}


def _gated(cell: Tree, inputs: Inputs, state: Tree, ends: Ends) -> Tree:
    """For Equinox's cells. Of their six matrix products, forward and back, two stay in a loop."""
    of_inputs = jnp.einsum("tsi,gi->tsg", inputs, cell.weight_ih.astype(inputs.dtype))
    bias = jnp.zeros(len(cell.weight_hh), inputs.dtype)
    if cell.use_bias:
        of_inputs += cell.bias.astype(inputs.dtype)[None, None]
        if isinstance(cell, eqx.nn.GRUCell):
            bias = bias.at[-cell.hidden_size :].set(cell.bias_n.astype(inputs.dtype))
    weight = cell.weight_hh.astype(inputs.dtype)
    return _recur(_GATES[type(cell)], weight, bias, of_inputs, state, ends[..., None])


def _zero_where(ends: Array, state: Tree) -> Tree:
    return jax.tree.map(lambda x: jnp.where(ends, 0, x), state)


def _forward(
    gates: Gates, weight: Array, bias: Array, of_inputs: Array, first: Tree, ends: Array
) -> tuple[Tree, Tree]:
    transposed = weight.T

    def step(state: Tree, given: tuple[Array, Array]) -> tuple[Tree, Tree]:
        of_output = output_of(state) @ transposed + bias[None]
        state = gates(given[0], of_output, state)
        return _zero_where(given[1], state), (state, of_output)

    states, of_outputs = lax.scan(step, first, (of_inputs, ends))[1]
    return states, (weight, of_inputs, of_outputs, first, states, ends)


def _backward(gates: Gates, saved: Tree, d_states: Tree) -> Tree:
    weight, of_inputs, of_outputs, first, states, ends = saved
    shift = lambda first, rest: jnp.concatenate([first[None], rest[:-1]])  # noqa: E731
    before = jax.tree.map(shift, first, _zero_where(ends, states))

    def step(d_later: Tree, given: Tree) -> tuple[Tree, Tree]:
        arguments, ends, d_own = given
        d_state = jax.tree.map(jnp.add, d_own, _zero_where(ends, d_later))
        d_input, d_output, d_before = jax.vjp(gates, *arguments)[1](d_state)
        d_before = eqx.tree_at(output_of, d_before, output_of(d_before) + d_output @ weight)
        return d_before, (d_input, d_output)

    given = (of_inputs, of_outputs, before), ends, d_states
    d_last = jax.tree.map(jnp.zeros_like, first)
    d_first, (d_inputs, d_outputs) = lax.scan(step, d_last, given, reverse=True)
    d_weight = jnp.einsum("tsg,tsh->gh", d_outputs, output_of(before))
    return d_weight, d_outputs.sum((0, 1)), d_inputs, d_first, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recur(gates: Gates, *arguments: Tree) -> Tree:
    return _forward(gates, *arguments)[0]


_recur.defvjp(_forward, _backward)
