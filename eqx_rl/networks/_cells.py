"""Recurrent cells: Equinox's convention for them, and a linear one of our own."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core._calls import call
from ..core._weights import Frozen
from ..support._arguments import as_count
from ..support._tree import as_arrays, conform, default_float, describe, replace, select
from ..support._types import CellState, Count, Key, Network, Tree
from . import _gated_cells as gated
from ._gated_cells import output_of
from ._mlp import Linear, cast


def _keeping_logits(size: int) -> Float[Array, " size"]:
    """Biases for the gate that keeps the state, after Tallec and Ollivier (2018).

    At first the units remember for anything from one step, which shows how fast an input changes,
    to about 150. With biases of 0, an input and its gradient would halve at each step.
    """
    return jnp.linspace(-3.0, 5.0, size)


@final
class MinGRUCell(eqx.Module):
    """A GRU whose gate and candidate depend on the input alone (minGRU; Feng et al., 2024).

    The new state is `k * state + (1 - k) * (W x + b)`, with `k = sigmoid(V x + c)`. That is linear
    in the state, so a sequence of `n` steps trains in `log n` rounds of an associative scan.

    Example:
        ```python
        run = rl.presets.ppo(env, recurrent=rl.MinGRUCell, key=key)
        ```
    """

    linear: Linear
    input_size: int = eqx.field(static=True)
    hidden_size: int = eqx.field(static=True)

    def __init__(self, input_size: Count, hidden_size: Count, *, key: Key):
        self.input_size = as_count(input_size, "input_size")
        self.hidden_size = size = as_count(hidden_size, "hidden_size")
        linear = Linear(self.input_size, 2 * size, key=key)
        self.linear = replace(linear, bias=linear.bias.at[:size].set(_keeping_logits(size)))

    def coefficients(
        self, x: Float[Array, " input_size"]
    ) -> tuple[Float[Array, " hidden_size"], Float[Array, " hidden_size"]]:
        """`(a, b)`, such that the new state is `a * state + b`."""
        logits, candidate = jnp.split(self.linear(x), 2)
        kept = jax.nn.sigmoid(logits)
        return kept, (1 - kept) * candidate

    def __call__(
        self, x: Float[Array, " input_size"], state: Float[Array, " hidden_size"]
    ) -> Float[Array, " hidden_size"]:
        a, b = self.coefficients(x)
        return a * state + b


def is_cell_maker(cell: object) -> bool:
    is_module = isinstance(cell, eqx.Module) and not isinstance(cell, eqx.Partial)
    return callable(cell) and not is_module


def make_cell(maker: Tree, size: int, key: Key) -> Network:
    """`maker(size, size, key=key)`, with first weights that suit RL if it is Equinox's."""
    cell = maker(size, size, key=key)
    if not gated.fits(cell):
        return cell
    # Equinox draws variances of `1 / (3 * size)`, with which a signal shrinks at every layer.
    cell = replace(cell, weight_ih=cell.weight_ih * 6**0.5, weight_hh=cell.weight_hh * 3**0.5)
    if not cell.use_bias:
        return cell
    logits = _keeping_logits(size := cell.hidden_size).astype(cell.bias.dtype)
    bias = cell.bias.at[size : 2 * size].set(logits)
    if isinstance(cell, eqx.nn.LSTMCell):  # Its input gate is apart from its forget gate.
        bias = bias.at[:size].set(-logits)
    return replace(cell, bias=bias)


def is_linear(cell: Network) -> bool:
    return callable(getattr(cell, "coefficients", None))


def has_sequence_form(cell: Network) -> bool:
    return callable(getattr(cell, "sequence", None))


def has_own_start(cell: Network) -> bool:
    return callable(getattr(cell, "initial_state", None))


def own_start(cell: Network) -> CellState:
    return cast(as_arrays(cell.initial_state()), default_float())


def first_state(cell: Network) -> CellState:
    """Always zeros. A cell with an `initial_state` gets a flag that says whether it has begun.

    That state is then read in the first step, so it has a gradient wherever a sequence begins.
    """
    if has_own_start(cell):
        return jax.tree.map(jnp.zeros_like, own_start(cell)), jnp.array(False)
    zeros = jnp.zeros(cell.hidden_size, default_float())
    is_lstm = isinstance(cell.module if isinstance(cell, Frozen) else cell, eqx.nn.LSTMCell)
    return (zeros, zeros) if is_lstm else zeros


def next_state(cell: Network, x: Array, state: CellState) -> CellState:
    if gated.fits(cell):
        return gated.step(cell, x, state)
    if has_own_start(cell):
        return _advance(cell, x, select(state[1], state[0], own_start(cell))), jnp.array(True)
    return _advance(cell, x, state)


def _advance(cell: Network, x: Array, state: CellState) -> CellState:
    if is_linear(cell):  # So that acting cannot disagree with learning.
        a, b = conform(tuple(cell.coefficients(x)), (state, state), "coefficients(x)")
        return a * state + b
    return conform(call(cell, x, state), state, "state")


def check_cell(cell: Network) -> None:
    sizes: list[Tree] = [getattr(cell, name, None) for name in ("input_size", "hidden_size")]
    is_module = isinstance(cell, eqx.Module)
    if not (is_module and all(isinstance(x, int) for x in sizes)):
        raise TypeError(
            "A cell must be a module with integers `input_size` and `hidden_size`, such as "
            "`eqx.nn.LSTMCell(64, 64, key=key)`, or the class of one; a preset's `recurrent` may "
            f"also be True or False. Got {describe(cell)}."
        )
    x = jnp.zeros(sizes[0], default_float())
    state = first_state(cell)
    shown = state[0] if has_own_start(cell) else state
    if isinstance(shown, dict) or output_of(state).shape != (sizes[1],):
        raise ValueError(
            f"A cell's state must be its output, a vector of `hidden_size`, {sizes[1]}, or a tuple "
            f"that begins with that. Got {describe(shown)}."
        )
    try:
        eqx.filter_eval_shape(next_state, cell, x, state)
    except Exception as error:
        raise ValueError(
            f"`cell(x, state)` must give the next state, like {describe(shown)}, for an input "
            f"{describe(x)}. For a state of another form, give the cell a method "
            f"`initial_state()`. It raised {error!r}."
        ) from error
    if has_sequence_form(cell):
        _check_sequence_form(cell, x, shown)


def _check_sequence_form(cell: Network, x: Array, state: CellState) -> None:
    def run(cell: Network) -> Tree:
        outputs = output_of(state)[None]
        results = cell.sequence(x[None], x[None], state, jnp.zeros(1, bool))
        return conform(tuple(results), (outputs, outputs, state), "sequence(...)")

    try:
        eqx.filter_eval_shape(run, cell)
    except Exception as error:
        raise ValueError(
            "A cell's `sequence(inputs, next_inputs, state, ends)` must give the outputs for both "
            "inputs and the last state, as that of `rl.AttentionCell` does. If yours is something "
            f"else, give it another name. It raised {error!r}."
        ) from error
