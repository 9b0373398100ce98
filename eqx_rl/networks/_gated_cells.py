"""Equinox's GRU and LSTM cells, with the same results in forms that XLA computes faster.

A step has six matrix products, forward and back. Along a sequence only two of them wait for the
step before, so the other four are made once, for all steps.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..support._types import CellState, Network, Tree
from ._mlp import cast

PerGate: TypeAlias = list[Array]
Gates: TypeAlias = Callable[[PerGate, PerGate, Tree], Tree]
"""The next state, from the projections of the input and of the last output, and from the state."""


def _gru(of_input: PerGate, of_output: PerGate, state: Array) -> Array:
    xr, xz, xn = of_input
    hr, hz, hn = of_output
    candidate = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
    return candidate + jax.nn.sigmoid(xz + hz) * (state - candidate)


def _lstm(of_input: PerGate, of_output: PerGate, state: CellState) -> tuple[Array, Array]:
    admit, keep, candidate, show = map(jnp.add, of_input, of_output)
    content = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
    return jax.nn.sigmoid(show) * jnp.tanh(content), content


_GATES: dict[type, Gates] = {eqx.nn.GRUCell: _gru, eqx.nn.LSTMCell: _lstm}


def fits(cell: object) -> bool:
    return type(cell) in _GATES


def output_of(state: CellState) -> Array:
    return jax.tree.leaves(state)[0]


def _biases(cell: Network) -> tuple[Array, Array]:
    """For the projections of the input and of the output."""
    zeros = jnp.zeros(len(cell.weight_hh), cell.weight_hh.dtype)
    if cell.use_bias and _GATES[type(cell)] is _gru:
        return cell.bias, zeros.at[-cell.hidden_size :].set(cell.bias_n)
    return cell.bias if cell.use_bias else zeros, zeros


def _project(x: Array, weight: Array, bias: Array) -> Array:
    """Under `vmap`, `weight @ x` would put the batch last, where the gates are not vectorised."""
    return jnp.inner(x, weight) + jnp.expand_dims(bias, range(x.ndim - 1))


def _per_gate(projection: Array, state: CellState) -> PerGate:
    return jnp.split(projection, projection.shape[-1] // output_of(state).shape[-1], -1)


def step(cell: Network, x: Float[Array, " input_size"], state: CellState) -> CellState:
    cell = cast(cell, x.dtype)
    both = map(_project, (x, output_of(state)), (cell.weight_ih, cell.weight_hh), _biases(cell))
    of_input, of_output = (_per_gate(projection, state) for projection in both)
    return _GATES[type(cell)](of_input, of_output, state)


def scan(
    cell: Network,
    inputs: Float[Array, "steps sequences input_size"],
    first: CellState,
    ends: Bool[Array, "steps sequences"],
) -> CellState:
    cell = cast(cell, inputs.dtype)
    input_bias, bias = _biases(cell)
    of_inputs = _project(inputs, cell.weight_ih, input_bias)
    return _recur(_GATES[type(cell)], cell.weight_hh, bias, of_inputs, first, ends[..., None])


def _zero_where(ends: Array, state: CellState) -> CellState:
    return jax.tree.map(lambda x: jnp.where(ends, 0, x), state)


def _forward(
    gates: Gates, weight: Array, bias: Array, of_inputs: Array, first: CellState, ends: Array
) -> tuple[Tree, Tree]:
    # XLA's CPU code is not vectorised where a loop slices out a step and then a gate.
    per_gate = _per_gate(of_inputs, first)
    transposed = weight.T

    def one(state: CellState, given: tuple[PerGate, Array]) -> tuple[Tree, Tree]:
        of_output = output_of(state) @ transposed + bias[None]
        state = gates(given[0], _per_gate(of_output, state), state)
        return _zero_where(given[1], state), (state, of_output)

    states, of_outputs = lax.scan(one, first, (per_gate, ends))[1]
    return states, (weight, per_gate, _per_gate(of_outputs, first), first, states, ends)


def _backward(gates: Gates, saved: Tree, d_states: CellState) -> Tree:
    def one(d_later: CellState, given: Tree) -> tuple[Tree, Tree]:
        arguments, ends, d_own = given
        d_state = jax.tree.map(jnp.add, d_own, _zero_where(ends, d_later))
        *d_projections, d_before = jax.vjp(gates, *arguments)[1](d_state)
        d_input, d_output = (jnp.concatenate(x, -1) for x in d_projections)
        (d_shown, *d_rest), structure = jax.tree.flatten(d_before)
        return structure.unflatten([d_shown + d_output @ weight, *d_rest]), (d_input, d_output)

    def shift(first: Array, later: Array) -> Array:
        return jnp.concatenate([first[None], later[:-1]])

    weight, of_inputs, of_outputs, first, states, ends = saved
    before = jax.tree.map(shift, first, _zero_where(ends, states))
    given = (of_inputs, of_outputs, before), ends, d_states
    d_last = jax.tree.map(jnp.zeros_like, first)
    d_first, (d_inputs, d_outputs) = lax.scan(one, d_last, given, reverse=True)
    d_weight = jnp.einsum("tsg,tsh->gh", d_outputs, output_of(before))
    return d_weight, d_outputs.sum((0, 1)), d_inputs, d_first, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recur(gates: Gates, *arguments: Tree) -> CellState:
    return _forward(gates, *arguments)[0]


_recur.defvjp(_forward, _backward)
