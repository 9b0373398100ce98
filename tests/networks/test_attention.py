"""The attention cell: one step against a NumPy model, and a sequence against its steps."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, assert_close, assert_same
from .test_cells import Elman

WINDOW = 4
# Episodes of one step, one longer than the window, and one that ends with the sequence.
ENDS = jnp.array([0, 1, 1, 0, 0, 0, 0, 0, 0, 1, 0, 1], bool)
INPUTS, NEXT_INPUTS = jr.normal(KEY, (2, len(ENDS), 3))


def small_cell(num_layers=2):
    sizes = {"window": WINDOW, "num_heads": 2, "latent_size": 3}
    return rl.AttentionCell(3, 5, **sizes, num_layers=num_layers, key=KEY)


def by_steps(cell, inputs, next_inputs, state, ends):
    def one(state, given):
        x, next_x, end = given
        state = cell(x, state)
        fresh = jax.tree.map(lambda a, b: jnp.where(end, a, b), cell.initial_state(), state)
        return fresh, (state, cell(next_x, state)[0])

    _, (states, next_outputs) = jax.lax.scan(one, state, (inputs, next_inputs, ends))
    return states[0], next_outputs, jax.tree.map(lambda x: x[-1], states)


def by_numpy(cell, episode):
    """Each layer attends to its own inputs of the last `WINDOW` steps, with no cache."""

    def dense(linear, x):
        return np.asarray(linear(jnp.asarray(x)), float)

    def gate(gru, y, x):
        return np.asarray(gru(jnp.maximum(y, 0), jnp.asarray(x)), float)

    def norm(x):
        return (x - x.mean()) / np.sqrt(x.var() + 1e-5)

    stream = [dense(cell.embedding, x) for x in episode]
    for layer in cell.layers:
        latents, outputs = [dense(layer.to_latent, x) for x in stream], []
        for t, x in enumerate(stream):
            seen = np.array(latents[max(t - WINDOW + 1, 0) : t + 1][::-1])
            heads = []
            for query, bias in zip(
                dense(layer.to_queries, norm(x)).reshape(2, 3), layer.distance_bias
            ):
                weights = np.exp(seen @ query / np.sqrt(3) + np.asarray(bias)[: len(seen)])
                heads.append(weights @ seen / weights.sum())
            x = gate(layer.attention_gate, dense(layer.from_heads, np.concatenate(heads)), x)
            hidden = np.maximum(dense(layer.hidden, norm(x)), 0)
            outputs.append(gate(layer.mlp_gate, dense(layer.from_hidden, hidden), x))
        stream = outputs
    return np.array(stream)


def test_steps_give_what_attention_without_a_cache_does():
    cell = small_cell()
    no_end = jnp.zeros_like(ENDS)
    outputs, _, _ = jax.jit(by_steps)(cell, INPUTS, INPUTS, cell.initial_state(), no_end)
    np.testing.assert_allclose(outputs, by_numpy(cell, INPUTS), atol=1e-5)


@pytest.mark.parametrize("length", [2, len(ENDS)])
def test_a_sequence_has_the_outputs_and_the_last_state_of_its_steps(length):
    @eqx.filter_jit
    def outcome(run, cell):
        state = cell(INPUTS[-1], cell.initial_state())  # An episode is under way.
        return run(cell, INPUTS[:length], NEXT_INPUTS[:length], state, ENDS[:length])

    cell = small_cell()
    assert_close(outcome(rl.AttentionCell.sequence, cell), outcome(by_steps, cell), 1e-5)


@pytest.mark.slow
def test_a_sequence_has_the_gradients_of_its_steps():
    @eqx.filter_jit
    def outcome(run):
        def loss(arguments):
            cell, inputs = arguments
            outputs, _, _ = run(cell, inputs, NEXT_INPUTS, cell.initial_state(), ENDS)
            return jnp.sin(3.0 * outputs).sum()

        return eqx.filter_grad(loss)((cell, INPUTS))

    cell = small_cell(num_layers=1)
    assert_close(outcome(rl.AttentionCell.sequence), outcome(by_steps), 1e-4)


def test_a_step_sees_its_window_of_its_own_episode_and_nothing_else():
    cell = small_cell(num_layers=1)

    @jax.jit
    def outputs(inputs):
        return cell.sequence(inputs, NEXT_INPUTS, cell.initial_state(), ENDS)[0]

    is_seen = jax.jacobian(outputs)(INPUTS).any((1, 3))
    episodes = np.cumsum(ENDS) - ENDS
    distances = np.subtract.outer(*[np.arange(len(ENDS))] * 2)
    expected = np.equal.outer(episodes, episodes) & (distances >= 0) & (distances < WINDOW)
    np.testing.assert_array_equal(is_seen, expected)
    assert_same(outputs(INPUTS.at[:3].set(jnp.nan))[3:], outputs(INPUTS)[3:])


def test_a_sequence_takes_no_loop():
    cell = small_cell()
    program = jax.make_jaxpr(cell.sequence)(INPUTS, INPUTS, cell.initial_state(), ENDS)
    assert "scan" not in str(program) and "while" not in str(program)


def test_a_cell_whose_sequence_is_something_else_is_refused():
    class Named(Elman):
        def sequence(self, x):
            return x

    with pytest.raises(ValueError, match="give it another name"):
        rl.RecurrentEncoder(rl.Box(-1, 1, (1,)), Named, size=2, key=KEY)


@pytest.mark.parametrize("name, value", [("window", 1), ("num_layers", 0), ("num_heads", 0)])
def test_a_size_that_leaves_nothing_to_attend_with_is_refused(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        rl.AttentionCell(3, 5, **{name: value}, key=KEY)
