"""Gymnasium environments as people write them: masks, odd spaces, and slips in the interface."""

import dataclasses

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import eqx_rl as rl

from ..helpers import KEY, train
from .test_gymnasium import SMALL, Counting, counting_run, stored, vector


class Dial(gym.Env):
    """Counts to three. Only the action `count + 1` is legal, and the last step gives no mask."""

    action_space = spaces.Discrete(5)

    def __init__(self, where="info", truncates=False):
        self.where, self.truncates = where, truncates
        mask = {"action_mask": spaces.MultiBinary(5)} if where == "observation" else {}
        self.observation_space = spaces.Dict({"count": spaces.Discrete(4)} | mask)

    def observe(self):
        mask = {"action_mask": np.int8(np.arange(5) == self.count + 1)}
        if self.where == "observation":
            return {"count": self.count} | mask, {}
        return {"count": self.count}, mask if self.count < 3 or self.truncates else {}

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.observe()

    def step(self, action):
        is_legal, self.count = action == self.count + 1, self.count + 1
        (obs, info), done = self.observe(), self.count == 3
        return obs, float(is_legal), done and not self.truncates, done and self.truncates, info


@pytest.mark.parametrize("where", ["info", "observation"])
@pytest.mark.parametrize("mode", [None, "wrapped", *AutoresetMode])
def test_with_masks_no_action_is_illegal_and_each_successor_has_its_own(where, mode):
    makers = [lambda: Dial(where, truncates=True), lambda: Dial(where)]
    if mode == "wrapped":
        env = gym.vector.VectorWrapper(SyncVectorEnv(makers))
    else:
        env = SyncVectorEnv(makers, autoreset_mode=mode) if mode else makers[0]()
    env = rl.GymnasiumEnv(env, action_mask=True)
    run, _ = train(counting_run(env), 40)
    rows, size = run.buffer._ring.items, int(run.buffer.size)
    assert size == 40 and (rows.reward[:size] == 1).all()
    going_on = np.flatnonzero(~rows.terminated[:size])
    assert (rows.next_obs.legal[going_on].argmax(1) == rows.action[going_on] + 1).all()
    assert rl.evaluate(run.agent, env, episodes=3, key=KEY).tolist() == [3] * 3


@pytest.mark.parametrize("where", ["info", "observation"])
def test_a_mask_is_applied_unless_it_was_turned_off(where):
    assert isinstance(rl.GymnasiumEnv(Dial(where)).observation_space, rl.Masked)
    env = rl.GymnasiumEnv(Dial(where), action_mask=False)
    assert not isinstance(env.observation_space, rl.Masked)
    assert not isinstance(env._pool(1).reset([0]), rl.Masked)


def test_a_mask_that_is_asked_for_must_be_there():
    env = rl.GymnasiumEnv(Counting(), action_mask=True)
    with pytest.raises(ValueError, match="gave no `action_mask`"):
        rl.evaluate(lambda obs, key: 5, env, episodes=1, key=KEY)


class Narrow(gym.Env):
    """Pays for each action that lies in its space, whose bounds float32 rounds outwards."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Box(-0.4, 0.4, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action in self.action_space), True, False, {}


@pytest.mark.parametrize("action", [-0.4, 0.1, 0.4])
def test_actions_at_the_bounds_of_a_float64_box_lie_in_it(action):
    assert rl.evaluate(lambda obs, key: jnp.array([action]), Narrow(), episodes=1, key=KEY) == 1


def test_an_unhashable_environment_trains():
    @dataclasses.dataclass
    class Plain(Counting):
        length: int = 2
        fails_at: int | None = None
        steps: int = 0

    run, history = train(counting_run(Plain()), 20, records=1)
    assert run.agent.updates > 0 and history.episode_return == 2


@pytest.mark.slow
def test_without_shared_memory_only_steps_that_happened_are_stored():
    settings = {"kind": AsyncVectorEnv, "context": "spawn", "shared_memory": False}
    env = rl.GymnasiumEnv(vector(AutoresetMode.NEXT_STEP, **settings))
    run, _ = train(counting_run(env), 24)
    # An evaluation stops right at an episode's end, which leaves the worker with a reset to make.
    for _ in range(2):
        assert rl.evaluate(run.agent, env, episodes=2, key=KEY).tolist() == [2, 5]
    rows = stored(train(run, 16)[0])
    env.close()
    assert (rows.reward == 1).all() and (rows.next_obs["count"] == rows.obs["count"] + 1).all()


def test_an_observation_outside_a_space_that_does_not_start_at_zero_is_refused():
    raw = Counting()
    raw.observation_space = spaces.Discrete(3, start=10)
    env = rl.GymnasiumEnv(raw)
    agent = counting_run(env).agent
    with pytest.raises(ValueError, match=r"1 is not in its `Discrete` space, which has 10 to 12"):
        agent.act(1, key=KEY)
    assert env.encode(11) == 11 and agent.act(11, key=KEY) in (5, 6)


@pytest.mark.parametrize(
    "name", ["dqn", "rainbow", "quantile_dqn", "bootstrapped_dqn", "sac", "td3", "pets", "muzero"]
)
def test_a_presets_num_envs_must_be_that_of_the_environment(name):
    env = Narrow() if name in ("sac", "td3", "pets") else Counting()
    with pytest.raises(ValueError, match=r"`num_envs` is 8.*GymnasiumEnv\(name, num_envs=8\)"):
        getattr(rl.presets, name)(env, **SMALL, num_envs=8, key=KEY)


def test_a_num_envs_that_agrees_is_taken():
    env = rl.GymnasiumEnv("CartPole-v1", num_envs=3)
    assert rl.presets.dqn(env, **SMALL, num_envs=3, key=KEY).buffer.num_envs == 3


def test_the_layout_of_an_image_can_be_given():
    raw = Counting()
    raw.observation_space = spaces.Dict(camera=spaces.Box(0, 255, (3, 32, 32), np.uint8))
    space = rl.GymnasiumEnv(raw, layout={"camera": "CHW"}).observation_space
    assert rl.Encoder(space, key=KEY).size == 30 * 30 * 16
    with pytest.raises(ValueError, match="some of the keys"):
        rl.GymnasiumEnv(raw, layout={"kamera": "CHW"})


OBS = {"count": np.zeros(1)}


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("step", (OBS, 1.0, False, {}), "five values.*returned 4.*`done`"),
        ("step", (OBS, None, False, False, {}), "gave None as its `reward`"),
        ("step", (OBS, 1.0, None, False, {}), "gave None as its `terminated`"),
        ("step", (OBS, [1.0, 2.0], False, False, {}), "`reward`, which must be one number"),
        ("reset", OBS, r"must return `\(obs, info\)`"),
    ],
)
def test_slips_in_the_interface_are_named(method, result, message):
    env = Counting()
    setattr(env, method, lambda *_, **__: result)
    with pytest.raises(TypeError, match=message):
        train(counting_run(env), 2)


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_multi_discrete_actions_are_named(name):
    env = Counting()
    env.action_space = spaces.MultiDiscrete([2, 3])
    with pytest.raises(TypeError, match=r"sizes \[2, 3\].*`MultiDiscrete`.*`Discrete\(6\)`"):
        getattr(rl.presets, name)(env, key=KEY)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_the_previous_action_and_reward_are_shown_in_every_autoreset_mode(mode):
    modes = {"autoreset_mode": mode}
    envs = gym.make_vec("CartPole-v1", 2, "sync", vector_kwargs=modes)
    env = rl.GymnasiumEnv(gym.vector.VectorWrapper(envs), observe_previous=True)
    run = rl.presets.dqn(env, hidden=(), capacity=200, warmup_steps=200, key=KEY)
    steps = jax.tree.map(lambda x: x.reshape(100, 2, -1), train(run, 200)[0].buffer._ring.items)
    assert steps.terminated.sum() > 2
    for name in "action", "reward":
        np.testing.assert_array_equal(steps.next_obs[name], getattr(steps, name))
        shown = np.where(steps.terminated, 0, getattr(steps, name))[:-1]
        np.testing.assert_array_equal(steps.obs[name][1:], shown)
    obs = np.zeros(4, np.float32)
    assert env.encode(obs)["reward"] == 0 and env.encode(obs, previous=(1, 2.0))["reward"] == 2
    with pytest.raises(TypeError, match="observe_previous=True"):
        rl.GymnasiumEnv("CartPole-v1").encode(obs, previous=(1, 2.0))
