import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, Count, assert_close, keys, train


class Guesses(rl.AbstractEnv):
    """Agent `i` sees its own coin, and earns `i + 1` for naming it plus `i`, modulo 2."""

    observation_space = property(lambda self: rl.Discrete(2))
    action_space = property(lambda self: rl.Discrete(2))

    def reset(self, *, key):
        coins = jr.randint(key, (3,), 0, 2)
        return coins, coins

    def step(self, state, action, *, key):
        right = action == (state + jnp.arange(3)) % 2
        return state, rl.Step(state, right * jnp.arange(1.0, 4), True, False)


def network(key):
    return rl.QNetwork(rl.Discrete(2), rl.Discrete(2), hidden=(), key=key)


def dqn(key):
    return rl.DQN(network(key), learning_rate=0.05)


def bootstrapped(key):
    return rl.BootstrappedDQN(
        eqx.filter_vmap(network)(jr.split(key)), learning_rate=0.05, epsilon=0.5
    )


def team_run(key, make_agent=dqn, env=None, agents=3, buffers=3):
    members = [make_agent(k) for k in jr.split(key, agents)]
    buffer = rl.PrioritizedReplayBuffer(
        rl.example_transition(Guesses(), members[0]), 64, num_envs=2
    )
    team, buffers = rl.Team(rl.stack(members)), rl.stack([buffer] * buffers)
    return rl.OffPolicyRun(team, env or Guesses(), buffers, batch_size=16, warmup_steps=20, key=key)


@pytest.mark.parametrize("make_agent", [dqn, bootstrapped])
@pytest.mark.slow
def test_each_agent_learns_its_own_task_in_every_seed(make_agent):
    rl.check_env(Guesses(), steps=4)
    runs = eqx.filter_vmap(lambda key: team_run(key, make_agent))(keys(3))
    runs, history = train(runs, 400, records=2)
    assert runs.population_shape == runs.agent.population_shape == (3,)
    assert history.episode_return.shape == (3, 2) and runs.buffer.size.shape == (3, 3)
    returns = rl.evaluate(runs.agent, Guesses(), episodes=10, key=KEY)
    np.testing.assert_array_equal(returns, np.broadcast_to([1, 2, 3], (3, 10, 3)))
    np.testing.assert_array_equal(runs.buffer._ring.items.reward.max(-1), [[1, 2, 3]] * 3)


@pytest.mark.slow
def test_a_team_in_a_population_matches_itself_alone():
    runs, _ = train(eqx.filter_vmap(team_run)(keys(3)), 40)
    assert_close(rl.member(runs, 2), train(team_run(keys(3)[2]), 40)[0])


def test_equal_agents_explore_with_keys_of_their_own():
    team = rl.Team(rl.stack([dqn(KEY)] * 64))
    assert 16 < team.act(jnp.zeros(64, int), key=KEY).sum() < 48


@pytest.mark.parametrize("change", [{"agents": 2}, {"buffers": 2}, {"env": Count()}])
def test_agent_axes_must_agree(change):
    with pytest.raises(ValueError, match="agent axes must agree"):
        team_run(KEY, **change)


def test_a_team_is_made_from_a_stack(without_type_checks):
    with pytest.raises(TypeError, match=r"rl\.stack"):
        rl.Team([dqn(KEY)] * 2)
    with pytest.raises(ValueError, match="one leading axis"):
        rl.Team(dqn(KEY))


def test_each_agent_can_be_normalised():
    def normalized(key):
        return rl.Normalized(dqn(key), rl.Discrete(2))

    assert train(team_run(KEY, normalized), 40)[0].agent.agents.updates.min() > 0
