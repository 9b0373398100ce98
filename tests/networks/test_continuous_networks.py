import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqx_rl as rl
from eqx_rl.networks._densities import squash
from eqx_rl.networks._mlp import Dropout

from ..helpers import KEY, assert_close, keys

OBS, ACTIONS = rl.Box(-1, 1, (3,)), rl.Box([0, -1], [10, 3])


def constant(kind, outputs, space=ACTIONS):
    """An actor whose network gives `outputs` for an observation of zeros."""
    actor = kind(OBS, space, hidden=(), key=KEY)
    return eqx.tree_at(lambda actor: actor.mlp.layers[0].bias, actor, jnp.array(outputs, float))


@pytest.mark.parametrize(("mean", "expected"), [(10, 17.6948), (-100, 197.6948), (0, -0.9189)])
def test_log_prob_and_its_gradient_are_right_at_saturation(mean, expected):
    log_prob = jax.value_and_grad(lambda mean: squash(mean, jnp.ones(1), jnp.zeros(1))[1])
    value, slope = log_prob(jnp.array([float(mean)]))
    assert value == pytest.approx(expected, abs=1e-4) and slope[0] == pytest.approx(
        2 * np.tanh(mean)
    )


@pytest.mark.parametrize(
    ("kind", "rest"), [(rl.GaussianActor, [0, 0]), (rl.DeterministicActor, [])]
)
def test_actions_are_scaled_to_asymmetric_bounds(kind, rest):
    np.testing.assert_allclose(constant(kind, [0, np.arctanh(0.5), *rest])(np.zeros(3)), [5, 2])
    awkward = rl.Box([0.1, -0.7], [0.7, 0.3])
    assert awkward.contains(constant(kind, [-50, 50, *rest], awkward)(np.zeros(3)))


def test_log_probs_are_the_density_of_the_samples():
    actor = constant(rl.GaussianActor, [0.5, -0.5], rl.Box(2, 6, (1,)))
    actions, log_probs = jax.vmap(lambda key: actor.sample(np.zeros(3), key=key))(keys(50_000))
    # E[1 / density] over an interval is its length: 1 for [3, 5], in units of half the range.
    inside = (actions[:, 0] > 3) & (actions[:, 0] < 5)
    assert jnp.mean(inside * jnp.exp(-log_probs)) == pytest.approx(1, abs=0.03)


def test_the_deviation_stays_above_its_floor():
    actor = constant(functools.partial(rl.GaussianActor, min_std=0.1), [0, 0, -30, 0])
    _, draws, log_probs = jax.vmap(lambda key: actor.propose(np.zeros(3), key=key))(keys(5_000))
    np.testing.assert_allclose(draws.std(0), [0.1, 1], rtol=0.05)
    expected = jax.scipy.stats.norm.logpdf(draws, scale=np.array([[0.1, 1]])).sum(1)
    np.testing.assert_allclose(log_probs, expected, atol=1e-4)


def test_a_floor_that_cannot_hold_is_refused():
    make = functools.partial(rl.GaussianActor, OBS, ACTIONS, hidden=(), key=KEY)
    with pytest.raises(ValueError, match="`std` is below `min_std`"):
        make(std=0.01, min_std=0.05)
    with pytest.raises(ValueError, match="`min_std` must be in"):
        make(min_std=0)
    with pytest.raises(TypeError, match="one population for each value"):
        eqx.filter_vmap(lambda floor: make(min_std=floor))(jnp.array([0.1, 0.2]))


def test_weight_decay_leaves_bounds_and_dropout_alone():
    critics = rl.CriticEnsemble(OBS, ACTIONS, hidden=(4,), dropout=0.5, key=KEY)
    learner = rl.Learner(
        (constant(rl.DeterministicActor, [0, 0]), critics),
        learning_rate=1,
        optimizer=lambda rate: optax.adamw(rate, weight_decay=0.5),
    )
    actor, decayed = learner.step(lambda model: (0.0, None))[0].model
    assert actor(np.zeros(3)).tolist() == [5, 1]
    assert eqx.tree_equal(decayed._critics.mlp._dropout, critics._critics.mlp._dropout)


def test_members_may_differ_in_their_bounds():
    def largest(torque):
        env = rl.GymnaxEnv("Pendulum-v1", params={"max_torque": torque})
        return constant(rl.DeterministicActor, [50], env.action_space)(np.zeros(3))

    assert jax.jit(jax.vmap(largest))(jnp.array([1.0, 3.0])).tolist() == [[1], [3]]


def test_critics_differ_and_drop_out_only_with_a_key():
    settings = {"num_critics": 3, "hidden": (16,), "dropout": 0.5, "layer_norm": True}
    critics = rl.CriticEnsemble(OBS, ACTIONS, **settings, key=KEY)
    call = eqx.Partial(eqx.filter_jit(critics), np.ones(3), np.array([1.0, 2.0]))
    assert len(np.unique(call())) == 3 and (call(key=KEY) != call()).all()
    np.testing.assert_allclose(call(only=jnp.array([2, 0])), call()[::-2], rtol=1e-5)


def test_dropout_keeps_the_mean():
    kept = Dropout(0.25)(jnp.ones(20_001), key=KEY)
    np.testing.assert_allclose(np.unique(kept), [0, 4 / 3])
    assert kept.mean() == pytest.approx(1, abs=0.02)


def test_layer_norm_removes_the_scale_of_the_first_layer():
    mlp = rl.MLP(3, 2, hidden=(8,), layer_norm=True, key=KEY)
    scaled = eqx.tree_at(lambda m: m.layers[0], mlp, jax.tree.map(lambda x: 9 * x, mlp.layers[0]))
    np.testing.assert_allclose(scaled(np.ones(3)), mlp(np.ones(3)), atol=1e-4)


@pytest.mark.parametrize("kind", [rl.GaussianActor, rl.DeterministicActor, rl.CriticEnsemble])
def test_unsuitable_action_spaces_are_named(kind):
    with pytest.raises(TypeError, match=f"{kind.__name__} needs a continuous action space"):
        kind(OBS, rl.Discrete(2), key=KEY)
    for high in (np.inf, np.finfo(np.float32).max):
        with pytest.raises(ValueError, match="unbounded"):
            kind(OBS, rl.Box(0, high, (1,)), key=KEY)


def test_std_gain_scales_the_logarithm_of_the_deviation_but_not_where_it_starts():
    spaces, obs = (rl.Box(0, 1, (1,)), rl.Box(-1, 1, (1,))), jnp.zeros(1)
    actor = rl.GaussianActor(*spaces, hidden=(), std=0.5, std_gain=0.1, key=KEY)
    assert actor._gaussian(obs)[1] == pytest.approx(0.5, 1e-5)
    moved = eqx.tree_at(lambda x: x.mlp.layers[-1].bias, actor, replace_fn=lambda x: x + 1)
    assert_close(moved._gaussian(obs), (jnp.ones(1), 0.5 * jnp.exp(jnp.full(1, 0.1))), 1e-5)
