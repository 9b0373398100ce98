import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import window


@pytest.mark.parametrize(
    ("ends", "target"),
    [({"truncated": [1]}, 4), ({"terminated": [1]}, 2), ({"terminated": [1], "truncated": [1]}, 2)],
)
def test_n_step_stops_at_the_end_of_an_episode(ends, target):
    ahead = rl.n_step(window([1, 2, 100], next_obs=jnp.array([-1.0, 8, -1]), **ends), 0.5)
    assert ahead.reward + ahead.discount * ahead.next_obs == target


def test_n_step_ignores_whatever_lies_beyond_the_mask():
    ahead = rl.n_step(window([5, 6, np.nan], terminated=[2]), 0.5, np.array([True, True, False]))
    assert (ahead.reward, ahead.discount, ahead.next_obs) == (8, 0.25, 2)


@hypothesis.settings(max_examples=60)
@hypothesis.given(st.data(), st.sampled_from([1, 2, 11]), st.sampled_from([0.0, 0.5, 1.0]))
def test_n_step_agrees_with_a_plain_loop(data, n, gamma):
    rewards = data.draw(st.lists(st.integers(-9, 9), min_size=n, max_size=n))
    terminated, truncated = (data.draw(st.lists(st.integers(0, n), max_size=1)) for _ in range(2))
    real = data.draw(st.integers(1, n))
    total = 0
    for k in range(real):
        total += gamma**k * rewards[k]
        if k in terminated + truncated:
            break
    steps = window(rewards, terminated=terminated, truncated=truncated)
    ahead = jax.jit(rl.n_step)(steps, gamma, np.arange(n) < real)
    assert (ahead.reward, ahead.next_obs) == (total, k + 1)
    assert ahead.discount == (0 if k in terminated else gamma ** (k + 1))


@pytest.mark.parametrize(("ends", "target"), [({"truncated": [0]}, 10), ({"terminated": [0]}, 1)])
def test_a_time_limit_bootstraps_from_the_final_observation(ends, target):
    ahead = rl.n_step(window([1], next_obs=jnp.array([10.0]), **ends), 0.9)
    assert rl.td_target(ahead.reward, ahead.discount, ahead.next_obs) == target


def test_the_value_after_a_termination_may_be_anything():
    assert rl.td_target(1.0, 0.0, jnp.nan) == 1


def test_double_q_value_takes_the_online_choice_among_legal_actions():
    online, target = np.array([9.0, 2, 1]), np.array([8.0, 4, 6])
    assert rl.double_q_value(online, target) == 8
    assert rl.double_q_value(online, target, np.array([False, True, True])) == 4


@pytest.mark.parametrize(
    ("error", "delta", "loss", "slope"),
    [(0.5, 1, 0.125, 0.5), (3, 2, 4, 2), (3, np.inf, 4.5, 3), (3, 1e9, 4.5, 3)],
)
def test_td_loss_is_huber_and_leaves_the_target_fixed(error, delta, loss, slope):
    value, grads = jax.value_and_grad(rl.td_loss, (0, 1))(1.0 + error, 1.0, delta)
    assert (value, *grads) == (loss, slope, 0)


def test_batches_are_refused_rather_than_broadcast():
    values = jnp.array([1.0, 2, 3])
    with pytest.raises(ValueError, match=r"\(3, 1\) and \(3,\)"):
        rl.td_loss(values[:, None], values)
    with pytest.raises(ValueError, match="vmap"):
        rl.n_step(jax.tree.map(lambda x: x[None], window([1, 2])), 0.9)
