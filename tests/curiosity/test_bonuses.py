import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax

import eqx_rl as rl

from ..helpers import KEY, window


def arriving_at(next_obs, obs=0, action=0):
    next_obs = jnp.asarray(next_obs)
    steps = window([0] * len(next_obs), next_obs=next_obs)
    obs, action = (jnp.broadcast_to(jnp.asarray(x), len(next_obs)) for x in (obs, action))
    return rl.toolkit.replace(steps, obs=obs, action=action)


@eqx.filter_jit
def trained(bonus, steps, updates):
    return rl.scan(lambda x, key: (x.update(steps, key=key), None), bonus, updates, key=KEY)[0]


@eqx.filter_jit
def along(bonus, steps):
    return jax.lax.scan(lambda memory, step: bonus.step(step, memory)[::-1], bonus.start(), steps)[
        1
    ]


def test_rnd_forgets_the_novelty_of_only_what_it_has_seen():
    bonus = trained(
        rl.RND(rl.Discrete(8), learning_rate=1e-2, key=KEY), arriving_at([0, 1, 2]), 300
    )
    novelty = along(bonus, arriving_at(jnp.arange(8)))
    assert novelty[:3].max() < 1e-3 and novelty[3:].min() > 0.3 and novelty.max() <= 1


def test_e3b_is_the_distance_from_the_ellipse_of_the_episodes_features():
    bonus = rl.E3B(rl.Discrete(4), rl.Discrete(2), size=3, ridge=0.5, key=KEY)
    visits = jnp.array([0, 0, 1, 0, 2, 1])
    features = np.array(jax.vmap(bonus.learner.model[0])(visits), float)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    covariance, expected = 0.5 * np.eye(3), []
    for x in features:
        distance = x @ np.linalg.solve(covariance, x)
        expected.append(distance / (1 + distance))
        covariance += np.outer(x, x)
    np.testing.assert_allclose(along(bonus, arriving_at(visits)), expected, rtol=1e-4)


def test_e3bs_features_learn_to_leave_out_what_the_agent_does_not_control():
    """An observation is a position, which the action sets, and noise."""
    bonus = rl.E3B(rl.Box(-3, 3, (2,)), rl.Discrete(2), size=4, key=KEY)
    learner = rl.Learner(bonus.learner.model, learning_rate=1e-2, optimizer=optax.adam)
    bonus = rl.toolkit.replace(bonus, learner=learner)
    action = jnp.arange(256) % 2
    obs, noise = jr.normal(KEY, (256, 2)), jr.normal(jr.key(1), (256,))
    steps = arriving_at(jnp.stack([2.0 * action - 1, noise], 1), action=action)
    steps = rl.toolkit.replace(steps, obs=obs)

    def noise_over_position(bonus):
        features = jax.vmap(bonus.learner.model[0])(steps.next_obs).reshape(-1, 2, 4)
        return features.var(0).mean() / features.mean(0).var(0).mean()

    assert noise_over_position(trained(bonus, steps, 200)) < noise_over_position(bonus) / 10
