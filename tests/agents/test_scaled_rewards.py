import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, Aim, Duet, Table, assert_close, differ, keys, train, window


def scaled(num_envs=1, **settings):
    return rl.ScaledRewards(rl.DQN(Table([[0, 0]]), gamma=0.9), num_envs=num_envs, **settings)


def test_the_scale_is_the_deviation_of_each_environments_discounted_sums():
    generator, agent, sums, seen = np.random.default_rng(0), scaled(3), np.zeros(3), []
    for steps in (1, 4, 2):
        rewards, ends = generator.normal(1, 2, (steps, 3)), generator.integers(0, 5, (steps, 3))
        for reward, end in zip(rewards, ends):
            seen.append(sums := 0.9 * sums + reward)
            sums = np.where(end < 2, 0, sums)
        flags = {
            name: np.flatnonzero(ends == i) for i, name in enumerate(["terminated", "truncated"])
        }
        agent = agent.observe(window(rewards.ravel(), **flags))
        assert agent.scale == pytest.approx(np.std(seen), 1e-5)
    assert agent.transform(window([6.0])).reward == pytest.approx(6 / np.std(seen), 1e-5)


def test_rare_or_constant_rewards_stay_within_max_return():
    agent = scaled(max_return=4).observe(window([0] * 999))
    assert agent.scale == 1 and agent.observe(window([-2])).scale == 0.5
    assert scaled(max_return=4).observe(window([8] * 9, terminated=range(9))).scale == 2


def test_a_prize_is_worth_64_costs_until_one_is_found():
    agent = scaled(max_return=2, by="prize")
    assert agent.observe(window([0, 0])).scale == 1
    agent = agent.observe(window([-1, -3]))
    assert agent.scale == 96
    assert agent.observe(window([0, 10])).scale == 5
    assert agent.observe(window([1, 0])).observe(window([0, -8])).scale == 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo_mujoco", "xqc"])
def test_learning_does_not_depend_on_the_units_of_the_rewards(name):
    sizes = {"num_minibatches": 2, "horizon": 8, "num_epochs": 2}
    sizes = {"warmup_steps": 8, "batch_size": 8, "capacity": 64} if name == "xqc" else sizes

    def make(factor):
        env = rl.MapReward(Aim(), eqx.Partial(jnp.multiply, factor))
        return getattr(rl.presets, name)(env, hidden=(4,), num_envs=4, **sizes, key=KEY)

    runs = eqx.filter_jit(eqx.filter_vmap(make))(jnp.array([1, 2.0**-20, 2.0**20]))
    trained, history = train(runs, 64, records=1)
    first, *others = (rl.member(trained.agent.unwrapped, i) for i in range(3))
    assert_close(others, [first] * 2, 1e-5)
    assert differ(first.actor, rl.member(runs.agent.unwrapped, 0).actor)
    assert_close(history.episode_return[2], history.episode_return[0] * 2**20)


def team(wrap):
    def make(key):
        return wrap(rl.PQN(rl.QNetwork(rl.Discrete(2), rl.Discrete(2), hidden=(), key=key)))

    return rl.Team(eqx.filter_vmap(make)(keys(2)))


def test_each_agent_of_a_team_has_a_scale_of_its_own():
    env = rl.MapReward(Duet(), lambda reward: reward * jnp.array([1.0, 100.0]))
    agent = team(lambda agent: rl.ScaledRewards(agent, num_envs=8))
    run, _ = train(rl.OnPolicyRun(agent, env, num_envs=8, horizon=8, key=KEY), 256)
    np.testing.assert_allclose(run.agent.agents.scale, [0.5, 50], 0.05)
    with pytest.raises(TypeError, match="wrap them, not the team"):
        rl.ScaledRewards(team(lambda agent: agent), num_envs=8)


def test_another_number_of_environments_is_refused():
    agent = rl.ScaledRewards(rl.presets.ppo(Aim(), key=KEY).agent, num_envs=4)
    with pytest.raises(ValueError, match="give it `num_envs=8`"):
        rl.OnPolicyRun(agent, Aim(), num_envs=8, horizon=8, key=KEY)
    for by in "deviation", "prize":
        with pytest.raises(ValueError, match="3 environments, but was given 4 steps"):
            jax.eval_shape(scaled(3, by=by).observe, window([1] * 4))
