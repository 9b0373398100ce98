"""Gradients through updates and whole iterations, against finite differences in 64 bits."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import eqx_rl as rl

from ..helpers import KEY, Count, Table, batch_of, recorded, slow_for, window

REPLAY = {"hidden": (4,), "capacity": 16, "num_envs": 2, "batch_size": 4, "warmup_steps": 4}
ROLLOUTS = {"hidden": (4,), "num_envs": 2, "horizon": 4, "num_epochs": 1, "num_minibatches": 2}
MEMORY = {"recurrent": lambda size, _, key: eqx.nn.GRUCell(size, 3, key=key)}
SGD = {"optimizer": optax.sgd, "learning_rate": 0.05}


@pytest.fixture(autouse=True)
def _in_64_bits():
    with jax.enable_x64():
        yield


class Drift(rl.AbstractEnv):
    observation_space = property(lambda self: rl.Box(-9, 9, (2,), float))
    action_space = property(lambda self: rl.Box(-1, 1, (1,), float))

    def reset(self, *, key):
        place = jr.normal(key, (2,))
        return place, place

    def step(self, state, action, *, key):
        place = 0.9 * state + 0.3 * action[0]
        return place, rl.Step(place, -(place**2).sum(), False, False)


def cartpole():
    return rl.GymnaxEnv("CartPole-v1")


def assert_equals_finite_difference(both, x):
    both = jax.jit(both)
    difference = (both(x + 1e-6)[0] - both(x - 1e-6)[0]) / 2e-6
    assert abs(difference) > 1e-6
    np.testing.assert_allclose(both(x)[1], difference, rtol=2e-3, equal_nan=False)


def test_an_update_of_dqn_has_the_slope_that_is_worked_out_by_hand():
    """Q(0) moves by 0.1 * (1 + gamma * 3 - Q(0)), so by 0.3 for each unit of gamma."""
    batch = batch_of(window([1.0]))

    def after(gamma):
        settings = {"optimizer": optax.sgd, "learning_rate": 0.1, "huber_delta": 10.0}
        agent = rl.DQN(Table([[0.5, 0.0], [2.0, 3.0]]), gamma=gamma, **settings)
        return agent.update(batch, key=KEY)[0].q_network.values[0, 0]

    assert jax.grad(after)(0.9) == pytest.approx(0.3)


def test_a_loss_still_sends_no_gradient_into_its_target():
    assert jax.grad(lambda x: rl.td_loss(1.0, 3 * x))(2.0) == 0
    assert jax.grad(lambda x: rl.td_loss(x, 3 * x, 10.0))(2.0) == -4


RUNS = {
    "dqn": lambda **x: rl.presets.dqn(cartpole(), **REPLAY, target_period=1, **SGD, **x),
    "ppo": lambda **x: rl.presets.ppo(cartpole(), **ROLLOUTS, **x),
    "sac": lambda **x: rl.presets.sac(Drift(), **REPLAY, updates_per_step=2, **x),
    "continuous_ppo": lambda **x: rl.presets.ppo(Drift(), **ROLLOUTS, scale_rewards=True, **x),
    "recurrent_ppo": lambda **x: rl.presets.ppo(Count(), **ROLLOUTS, **MEMORY, **x),
    "pqn": lambda **x: rl.presets.pqn(cartpole(), **ROLLOUTS, **x),
    "rainbow": lambda **x: rl.presets.rainbow(cartpole(), **REPLAY, num_atoms=5, **SGD, **x),
    "quantile_dqn": lambda **x: rl.presets.quantile_dqn(Count(), **REPLAY, num_atoms=3, **SGD, **x),
    "bootstrapped_dqn": lambda **x: rl.presets.bootstrapped_dqn(Count(), **REPLAY, **x),
    "recurrent_dqn": lambda **x: rl.presets.dqn(
        Count(9), **REPLAY, **MEMORY, sequence_length=2, burn_in=1, **SGD, **x
    ),
    "td3": lambda **x: rl.presets.td3(Drift(), **REPLAY, tau=0.5, **SGD, **x),
    "xqc": lambda **x: rl.presets.xqc(Drift(), **REPLAY, num_atoms=5, **SGD, **x),
    "crossq": lambda **x: rl.presets.crossq(Drift(), **REPLAY, **SGD, **x),
    "shac": lambda **x: rl.presets.shac(Drift(), **ROLLOUTS, **x),
    "muzero": lambda **x: rl.presets.muzero(
        Count(), **REPLAY, latent_size=3, num_simulations=2, unroll_steps=2, n_steps=1, **SGD, **x
    ),
    "iql": lambda **x: rl.presets.iql(
        Drift(), recorded(Drift()), hidden=(4,), batch_size=4, **SGD, **x
    ),
    "td3_bc": lambda **x: rl.presets.td3_bc(
        Drift(), recorded(Drift()), hidden=(4,), batch_size=4, **x
    ),
}


@pytest.mark.parametrize("name", slow_for(RUNS, lambda name: name != "dqn"))
def test_through_several_iterations(name):
    """Dead units leave Adam's second moments at 0, and discrete actions count as data."""
    first = RUNS[name](key=KEY)

    def weights_after(gamma):
        run = eqx.tree_at(lambda run: run.agent.gamma, first, gamma)
        agent = rl.scan(lambda run, _: (run.step()[0], None), run, 5, key=KEY)[0].agent
        inner = agent.unwrapped
        networks = [getattr(inner, x, None) for x in ("q_network", "actor", "prediction")]
        weights = jax.tree.leaves(eqx.filter(networks, eqx.is_inexact_array))
        return sum(jnp.sin(3 * x).sum() for x in weights)

    both, gamma = jax.value_and_grad(weights_after), jnp.asarray(0.9)
    if name == "muzero":
        with pytest.raises(RuntimeError, match=r"tree search.*jax\.jacfwd"):
            both(gamma)
        both = lambda x: jax.jvp(weights_after, (x,), (jnp.ones_like(x),))  # noqa: E731
    assert_equals_finite_difference(both, gamma)
