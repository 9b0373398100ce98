import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.planners._tree_search import _with_noise

from ..helpers import KEY, Lock, keys


class Trap(Lock):
    """Gives NaN once it has ended, and draws from a distribution that needs an ordinary key."""

    def step(self, state, action, *, key):
        after, step = Lock.step(self, state, action, key=key)
        reward = jnp.where(state > 2, jnp.nan, step.reward + 0 * jr.poisson(key, 1.0))
        return jnp.where(step.terminated, 9, after), eqx.tree_at(lambda s: s.reward, step, reward)


@pytest.mark.parametrize("puct", [False, True])
def test_search_looks_past_a_small_reward_and_keeps_to_legal_actions(puct):
    env = Trap()
    # With no values to go by, a search at the default settings would stick to the first reward.
    curious = {"exploration": 5, "value_scale": 0.01}
    search = rl.TreeSearch(env.action_space, num_simulations=100, puct=puct, **curious)

    @jax.jit(static_argnums=1)
    def find(gamma, explore):
        def one(key):
            return search.optimize(env, *env.reset(key=key), gamma=gamma, explore=explore, key=key)

        return jax.vmap(one)(keys(16))

    # Giving up pays 0.1 now, and the lock 1 after two more steps. Illegal actions would pay 3.
    far, near = find(0.9, False), find(0.1, False)
    assert (far.action == 1).all() and (near.action == 2).all()
    # A value is a mean over simulations, so it lies between those of the two ways.
    assert (far.value > 0.1).all() and (far.value <= 0.81).all()
    np.testing.assert_allclose(far.policy.sum(1), 1, rtol=1e-5)
    if puct:
        noisy = find(0.1, True)
        assert set(noisy.action.tolist()) == {1, 2} and not noisy.policy[:, 0].any()
    assert not far.policy[:, 0].any()


def test_predicted_values_are_discounted_onto_rewards():
    def step(state, action, *, key):
        return action, rl.Step(action, 1.0 - action, False, False)

    def predict(obs):
        return jnp.zeros(2), 10.0 * obs

    search = rl.TreeSearch(rl.Discrete(2), num_simulations=2)
    found = jax.jit(lambda: search.optimize(step, 0, 0, predict=predict, gamma=0.5, key=KEY))()
    # The values are 1 and 5. Rescaled to 0 and 1, they count 0.1 * (50 + 1) in the logits.
    policy = jax.nn.softmax(jnp.array([0, 5.1]))
    np.testing.assert_allclose(found.policy, policy, rtol=1e-4)
    assert found.action == 1 and found.value == pytest.approx(float(policy[0] + 5 * policy[1]))


@pytest.mark.parametrize("dimensions", [1, 8])
def test_repeated_searches_find_a_continuous_action(dimensions):
    goal = jnp.array([4.0, 1, 0, 3, 2, 2, 0, 4])[:dimensions]
    search = rl.TreeSearch(rl.Box(0, 4, (dimensions,)), num_simulations=16, num_samples=16)

    def step(state, action, *, key):
        return state, rl.Step(state, -jnp.abs(action - goal).sum(), True, False)

    def improve(probs, key):
        found = search.optimize(step, 0, 0, predict=lambda obs: (jnp.log(probs), 0.0), key=key)
        return 0.9 * probs + 0.09 * found.policy + 0.002, found

    _, found = rl.scan(improve, jnp.full((dimensions, 5), 0.2), 150, key=KEY)
    assert found.action[-1].tolist() == goal.tolist()
    np.testing.assert_allclose(found.policy.sum(2), 1, rtol=1e-5)


def test_bad_searches_are_named(without_type_checks):
    env, space = Lock(), rl.Box(0, 1, (2,))
    state, obs = env.reset(key=KEY)
    wrong = {"predict": lambda obs: (jnp.zeros(2), 0.0), "key": KEY}
    with pytest.raises(ValueError, match="there are 3 actions"):
        rl.TreeSearch(env.action_space).optimize(env, state, obs, **wrong)
    with pytest.raises(ValueError, match=r"need \(2, bins\)"):
        rl.TreeSearch(space).optimize(env, state, obs, **wrong)
    with pytest.raises(TypeError, match="`model` must be"):
        rl.TreeSearch(space).optimize("CartPole-v1", state, obs, key=KEY)
    with pytest.raises(ValueError, match="finite bounds"):
        rl.TreeSearch(rl.Box(0, np.inf, (2,)))
    with pytest.raises(ValueError, match="`num_simulations` must be at least 1"):
        rl.TreeSearch(space, num_simulations=0)


@pytest.mark.parametrize("paid", [0, 16, 19])
def test_gumbel_search_tries_every_action_that_it_has_a_simulation_for(paid):
    def step(state, action, *, key):
        return state, rl.Step(state, 1.0 * (action == paid), True, False)

    def best(**settings):
        search = rl.TreeSearch(rl.Discrete(20), num_simulations=200, **settings)
        return jax.jit(lambda: search.optimize(step, 0, 0, explore=False, key=KEY).action)()

    assert best() == paid and best(num_candidates=16) == 0


def test_the_root_noise_of_puct_is_its_share_of_the_legal_actions_prior():
    """All of the prior is on one of 20 legal moves, so 19 twentieths of the noise go elsewhere."""
    legal = jnp.arange(4_672) < 20
    logits = jnp.where(jnp.arange(4_672) == 0, 50.0, 0.0)
    priors = jax.vmap(lambda key: _with_noise(logits, legal, jnp.float32(0.25), key))(keys(200))
    priors = jax.nn.softmax(priors)
    assert priors[:, 1:20].sum(1).mean() == pytest.approx(0.25 * 19 / 20, abs=0.01)
    assert priors[:, 20:].sum() < 1e-20
