import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.core._sums import Counter

from ..helpers import KEY, assert_close, assert_same, keys


def mlp(key, width=4, **settings):
    return eqx.nn.MLP(2, 2, width, 1, key=key, **settings)


def test_stack_is_a_vmapped_constructor_and_member_undoes_it():
    members = [rl.DQN(mlp(key)) for key in keys(3)]
    population = rl.stack(members)
    assert population.population_shape == (3,)
    assert_close(population, eqx.filter_vmap(lambda key: rl.DQN(mlp(key)))(keys(3)))
    assert_same(rl.member(population, -1), members[2])
    assert_same(eqx.filter_jit(rl.member)(population, jnp.int32(1)), members[1])
    assert_same(rl.member(rl.stack([population, population]), (1, 2)), members[2])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: rl.DQN(mlp(KEY, width=5)), r"layers\[0\].weight` is float32\[4, 2\].*\[5, 2\]"),
        (lambda: rl.DQN(mlp(KEY), double=False), r"\.double` is True.*False"),
        (lambda: rl.DQN(mlp(KEY, activation=jnp.tanh)), r"\.activation`"),
        (lambda: rl.DQN(mlp(KEY), epsilon=0.1), r"\.epsilon` is a LinearSchedule.*float32"),
        (lambda: rl.DQN(mlp(KEY), max_grad_norm=1.0), r"\.max_grad_norm` is None"),
    ],
)
def test_stack_names_what_differs(other, message):
    with pytest.raises(ValueError, match=message):
        rl.stack([rl.DQN(mlp(KEY)), other()])


def test_bad_populations_are_refused():
    agent = rl.DQN(mlp(KEY))
    with pytest.raises(ValueError, match="empty"):
        rl.stack([])
    with pytest.raises(IndexError, match="no member 2 in a population of 2"):
        rl.member(rl.stack([agent, agent]), 2)
    with pytest.raises(ValueError, match="no member 0"):
        rl.member(agent, 0)
    with pytest.raises(TypeError, match=r"rl\.stack"):
        rl.member([agent, agent], 0)


def test_scan_carries_function_leaves_and_gives_each_step_a_key():
    def step(carry, key):
        network, total = carry
        return (network, total + network(jnp.ones(2))), jr.uniform(key)

    (_, total), draws = rl.scan(step, (mlp(KEY), jnp.zeros(2)), 5.0, key=jr.PRNGKey(0))
    np.testing.assert_allclose(total, 5 * mlp(KEY)(jnp.ones(2)), rtol=1e-6)
    np.testing.assert_array_equal(draws, jax.vmap(jr.uniform)(keys(5)))


def test_scan_refuses_to_drop_a_change_to_a_python_number():
    with pytest.raises(TypeError, match=r"jnp\.asarray"):
        rl.scan(lambda count, key: (count + 1, None), 0, 3, key=KEY)


@pytest.mark.parametrize(("start", "end"), [(2**31 - 2, 2_147_483_650), (2**32 - 2, 2**32 + 2)])
def test_counter_outlives_32_bits(start, end):
    counter = jax.jit(lambda counter: counter.add(4))(Counter(start))
    assert counter.on_host() == end and counter.reached(2**31 - 1)
