"""What follows a termination may be anything, even NaN."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, Aim, arrays


class Void(rl.AbstractWrapper):
    def step(self, state, action, *, key):
        state, step = self.env.step(state, action, key=key)
        return state, eqx.tree_at(lambda step: step.obs, step, jnp.nan * step.obs)


SMALL = {"hidden": (4,), "capacity": 32, "num_envs": 2, "batch_size": 4, "warmup_steps": 2}
RUNS = {
    "xqc": lambda env: rl.presets.xqc(env, **SMALL, num_atoms=5, key=KEY),
    "muzero": lambda env: rl.presets.muzero(env, **SMALL, num_simulations=2, key=KEY),
    "pets": lambda env: rl.presets.pets(env, **SMALL, key=KEY),
    "curiosity": lambda env: rl.presets.td3(env, **SMALL, curiosity=True, key=KEY),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_agents_that_read_it_stay_finite(name):
    run = RUNS[name](Void(Aim()))
    run, reports = rl.scan(lambda run, _: run.step(), run, 4, key=KEY)
    assert reports.updates.sum() > 0
    assert not any(np.isnan(x).any() for x in arrays(run.agent))


def test_only_terminal_values_that_are_not_finite_are_replaced():
    after = jnp.array([[jnp.nan, 5.0], [jnp.nan, 6.0]])
    ended = jnp.array([True, False])
    steps = rl.Transition(jnp.ones((2, 2)), ended, jnp.zeros(2), after, ended, ~ended)
    mended = jax.jit(rl.toolkit.with_finite_ends)(steps)
    np.testing.assert_array_equal(mended.next_obs, [[1, 5], [np.nan, 6]])
