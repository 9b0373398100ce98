"""Every way of running a cell along sequences must equal a Python loop over its own call."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.networks._cell_scans import scan_cell
from eqx_rl.networks._cells import first_state, next_state

from ..helpers import KEY, assert_close, assert_same, keys


class Elman(eqx.Module):
    """A user's cell, with a learned first state and a count of its steps."""

    linear: eqx.nn.Linear
    first: jax.Array
    input_size: int = eqx.field(static=True)
    hidden_size: int = eqx.field(static=True)

    def __init__(self, input_size, hidden_size, *, key):
        self.linear = eqx.nn.Linear(input_size + hidden_size, hidden_size, key=key)
        self.first = jnp.full(hidden_size, 0.3)
        self.input_size, self.hidden_size = input_size, hidden_size

    def initial_state(self):
        return self.first, 0

    def __call__(self, x, state):
        output, count = state
        return jnp.tanh(self.linear(jnp.concatenate([x, output])) + 0.1 * count), count + 1


class Leaky(eqx.Module):
    """A user's linear cell, which does not start at 0."""

    rate: jax.Array
    input_size = hidden_size = property(lambda self: len(self.rate))

    def initial_state(self):
        return self.rate

    def coefficients(self, x):
        return self.rate, x

    def __call__(self, x, state):
        return self.rate * state + x


CELLS = {
    "gru": eqx.nn.GRUCell,
    "lstm": eqx.nn.LSTMCell,
    "gru without bias": functools.partial(eqx.nn.GRUCell, use_bias=False),
    "lstm without bias": functools.partial(eqx.nn.LSTMCell, use_bias=False),
    "mingru": rl.MinGRUCell,
    "own": Elman,
    "own linear": lambda *sizes, key: Leaky(jr.uniform(key, (3,))),
}
# Ends at the first and the last step, twice in a row, and never.
ENDS = jnp.array([[1, 0, 0, 0, 0, 0, 1], [0, 0, 1, 1, 0, 0, 0], [0] * 7], bool).T


def case(name):
    cell = CELLS[name](3, 4, key=KEY)
    inputs = jr.normal(KEY, (*ENDS.shape, 3))
    first = jax.vmap(next_state, (None, 0, None))(cell, inputs[0] + 1, first_state(cell))
    # The last sequence begins with an episode.
    return cell, inputs, jax.tree.map(lambda x: x.at[2].set(jnp.zeros_like(x[2])), first)


def by_loop(cell, inputs, first, ends):
    def one(inputs, state, ends):
        states, is_own = [], hasattr(cell, "initial_state")
        fresh = jax.tree.map(jnp.asarray, cell.initial_state()) if is_own else first_state(cell)
        if is_own:
            state = jax.tree.map(functools.partial(jnp.where, state[1]), state[0], fresh)
        for x, end in zip(inputs, ends.tolist()):
            states.append(cell(x, state))
            state = fresh if end else states[-1]
        return (rl.stack(states), jnp.ones(len(ends), bool)) if is_own else rl.stack(states)

    firsts = [jax.tree.map(lambda x, i=i: x[i], first) for i in range(ends.shape[1])]
    each = map(one, inputs.swapaxes(0, 1), firsts, np.asarray(ends).T)
    return jax.tree.map(lambda *xs: jnp.stack(xs, 1), *each)


@pytest.mark.parametrize("name", CELLS)
def test_states_and_gradients_are_those_of_a_loop(name):
    @eqx.filter_jit
    def outcome(run):
        def loss(arguments):
            states = run(*arguments, ENDS)
            return sum(jnp.sin(3.0 * x).sum() for x in jax.tree.leaves(states)), states

        return eqx.filter_grad(loss, has_aux=True)(case(name))

    assert_close(outcome(scan_cell), outcome(by_loop))
    cell, inputs, first = case(name)
    expected = jax.tree.map(lambda x: x[0], by_loop(cell, inputs[:1], first, ENDS[:1]))
    assert_close(jax.vmap(next_state, (None, 0, 0))(cell, inputs[0], first), expected, 1e-6)


@pytest.mark.parametrize("name", ["gru", "lstm", "mingru", "own"])
def test_not_even_a_nan_reaches_the_next_episode_and_no_gradient_the_last(name):
    cell, inputs, first = case(name)
    later = jax.jit(lambda x, first: jax.tree.leaves(scan_cell(cell, x, first, ENDS))[0][4:, 1])
    assert_same(later(inputs.at[:4, 1].set(jnp.nan), first), later(inputs, first))
    slopes = jax.grad(lambda x: later(x, first).sum())(inputs)[:, 1]
    assert not slopes[:4].any() and slopes[4:].all()


def test_a_linear_cell_takes_no_loop_and_stays_exact_over_a_long_sequence():
    cell = rl.MinGRUCell(3, 4, key=KEY)
    inputs, ends = jr.normal(KEY, (1000, 1, 3)), jr.uniform(KEY, (1000, 1)) < 0.005
    arguments = inputs, jnp.ones((1, 4)), ends
    assert "scan" not in str(jax.make_jaxpr(functools.partial(scan_cell, cell))(*arguments))
    weight, bias = (np.asarray(x, float) for x in (cell.linear.weight, cell.linear.bias))
    state, expected = np.ones(4), []
    for x, end in zip(np.asarray(inputs[:, 0]), np.asarray(ends[:, 0])):
        logits, candidate = np.split(x @ weight + bias, 2)
        expected.append(state + (candidate - state) / (1 + np.exp(logits)))
        state = expected[-1] * (not end)
    np.testing.assert_allclose(jax.jit(scan_cell)(cell, *arguments)[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize("kind", [eqx.nn.GRUCell, eqx.nn.LSTMCell, rl.MinGRUCell])
def test_a_new_cell_still_tells_inputs_apart_after_fifty_steps(kind):
    encoder = rl.RecurrentEncoder(rl.Box(-1, 1, (1,)), kind, key=KEY)

    @jax.vmap
    def features(cue):
        obs = jnp.zeros((51, 1)).at[0].set(cue)
        return jax.lax.scan(lambda state, x: encoder.step(x, state)[::-1], encoder.start(), obs)[1]

    gaps = abs(jnp.diff(features(jnp.array([-1.0, 1.0])), axis=0))[0].max(1)
    assert gaps[-1] > gaps[0] / 1000  # With gates that start half open, it is about 1e-10.


def test_a_built_cell_is_kept_as_it_is_and_members_stack():
    cell, space = eqx.nn.LSTMCell(5, 3, key=KEY), rl.Discrete(7)
    encoders = rl.stack([rl.RecurrentEncoder(space, cell, key=key) for key in keys(2)])
    encoder = rl.member(encoders, 1)
    assert_same(encoder.cell, cell)
    assert encoder.step(2, encoder.start())[0].shape == (encoder.size,) == (3,)
    assert rl.RecurrentEncoder(space, Elman, size=6, key=KEY).size == 6
    narrow = jax.tree.map(lambda x: x.astype(jnp.bfloat16), Elman(5, 3, key=KEY))
    for other in rl.Frozen(cell), narrow:
        encoder = rl.RecurrentEncoder(space, other, key=KEY)
        assert encoder.step(2, encoder.start())[0].dtype == jnp.float32


class Pair(eqx.Module):
    input_size = hidden_size = 2

    def __call__(self, x, state):
        return x, x


class Scalar(Pair):
    def coefficients(self, x):
        return 0.5, x


class Keeping(Pair):
    first: object

    def initial_state(self):
        return self.first

    def __call__(self, x, state):
        return state


def test_what_is_no_cell_is_refused(without_type_checks):
    make = functools.partial(rl.RecurrentEncoder, rl.Discrete(2), key=KEY)
    for wrong in "lstm", 64, eqx.nn.Linear(2, 2, key=KEY), eqx.nn.Linear:
        with pytest.raises(TypeError, match=r"`input_size` and `hidden_size`.*LSTMCell"):
            make(wrong)
    with pytest.raises(ValueError, match=r"must give the next state.*initial_state"):
        make(Pair())
    for state in jnp.zeros((2, 2)), {"h": jnp.zeros(2), "c": jnp.zeros(2)}:
        with pytest.raises(ValueError, match="must be its output, a vector of `hidden_size`"):
            make(Keeping(state))
    with pytest.raises(ValueError, match=r"`coefficients\(x\)\[0\]` has shape \(\)"):
        make(Scalar())
    with pytest.raises(TypeError, match="leave `size` out"):
        make(eqx.nn.GRUCell(2, 2, key=KEY), size=3)
    with pytest.raises(ValueError, match="stack cells instead"):
        make(encoder=make())
