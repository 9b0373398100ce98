"""MiniGrid and BabyAI as they come, with the mission as text."""

import sys

import gymnasium
import jax
import minigrid
import numpy as np
import pytest
from minigrid.core.mission import MissionSpace
from minigrid.wrappers import RGBImgPartialObsWrapper

import eqx_rl as rl
from eqx_rl.host._minigrid import missions_of

from ..helpers import KEY, assert_same, slow_for, train

FETCH = "MiniGrid-Fetch-5x5-N2-v0"


def decoded(rows, space):
    words = missions_of(space["mission"]).words
    assert rows.sum(1).max() <= 1
    return " ".join(words[i] for i in rows.nonzero()[1])


@pytest.mark.parametrize("mode", slow_for(["sync", "async"], "async".__eq__))
def test_steps_are_those_of_the_task_stepped_by_hand(mode):
    env = rl.GymnasiumEnv(FETCH, num_envs=2, vectorization=mode, options={"max_steps": 5})
    pool, raw = env._pool(1), gymnasium.make(FETCH, max_steps=5)

    def assert_shows(ours, theirs):
        assert ours["image"].dtype == env.observation_space["image"].dtype == np.float32
        np.testing.assert_array_equal(ours["image"][1], theirs["image"])
        assert ours["direction"][1] == theirs["direction"]
        assert decoded(ours["mission"][1], raw.observation_space) == theirs["mission"]

    assert_shows(pool.reset([3]), raw.reset(seed=4)[0])
    missions = set()
    for actions in np.random.default_rng(0).integers(4, size=(40, 2)):
        next_obs, reward, terminated, truncated, has_stepped, obs = pool.step(actions)
        if has_stepped is not None and not has_stepped[1]:
            assert_shows(obs, raw.reset()[0])
            continue
        theirs, *numbers, _ = raw.step(actions[1])
        assert_shows(next_obs, theirs)
        assert [reward[1], terminated[1], truncated[1]] == numbers
        missions.add(theirs["mission"])
        if any(numbers[1:]) and mode == "sync":
            assert_shows(obs, raw.reset()[0])
    env.close()
    assert len(missions) > 2


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_the_mission_of_every_task_is_kept_word_for_word():
    names = [x for x in gymnasium.registry if x.startswith(("MiniGrid", "BabyAI"))]
    names = [x for x in names if "WFC" not in x]  # Those need a further package.
    assert len(names) > 150
    for name in names:
        env = rl.GymnasiumEnv(name, action_mask=False)
        obs, _ = env.env.reset(seed=0)
        rows = env.encode(obs)["mission"]
        assert rows.shape == env.observation_space["mission"].shape
        assert decoded(rows, env.env.observation_space) == obs["mission"].replace(",", "")


def test_pixels_stay_bytes():
    env = rl.GymnasiumEnv(RGBImgPartialObsWrapper(gymnasium.make(FETCH)))
    assert env.observation_space["image"].dtype == np.uint8
    assert env.encode(env.env.reset(seed=0)[0])["image"].dtype == np.uint8


def test_what_cannot_be_encoded_is_named(monkeypatch):
    env = rl.GymnasiumEnv(FETCH)
    obs, _ = env.env.reset(seed=0)
    with pytest.raises(ValueError, match=r"has the word 'teapot'.*`mission_func`"):
        env.encode(obs | {"mission": "get a red teapot"})
    with pytest.raises(ValueError, match="has more than 6 words"):
        env.encode(obs | {"mission": "go " * 7})
    with pytest.raises(ValueError, match="must be text"):
        env.encode(obs | {"mission": None})
    numbers = list(map(str, range(100)))
    with pytest.raises(ValueError, match="1,000,000 missions"):
        missions_of(MissionSpace(lambda a, b, c: f"{a} {b} {c}", [numbers] * 3))
    monkeypatch.setitem(sys.modules, minigrid.__name__, None)
    with pytest.raises(ImportError, match="needs the extra `minigrid`"):
        rl.GymnasiumEnv(FETCH)


@pytest.mark.slow
def test_a_run_trains_and_a_new_script_opens_its_checkpoint(tmp_path):
    def make():
        env = rl.GymnasiumEnv(FETCH, num_envs=2, options={"max_steps": 5})
        return rl.presets.ppo(env, hidden=(4,), horizon=8, key=KEY)

    run, history = train(make(), 32, checkpoints=rl.Checkpoints(tmp_path))
    assert history.episodes.sum() >= 6
    again, _ = train(make(), 32, checkpoints=rl.Checkpoints(tmp_path))
    assert_same(*(jax.tree.leaves(x.agent) for x in (run, again)))
