"""PettingZoo's parallel environments as shared worlds."""

import functools
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from mpe2 import simple_speaker_listener_v4, simple_spread_v4, simple_tag_v4
from pettingzoo.utils.conversions import turn_based_aec_to_parallel

import eqx_rl as rl

from ..helpers import KEY, assert_same, differ, keys, train

SMALL = {"hidden": (4,), "key": KEY}


class Errands(pettingzoo.ParallelEnv):
    """Runner `i` is paid `i + 1` times its action. The first leaves after 2 of the 3 steps.

    Each sees the time and its number, and may not take the action that is the time.
    """

    possible_agents = ("runner_0", "runner_1")

    def __init__(self, mask="info", ends="truncated"):
        self.mask, self.ends = mask, ends

    def observation_space(self, agent):
        box = spaces.Box(0, 9, (2,))
        if self.mask == "observation":
            return spaces.Dict({"observation": box, "action_mask": spaces.MultiBinary(3)})
        return box

    def action_space(self, agent):
        return spaces.Discrete(3)

    def state(self):
        return np.array([10.0 * self.time])

    def show(self):
        legal = (np.arange(3) != self.time).astype(np.int8)
        obs = {x: np.array([self.time, int(x[-1]) + 1], np.float32) for x in self.agents}
        infos = {x: {"time": self.time} for x in self.agents}
        if self.mask == "observation":
            return {x: {"observation": obs[x], "action_mask": legal} for x in obs}, infos
        return obs, {x: infos[x] | {"action_mask": legal} for x in obs}

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, list(self.possible_agents)
        return self.show()

    def step(self, actions):
        assert list(actions) == self.agents and self.time not in actions.values()
        self.time += 1
        rewards = {x: (int(x[-1]) + 1) * int(actions[x]) for x in self.agents}
        obs, infos = self.show()
        is_over = self.time == 3
        truncated = dict.fromkeys(self.agents, is_over and self.ends == "truncated")
        terminated = dict.fromkeys(self.agents, is_over and self.ends == "terminated")
        if self.time == 2:
            terminated["runner_0"] = True
        self.agents = [x for x in self.agents if not terminated[x] and not truncated[x]]
        return obs, rewards, terminated, truncated, infos


class Highest(rl.AbstractPolicy):
    def step(self, obs, memory, *, key, explore=True):
        return jnp.where(obs.legal[:, 2], 2, 1), None, None


def test_a_run_stores_who_was_there_with_their_masks_and_the_state():
    env = rl.PettingZooEnv(Errands, num_envs=2)
    run = rl.presets.qmix(env, capacity=12, batch_size=2, warmup_steps=8, **SMALL)
    trained, history = train(run, 12, records=1)
    steps = jax.tree.map(lambda x: np.asarray(x)[1::2], trained.buffer._ring.items)
    time = np.tile([0, 1, 2], 2)
    np.testing.assert_array_equal(steps.active, np.stack([time < 2, time < 3], 1))
    np.testing.assert_array_equal(steps.next_active, np.stack([time < 1, time < 3], 1))
    np.testing.assert_array_equal(steps.truncated, time == 2)
    assert not steps.terminated.any()
    np.testing.assert_array_equal(steps.obs.obs[:, 1], np.stack([time, 0 * time + 2], 1))
    np.testing.assert_array_equal(steps.next_obs.obs[:3, 0], [[1, 1], [2, 1], [0, 0]])
    np.testing.assert_array_equal(steps.obs.legal[:, 1], time[:, None] != np.arange(3)[None])
    np.testing.assert_array_equal(steps.critic_obs[:, 0], 10 * time)
    np.testing.assert_array_equal(steps.next_critic_obs[:, 0], 10 * time + 10)
    np.testing.assert_array_equal(steps.reward, steps.action * steps.active * np.array([[1, 2]]))
    rewards = np.asarray(trained.buffer._ring.items.reward)
    np.testing.assert_allclose(history.episode_return[-1], rewards.mean(1).sum() / 4)
    assert history.info["time"][-1] == 2.5
    assert differ(trained.agent.q_network, run.agent.q_network)


def test_an_episode_terminates_if_no_agent_ran_out_of_time():
    pool = rl.PettingZooEnv(Errands, options={"ends": "terminated"})._pool(1)
    pool.reset([0], True)
    for action in (1, 0, 0):
        final, _, terminated, truncated, _, first = pool.step(np.full((1, 2), action))
    assert terminated[0] and not truncated[0] and not final.active.any()
    assert first.active.all() and final.state[0] == 0 and first.state[0] == 0


@pytest.mark.parametrize("mask", ["info", "observation"])
def test_evaluation_gives_each_agents_return_and_its_last_info(mask):
    env = rl.PettingZooEnv(Errands, num_envs=2, options={"mask": mask})
    returns, info = rl.evaluate(Highest(), env, episodes=3, info=True, key=KEY)
    assert returns.tolist() == [[4, 10]] * 3
    assert info["time"].tolist() == [[2, 3]] * 3


TASKS = {
    "equal": (simple_spread_v4, {}, {}),
    "padded": (simple_speaker_listener_v4, {}, {"pad": True}),
    "padded floats": (simple_speaker_listener_v4, {"continuous_actions": True}, {"pad": True}),
    "sides": (simple_tag_v4, {"continuous_actions": True}, {"sides": True}),
}


@pytest.mark.parametrize("task", TASKS)
def test_steps_are_those_of_the_task_stepped_by_hand(task):
    module, options, how = TASKS[task]
    options = options | {"max_cycles": 3}
    env = rl.PettingZooEnv(module.parallel_env, num_envs=2, options=options, **how)
    pool, raw = env._pool(1), module.parallel_env(**options)

    def rows(tree):
        if "sides" in how:
            return [*tree["adversary"][1], *tree["agent"][1]]
        return list(tree[1])

    def assert_shows(view, theirs):
        np.testing.assert_array_equal(view.state[1], raw.state())
        for name, row in zip(env.agents, rows(rl.toolkit.unmask(view.obs)[0]), strict=True):
            padding = 0, len(row) - len(theirs[name])
            np.testing.assert_array_equal(row, np.pad(theirs[name], padding))
        assert_same(env.encode(theirs, {}, list(theirs)), jax.tree.map(lambda x: x[1], view.obs))

    def draw(space, agents):
        if isinstance(space, rl.Discrete):
            return random.integers(3, size=(2, agents))
        return random.random((2, agents, *space.shape), np.float32)

    view = pool.reset([3], True)
    assert_shows(view, raw.reset(seed=4)[0])
    if task == "padded":
        assert view.obs.legal[0].sum(1).tolist() == [3, 5]
    random = np.random.default_rng(0)
    for time in range(1, 8):
        if "sides" in how:
            actions = {x: draw(env.action_space[x], n) for x, n in [("adversary", 3), ("agent", 1)]}
        else:
            actions = draw(env.action_space, env.num_agents)
        final, reward, terminated, truncated, _, view = pool.step(actions)
        given = dict(zip(env.agents, rows(actions)))
        given = {k: x[: raw.action_space(k).shape[0]] if x.ndim else x for k, x in given.items()}
        assert_same(env.decode(jax.tree.map(lambda x: x[1], actions), raw.agents), given)
        theirs, rewards, *_ = raw.step(given)
        assert_shows(final, theirs)
        assert reward[1].tolist() == [rewards[name] for name in env.agents]
        assert not terminated[1] and truncated[1] == (time % 3 == 0) and final.active.all()
        if truncated[1]:
            assert_shows(view, raw.reset()[0])


@pytest.mark.slow
def test_a_population_of_sides_trains_resumes_and_is_evaluated(tmp_path):
    def build(max_cycles=3):
        make = functools.partial(simple_tag_v4.parallel_env, max_cycles=max_cycles)
        env = rl.PettingZooEnv(make, num_envs=2, sides=True)
        preset = lambda key: rl.presets.mappo(env, hidden=(4,), horizon=3, key=key)  # noqa: E731
        return eqx.filter_vmap(preset)(keys(2))

    runs = build()
    assert rl.critic_space(runs.env)["agent"]["world"].shape == (62,)
    half, history = train(runs, 12, checkpoints=rl.Checkpoints(tmp_path))
    assert np.isfinite(history.episode_return[:, -1]).all()
    resumed, _ = train(build(), 24, checkpoints=rl.Checkpoints(tmp_path))
    assert (resumed.steps == 24).all() and differ(resumed.agent, half.agent)
    assert rl.evaluate(resumed.agent, resumed.env, episodes=3, key=KEY).shape == (2, 3, 4)
    with pytest.raises(ValueError, match=r"another experiment.*max_cycles"):
        train(build(4), 24, checkpoints=rl.Checkpoints(tmp_path))


def test_the_state_is_read_only_for_an_agent_that_needs_it():
    env = rl.PettingZooEnv(Errands)
    assert env._pool(1).reset([0], False).state is None
    assert rl.critic_space(env)["world"].shape == (1,)
    assert rl.critic_space(rl.PettingZooEnv(Errands, use_state=False))["world"].shape == (2, 2)


class Stateless(Errands):
    state = pettingzoo.ParallelEnv.state


class Hiding(Errands):
    def __init__(self):
        super().__init__()
        self.state = {"time": 0}


class Pictured(Errands):
    def state(self):
        return np.zeros((16, 16, 3), np.uint8)


@pytest.mark.parametrize("make", [Stateless, Hiding, Pictured])
def test_without_a_state_to_use_a_critic_sees_all_observations(make):
    assert rl.critic_space(rl.PettingZooEnv(make))["world"].shape == (2, 2)


def test_an_agent_may_join_late_with_a_mask_in_its_info():
    class Late(Errands):
        def reset(self, seed=None, options=None):
            self.time, self.agents = 0, ["runner_0"]
            return self.show()

        def step(self, actions):
            _, *rest, _ = super().step(actions)
            self.agents = list(self.possible_agents)
            obs, infos = self.show()
            return obs, *rest, infos

    pool = rl.PettingZooEnv(Late)._pool(1)
    assert pool.reset([0]).active.tolist() == [[True, False]]
    *_, view = pool.step(np.ones((1, 2), int))
    assert view.active.all() and view.obs.legal[0, 1].tolist() == [True, False, True]


class Nameless(Errands):
    possible_agents = ()


def in_turns():
    return turn_based_aec_to_parallel(simple_spread_v4.env())


@pytest.mark.parametrize(
    ("make", "how", "message"),
    [
        (simple_spread_v4.env, {}, "turn-based.*`parallel_env`"),
        (in_turns, {}, "turn-based.*`parallel_env`"),
        (Errands(), {}, "takes a function"),
        (list, {}, "must give a `pettingzoo.ParallelEnv`"),
        (Nameless, {}, "no `possible_agents`"),
        (Stateless, {"use_state": True}, r"no `state\(\)`"),
        (simple_tag_v4.parallel_env, {}, r"adversary_0 sees \[\(16,\)\].*`sides=True`.*`pad=True`"),
    ],
)
def test_what_cannot_be_supported_is_refused_at_once(make, how, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rl.PettingZooEnv(make, **how)


def test_a_preset_says_what_to_do_with_pettingzoos_own_objects(monkeypatch):
    with pytest.raises(TypeError, match="takes a function"):
        rl.presets.mappo(Errands(), key=KEY)
    with pytest.raises(TypeError, match="turn-based"):
        rl.presets.mappo(simple_spread_v4.env(), key=KEY)
    with pytest.raises(ValueError, match="brings 1"):
        rl.presets.mappo(rl.PettingZooEnv(Errands), num_envs=2, key=KEY)
    monkeypatch.setitem(sys.modules, "pettingzoo", None)
    with pytest.raises(ImportError, match="the extra `pettingzoo`"):
        rl.PettingZooEnv(Errands)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda env, result: result[:4], "five dicts"),
        (lambda env, result: ({}, *result[1:]), "no observation for 'runner_0'"),
        (lambda env, result: (result[0], {"runner_0": None}, *result[2:]), "one number"),
        (lambda env, result: (*result[:4], {}), "runner_0 no `action_mask`"),
        (lambda env, result: env.agents.append("guest") or result, "'guest' has appeared"),
    ],
)
def test_a_step_that_breaks_the_interface_is_named(spoil, message):
    class Spoiled(Errands):
        def step(self, actions):
            return spoil(self, super().step(actions))

    pool = rl.PettingZooEnv(Spoiled)._pool(1)
    pool.reset([0], False)
    with pytest.raises((TypeError, ValueError), match=message):
        pool.step(np.ones((1, 2), int))
