import os
import subprocess
import sys
import textwrap
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.core._policy import random_action

ROOT = Path(__file__).parent.parent
KEY = jr.key(0)
# For a fresh interpreter that would spend longer on compiling than on running.
QUICK = {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",
}


def keys(n, seed=0):
    return jr.split(jr.key(seed), n)


def arrays(tree):
    """Every array of `tree` in NumPy, keys as their data."""
    leaves = jax.tree.leaves(eqx.filter(tree, eqx.is_array))
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)  # noqa: E731
    return [np.asarray(jr.key_data(x) if is_key(x) else x) for x in leaves]


def assert_same(a, b):
    for x, y in zip(arrays(a), arrays(b), strict=True):
        np.testing.assert_array_equal(x, y, strict=True)


def assert_close(a, b, tolerance=1e-4):
    for x, y in zip(arrays(a), arrays(b), strict=True):
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance, strict=True)


def assert_slopes(f, *point, step, tolerance=0.01):
    """Checks the gradient for each argument against a central difference along it."""
    point = [jnp.asarray(x, jnp.float32) for x in point]
    both = jax.jit(jax.value_and_grad(f, range(len(point))))
    for i, gradient in enumerate(both(*point)[1]):
        norm = jnp.sqrt((gradient**2).sum())
        above, below = (
            both(*point[:i], point[i] + sign * step * gradient / norm, *point[i + 1 :])[0]
            for sign in (1, -1)
        )
        np.testing.assert_allclose((above - below) / (2 * step), norm, tolerance, equal_nan=False)


def differ(a, b):
    return any(not np.array_equal(x, y) for x, y in zip(arrays(a), arrays(b), strict=True))


def python(*args, cwd=ROOT, **environment):
    """What a fresh interpreter prints, for whatever is decided when JAX starts."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths} | environment
    command = [sys.executable, *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_code(code, **environment):
    return python("-c", textwrap.dedent(code), **environment)


class Count(rl.AbstractEnv):
    """Counts up from a random start below 1, pays `reward` a step, and ends after `length`."""

    reward: jax.Array
    length: int = eqx.field(static=True)
    truncates: bool = eqx.field(static=True)

    def __init__(self, length=3, *, reward=1.0, truncates=False):
        self.reward = jnp.asarray(reward, float)
        self.length, self.truncates = length, truncates

    @property
    def observation_space(self):
        return rl.Box(0, self.length + 1, (1,))

    @property
    def action_space(self):
        return rl.Discrete(2)

    def reset(self, *, key):
        state = jr.uniform(key, (1,), maxval=0.9)
        return state, state

    def step(self, state, action, *, key):
        state = state + 1
        done = state[0] >= self.length
        flags = (False, done) if self.truncates else (done, False)
        return state, rl.Step(state, self.reward, *flags)


class Aim(rl.AbstractEnv):
    """Shows a target in [1, 3], and charges the distance of one action from it."""

    observation_space = property(lambda self: rl.Box(1, 3, (1,)))
    action_space = property(lambda self: rl.Box(0, 5, (1,)))

    def reset(self, *, key):
        target = self.observation_space.sample(key=key)
        return target, target

    def step(self, state, action, *, key):
        return state, rl.Step(state, -abs(action - state)[0], True, False)


class Lock(rl.AbstractEnv):
    """Pays 1 for three right digits in a row, and 0.1 for giving up.

    One of the three actions is illegal at each step. It would pay 3, so an agent that takes it, or
    bootstraps from it, shows.
    """

    action_space = property(lambda self: rl.Discrete(3))

    @property
    def observation_space(self):
        return rl.Masked({"digit": rl.Discrete(4)}, rl.Box(False, True, (3,), bool))

    def observe(self, digit):
        return rl.Masked({"digit": digit}, jnp.arange(3) != digit % 3)

    def reset(self, *, key):
        return 0, self.observe(0)

    def step(self, state, action, *, key):
        right, illegal = action == (state + 1) % 3, action == state
        reward = jnp.where(illegal, 3, jnp.where(right, state == 2, 0.1))
        return state + 1, rl.Step(self.observe(state + 1), reward, ~right | (state == 2), False)


class Duet(rl.AbstractEnv):
    """Two agents, each paid for choosing its own number."""

    observation_space = action_space = property(lambda self: rl.Discrete(2))

    def reset(self, *, key):
        return 0, jnp.zeros(2, int)

    def step(self, state, action, *, key):
        return state, rl.Step(jnp.zeros(2, int), 1.0 * (action == jnp.arange(2)), True, False)


class Table(eqx.Module):
    """A network that looks its output up by an integer observation."""

    values: jax.Array = eqx.field(converter=lambda x: jnp.asarray(x, float))

    def __call__(self, obs, *, key=None):
        return self.values[obs]


def window(rewards, *, terminated=(), truncated=(), obs=0, action=0, next_obs=None, extras=None):
    """Consecutive transitions. The flags are lists of the steps at which they are set."""
    n = len(rewards)
    steps = np.arange(n)
    return rl.Transition(
        obs=jax.tree.map(lambda x: jnp.stack([jnp.asarray(x)] * n), obs),
        action=jnp.stack([jnp.asarray(action)] * n),
        reward=jnp.array(rewards, float),
        next_obs=jnp.arange(1, n + 1) if next_obs is None else next_obs,
        terminated=jnp.isin(steps, np.array(terminated, int)),
        truncated=jnp.isin(steps, np.array(truncated, int)),
        extras=extras,
    )


def batch_of(*windows, weights=None):
    items = jax.tree.map(lambda *xs: jnp.stack(xs), *windows)
    weights = jnp.ones(len(windows)) if weights is None else jnp.array(weights, float)
    return rl.Batch(items, jnp.ones(items.reward.shape, bool), weights, None)


def dqn_run(key, env=None, *, learning_rate=1e-3, capacity=200, warmup_steps=16, **settings):
    """A small run. Most tests share its sizes, and so its compilations."""
    env = rl.GymnaxEnv("CartPole-v1") if env is None else env
    net_key, run_key = jr.split(key)
    network = rl.QNetwork(env.observation_space, env.action_space, hidden=(8,), key=net_key)
    agent = rl.DQN(network, learning_rate=learning_rate, n_steps=(1, 3), target_period=4)
    buffer = rl.PrioritizedReplayBuffer(rl.example_transition(env), capacity, num_envs=4)
    return rl.OffPolicyRun(
        agent, env, buffer, batch_size=8, warmup_steps=warmup_steps, key=run_key, **settings
    )


def slow_for(cases, is_slow):
    """`cases` for `parametrize`, of which some run only with the slow tests."""
    return [pytest.param(x, marks=pytest.mark.slow) if is_slow(x) else x for x in cases]


def slow_or_exhaustive(is_in_ci):
    return pytest.mark.slow if is_in_ci else pytest.mark.exhaustive


def train(run, steps, **settings):
    return rl.train(run, steps, progress=False, **settings)


def stopped_by(kind, call, *args, **kwargs):
    """The run and the history that a call carries out in the exception that a signal becomes."""
    with pytest.raises(kind) as caught:
        call(*args, **kwargs)
    return caught.value.run, caught.value.history


def recorded(env, steps=32, *, seed=0, kind=rl.ReplayBuffer):
    """A full buffer of random legal play."""
    return kind(rl.example_transition(env), steps).extend(_random_play(env, steps, jr.key(seed)))


@eqx.filter_jit
def _random_play(env, steps, key):
    return rl.rollout(lambda obs, key: random_action(env, obs, key=key), env, steps=steps, key=key)[
        0
    ]
