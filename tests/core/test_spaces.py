import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, keys


def draws(space, n=2000):
    return np.asarray(jax.vmap(lambda key: space.sample(key=key))(keys(n)))


def test_box_draws_uniformly_between_its_own_bounds_in_each_dimension():
    values = draws(rl.Box([0, -1], [10, 3]))
    np.testing.assert_allclose(values.min(0), [0, -1], atol=0.05)
    np.testing.assert_allclose(values.max(0), [10, 3], atol=0.05)
    np.testing.assert_allclose(values.mean(0), [5, 1], atol=0.2)


def test_unbounded_box_draws_moderate_values_inside_it():
    big = np.finfo(np.float32).max
    space = rl.Box([-np.inf, 2, -np.inf, -big], [np.inf, np.inf, -2, big])
    values = draws(space)
    assert jax.vmap(space.contains)(values).all()
    assert np.abs(values).max() < 10 and values.std(0).min() > 0.3


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (rl.Discrete(3), {0, 1, 2}),
        (rl.Box(253, 255, (), np.uint8), {253, 254, 255}),
        (rl.Box(False, True, (2,), bool), {False, True}),
    ],
)
def test_integer_spaces_reach_both_bounds(space, expected):
    values = draws(space)
    assert set(values.ravel().tolist()) == expected and values.dtype == space.dtype


def test_contains():
    box, three = rl.Box(0, 1, (2,)), rl.Discrete(3)
    assert box.contains(np.array([0.0, 1.0])) and three.contains(2)
    assert not any(box.contains(jnp.array(x)) for x in ([0, 1.1], [0, jnp.nan], [0.5]))
    assert not any(three.contains(x) for x in (3, -1, 1.0))


def test_bounds_can_differ_between_members():
    boxes = eqx.filter_vmap(lambda high: rl.Box(-high, high, (1,)))(jnp.array([1.0, 2.0]))
    assert boxes.high.tolist() == [[1], [2]] and boxes.shape == (1,)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rl.Box(1, 0), "above `high`"),
        (lambda: rl.Box([0, 0], 1, (3,)), r"`low` has shape \(2,\)"),
        (lambda: rl.Box(0, 1, (0,)), "at least 1"),
        (lambda: rl.Discrete(0), "`n` must be at least 1"),
    ],
)
def test_bad_spaces_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_box_of_uint32_is_sampled_over_its_whole_range():
    drawn = np.asarray(rl.Box(0, 2**32 - 1, (1000,), np.uint32).sample(key=KEY), float)
    assert drawn.mean() == pytest.approx(2**31, rel=0.1)
