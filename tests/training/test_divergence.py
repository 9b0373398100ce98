"""`diverged` means that the learning state went non-finite, and nothing else."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqx_rl as rl

from ..helpers import KEY, Count, differ, dqn_run, keys, train
from ..host.test_gymnasium import Counting, counting_run

pytestmark = pytest.mark.filterwarnings("error:.*diverged")


class Growing(rl.AbstractOnPolicyAgent):
    """Multiplies its weight at each update. It has an infinite constant, and reports a NaN."""

    weight: jax.Array
    factor: jax.Array
    limit: jax.Array

    population_shape = property(lambda self: self.weight.shape)

    def step(self, obs, memory, *, key, explore=True):
        return 0, None, None

    def update(self, transitions, *, key):
        grown = eqx.tree_at(lambda agent: agent.weight, self, self.weight * self.factor)
        return grown, {"undefined": 0 * self.limit}


@eqx.filter_vmap
def growing(factor):
    agent = Growing(jnp.ones(()), factor, jnp.array(jnp.inf))
    return rl.OnPolicyRun(agent, Count(), num_envs=1, horizon=1, key=KEY)


def test_a_weight_that_overflows_counts_and_a_metric_or_a_constant_does_not():
    with pytest.warns(RuntimeWarning, match=r"Members \[1\] diverged"):
        _, history = train(growing(jnp.array([1.0, 1e15])), 4)
    assert np.isnan(history.metrics["undefined"]).all()
    assert history.diverged.tolist() == [[False] * 4, [False, False, True, True]]


class Attending(eqx.Module):
    network: rl.QNetwork
    mask: jax.Array

    def __call__(self, obs):
        values = self.network(obs)
        return values + jax.nn.softmax(values + self.mask)


def test_a_network_with_a_mask_of_minus_infinity_trains_and_competes():
    @eqx.filter_jit
    @eqx.filter_vmap
    def make(key, rate):
        env = Count()
        network = rl.QNetwork(env.observation_space, env.action_space, hidden=(), key=key)
        network = Attending(network, jnp.array([0, -jnp.inf]))
        agent = rl.DQN(network, learning_rate=rate, optimizer=optax.adamw, target_period=2)
        buffer = rl.ReplayBuffer(rl.example_transition(env), 20)
        return rl.OffPolicyRun(agent, env, buffer, batch_size=4, warmup_steps=2, key=key)

    score = lambda runs, key: runs.agent.learning_rate  # noqa: E731
    pbt = rl.PBT({"agent.gamma": (0.5, 1)}, every_steps=100, score=score, key=KEY)
    fresh = make(keys(2), jnp.array([0.01, 0.05]))
    runs, history = train(fresh, 200, records=2, pbt=pbt)
    assert not history.diverged.any() and history.parent[:, -1].tolist() == [1, 1]
    assert np.isfinite(history.metrics["loss"]).all()
    assert differ(runs.agent.q_network.network, fresh.agent.q_network.network)
    assert runs.agent.target_network.mask[:, 1].tolist() == [-np.inf] * 2


class Spike(Count):
    def step(self, state, action, *, key):
        state, step = super().step(state, action, key=key)
        obs = jnp.where(state > 2, self.reward, state)
        return state, rl.Step(obs, 1.0, step.terminated, False)


def test_an_observation_that_overflows_the_statistics_counts():
    @eqx.filter_jit
    @eqx.filter_vmap
    def make(size):
        settings = {"hidden": (), "capacity": 8, "num_envs": 1, "prioritized": False}
        return rl.presets.dqn(Spike(9, reward=size), normalize=True, **settings, key=KEY)

    with pytest.warns(RuntimeWarning, match=r"Members \[1\] diverged"):
        _, history = train(make(jnp.array([1e3, 1e20])), 3)
    assert history.diverged[1].tolist() == [False, False, True]


def test_an_optimisers_infinite_moment_counts_from_the_start_of_a_later_call():
    runs = eqx.filter_vmap(dqn_run)(keys(2))
    where = lambda run: run.agent.learner._state[0].nu.mlp.layers[0].bias  # noqa: E731
    with pytest.warns(RuntimeWarning, match=r"Members \[0\] diverged"):
        train(eqx.tree_at(where, runs, where(runs).at[0, 0].set(jnp.inf)), 4)


@pytest.mark.parametrize("on_host", [False, True])
def test_an_agent_whose_weights_are_nan_scores_nan(on_host):
    run = counting_run(Counting()) if on_host else dqn_run(KEY)
    poison = lambda network: jax.tree.map(lambda x: x * jnp.nan, network)  # noqa: E731
    broken = eqx.tree_at(lambda agent: agent.unwrapped.q_network, run.agent, replace_fn=poison)
    returns = rl.evaluate(rl.stack([run.agent, broken]), run.env, episodes=2, key=KEY)
    assert np.isnan(returns).tolist() == [[False, False], [True, True]]
