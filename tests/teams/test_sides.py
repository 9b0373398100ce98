"""Worlds of unlike agents."""

import equinox as eqx
import jax
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, Duet, assert_same, keys, train
from ..worlds import Chase


def replay_run(key, mice_envs=8):
    seen, done = Chase().observation_space, Chase().action_space
    cat = rl.DQN(rl.QNetwork(seen["cats"], done["cats"], hidden=(), key=key), learning_rate=0.05)
    spaces = seen["mice"], done["mice"]
    parts = (x(*spaces, hidden=(32,), key=key) for x in (rl.DeterministicActor, rl.CriticEnsemble))
    mouse = rl.TD3(*parts, learning_rate=0.01)
    teams = rl.Teams({"mice": rl.SharedTeam(mouse, 2), "cats": rl.Team(rl.stack([cat]))})
    examples = rl.example_transition(Chase(), teams)
    buffers = {
        "cats": rl.stack([rl.PrioritizedReplayBuffer(examples["cats"], 256, num_envs=4)]),
        "mice": rl.ReplayBuffer(examples["mice"], 2_048, num_envs=mice_envs),
    }
    return rl.OffPolicyRun(teams, Chase(), buffers, batch_size=64, warmup_steps=200, key=key)


def preset_run(name):
    sizes = {"hidden": (16,), "learning_rate": 0.01, "num_envs": 16, "horizon": 4}
    sizes |= {"num_minibatches": 1}
    return lambda key: getattr(rl.presets, name)(rl.TimeLimit(Chase(), 5), **sizes, key=key)


def test_a_world_with_sides_joins_its_rewards_in_the_order_of_their_names():
    rl.check_env(Chase(), steps=3)

    def policy(obs, key):
        return {"cats": obs["cats"].obs, "mice": obs["mice"] + np.array([[0.1], [0.2]])}

    returns, info = rl.evaluate(policy, Chase(), episodes=2, info=True, key=KEY)
    np.testing.assert_allclose(returns, [[1, -0.1, -0.2]] * 2, atol=1e-6)
    assert (info["caught"] == 1).all()


def test_each_side_gets_its_own_steps():
    teams = preset_run("mappo")(KEY).agent
    steps, _ = rl.rollout(teams, Chase(), steps=5, key=KEY)
    mice = teams._by_side(steps)["mice"]
    np.testing.assert_allclose(mice.reward, -abs(mice.action - mice.obs)[..., 0])
    assert_same(mice.critic_obs["world"]["mice"][:, 1], mice.obs)
    assert mice.critic_obs["world"]["cats"].shape == (5, 2, 1, 3)


@pytest.mark.slow
@pytest.mark.parametrize("make", [replay_run, preset_run("ppo"), preset_run("mappo")])
def test_each_side_learns_its_own_task(make, tmp_path):
    runs = eqx.filter_jit(eqx.filter_vmap(make))(keys(3))
    runs, history = train(runs, 4_000, checkpoints=rl.Checkpoints(tmp_path))
    assert {name.split(".")[0] for name in history.metrics} == {"cats", "mice"}
    returns = rl.evaluate(runs.agent, Chase(), episodes=32, key=KEY).mean(1)
    assert (returns[:, 0] == 1).all() and (returns[:, 1:] > -0.15).all()  # Standing still: -0.4.
    assert repr(runs).count("learning_rate=") >= 1


def test_each_side_has_minibatches_for_its_own_size():
    teams = eqx.filter_eval_shape(rl.presets.ppo, Chase(), num_envs=512, key=KEY).agent.teams
    assert (teams["cats"].num_minibatches, teams["mice"].num_minibatches) == (8, 16)


def test_a_setting_for_continuous_actions_reaches_the_one_side_that_has_them():
    teams = eqx.filter_eval_shape(rl.presets.ppo, Chase(), std_gain=0.5, key=KEY).agent.teams
    assert teams["mice"].actor.std_gain == 0.5


def test_jaxmarls_unlike_agents_are_sides():
    env = rl.JaxMARLEnv("MPE_simple_tag_v3", sides=True)
    padded = rl.JaxMARLEnv("MPE_simple_tag_v3", pad=True)
    with jax.numpy_rank_promotion("allow"):
        (state, obs), whole = env.reset(key=KEY), padded.reset(key=KEY)[1]
        assert_same((obs["adversary"], obs["agent"]), (whole[:3], whole[3:, :14]))
        step = env.step(state, {"adversary": np.arange(3), "agent": np.array([4])}, key=KEY)[1]
        theirs = padded.step(state, np.array([0, 1, 2, 4]), key=KEY)[1]
    assert_same(
        (step.obs["agent"], step.reward), (theirs.obs[3:, :14], np.split(theirs.reward, [3]))
    )


def mixed():
    teams = replay_run(KEY).agent.teams | {"mice": preset_run("ppo")(KEY).agent.teams["mice"]}
    return rl.OnPolicyRun(rl.Teams(teams), Chase(), num_envs=2, horizon=2, key=KEY)


def on_policy(agent, env):
    return rl.OnPolicyRun(agent, env, num_envs=4, horizon=4, key=KEY)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: replay_run(KEY, mice_envs=4), "different numbers of worlds"),
        (mixed, "must be an on-policy agent"),
        (lambda: rl.presets.dqn(Chase(), key=KEY), "has sides"),
        (lambda: rl.FrameStack(Chase(), 2), "has sides"),
        (lambda: on_policy(rl.presets.pqn(Duet(), key=KEY).agent, Chase()), r"takes `rl\.Teams`"),
        (lambda: on_policy(preset_run("ppo")(KEY).agent, Duet()), "agent axes must agree"),
        (lambda: on_policy(preset_run("ppo")(KEY).agent.teams, Chase()), r"in `rl\.Teams`"),
        (lambda: rl.Teams({"cats": rl.presets.pqn(Duet(), key=KEY).agent.agent}), "SharedTeam"),
    ],
)
def test_what_does_not_fit_is_refused(make, message, without_type_checks):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
