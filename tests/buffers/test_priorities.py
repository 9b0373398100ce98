import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.buffers._sum_tree import choose

from ..helpers import KEY, assert_same


def ids(buffer, slots):
    return buffer._ring.ids(jnp.array(slots, jnp.int32))


def update(buffer, slots, errors):
    return buffer.update_priorities(ids(buffer, slots), np.array(errors, float))


def filled(errors, capacity=None, **settings):
    n, settings = len(errors), {"alpha": 1, "eps": 0} | settings
    buffer = rl.PrioritizedReplayBuffer(0, capacity or n, **settings).extend(np.arange(n))
    return update(buffer, range(n), errors)


def masses(buffer):
    return buffer._tree.priorities(jnp.arange(buffer.size)).tolist()


def frequencies(buffer, draws=40_000):
    return np.bincount(buffer.sample(draws, key=KEY).items, minlength=buffer.size) / draws


@pytest.mark.slow
def test_draws_are_proportional_across_the_levels_of_the_tree():
    errors = np.zeros(5000)
    errors[[0, 17, 300, 4095, 4096, 4999]] = [1, 4, 9, -16, 25, 25]
    expected = np.sqrt(np.abs(errors)) / 20
    np.testing.assert_allclose(frequencies(filled(errors, alpha=0.5)), expected, atol=0.01)


@pytest.mark.parametrize("capacity", [4, 5000])
def test_a_huge_priority_leaves_no_trace(capacity):
    buffer = update(update(filled([1, 1, 1, 1], capacity), [0], [1e8]), [0], [1])
    assert buffer._tree.levels[-1].sum() == 4


@pytest.mark.slow
def test_no_unfilled_slot_is_drawn_after_a_long_run():
    def cycle(buffer, x):
        key, scale = x
        batch = buffer.sample(10, key=key)
        errors = scale * jr.uniform(jr.fold_in(key, 1), (10,))
        return buffer.update_priorities(batch.ids, errors), batch.ids.slot.max()

    inputs = jr.split(KEY, 20_000), jnp.geomspace(100, 0.001, 20_000)
    buffer, highest = jax.lax.scan(cycle, filled(np.ones(600), 1000), inputs)
    assert highest.max() == 599
    assert buffer._tree.levels[-1].sum() == pytest.approx(sum(masses(buffer)), rel=1e-6)


def test_the_search_skips_empty_leaves_at_both_edges():
    leaves = jnp.tile(jnp.array([[0.0, 1, 2, 0]]), (3, 1))
    assert choose(leaves, jnp.array([0, 1, 3]) / 3).tolist() == [1, 2, 2]


@pytest.mark.parametrize("errors", [[5, 7], [7, 5], [np.nan, 7], [-7, 5]])
def test_the_largest_of_duplicate_errors_wins(errors):
    assert update(filled([1, 2, 3, 4]), [1, 1], errors)._tree.levels[-1].sum() == 15


def test_duplicates_can_lower_a_priority():
    assert masses(update(filled([1, 9]), [1, 1], [2, 3])) == [1, 3]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_error_is_ignored_and_counted(bad):
    buffer = update(filled([1, 2, 3], 4), [1], [bad])
    assert buffer._tree.levels[-1].sum() == 6 and buffer.num_nonfinite == 1
    assert masses(buffer.add(3)) == [1, 2, 3, 3]


def test_errors_near_the_largest_float_do_not_overflow_the_sums():
    buffer = filled([3e38, 3e38, 1], alpha=2)
    np.testing.assert_allclose(frequencies(buffer), [0.5, 0.5, 0], atol=0.01)


@pytest.mark.parametrize("eps", [1e-6, 0])
def test_all_errors_zero_is_uniform(eps):
    buffer = filled([0, 0, 0, 0], 40, alpha=0.6, eps=eps)
    np.testing.assert_allclose(frequencies(buffer), 0.25, atol=0.01)
    assert (buffer.sample(50, key=KEY).weights == 1).all()


def weights_by_item(buffer, n=100, key=KEY):
    batch = buffer.sample(n, key=key)
    return dict(zip(batch.items.tolist(), batch.weights.tolist()))


def test_weights_are_relative_to_the_batch():
    buffer = filled([1, 2, 4], 8, beta=1)
    pairs = (weights_by_item(buffer, 2, jr.key(seed)) for seed in range(100))
    assert next(pair for pair in pairs if pair.keys() == {1, 2}) == {1: 1, 2: 0.5}


def test_beta_counts_calls_of_update_priorities():
    buffer = filled([1, 4], beta=rl.LinearSchedule(0, 1, 2))
    assert weights_by_item(buffer) == pytest.approx({0: 1, 1: 0.5})
    assert weights_by_item(update(buffer, [0], [1])) == pytest.approx({0: 1, 1: 0.25})


def test_a_new_item_gets_the_largest_mass_yet_seen():
    buffer = update(filled([6.25, 1], 4, alpha=0.5), [0], [1])
    assert masses(buffer.add(2)) == pytest.approx([1, 1, 2.5])


@pytest.mark.parametrize("laps", [1, 2])
def test_a_stale_id_is_ignored(laps):
    buffer = filled([1, 1, 1, 1])
    old = ids(buffer, [0])
    buffer = buffer.extend(np.arange(4 * laps - 3))
    for error in (0.01, 100):
        assert masses(buffer.update_priorities(old, np.array([error])).add(0)) == [1, 1, 1, 1]


def test_where_false_changes_nothing():
    buffer = filled([1, 2])
    errors = np.array([9, np.nan])
    assert_same(buffer.update_priorities(ids(buffer, [0, 1]), errors, where=False), buffer)


def test_priorities_fade_with_age_down_to_a_floor_also_after_the_ring_wraps():
    settings = {"alpha": 1, "eps": 0, "beta": 1, "fade": 0.5, "min_fade": 0.2}
    buffer = rl.PrioritizedReplayBuffer(0, 20, **settings).extend(np.arange(22))
    batch = update(buffer, [0, 5], [3, 7]).sample(40_000, key=KEY)
    expected = np.r_[0, 0, np.full(17, 0.2), 0.25, 3 * 0.5, 1]
    expected[5] *= 7
    np.testing.assert_allclose(
        np.bincount(batch.items) / 40_000, expected / expected.sum(), atol=0.01
    )
    np.testing.assert_allclose(batch.weights, 0.2 / expected[batch.items], 1e-5)
    with pytest.raises(ValueError, match="give `fade` too"):
        rl.PrioritizedReplayBuffer(0, 20, min_fade=0.2)
