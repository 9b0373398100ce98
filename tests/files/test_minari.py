"""Minari's datasets, written by its own collector or by us."""

import dataclasses

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import minari
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, Count, Lock, assert_same, keys, recorded, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
SPACES = {
    "observation_space": gymnasium.spaces.Dict(
        place=gymnasium.spaces.Box(-9, 9, (2,), np.float64),
        floor=gymnasium.spaces.Discrete(3, start=5),
    ),
    "action_space": gymnasium.spaces.Box(-1, 1, (1,)),
}


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def episode(terminated=False, truncated=False, **changes):
    made = minari.data_collector.EpisodeBuffer(
        observations={"place": np.arange(6.0).reshape(3, 2), "floor": np.array([5, 6, 7])},
        actions=np.float32([[-1], [1]]),
        rewards=[1.0, 2.0],
        terminations=[False, terminated],
        truncations=[False, truncated],
    )
    return dataclasses.replace(made, **changes)


def dataset(*episodes):
    return minari.create_dataset_from_buffers("mine-v0", list(episodes), **SPACES)


def test_dict_observations_and_every_kind_of_end():
    data = dataset(episode(terminated=True), episode(truncated=True), episode())
    buffer = rl.from_minari("mine-v0")
    steps = buffer._ring.items
    assert buffer.size == buffer.capacity == 6
    assert (
        steps.obs["floor"].tolist() == [5, 6] * 3 and steps.next_obs["floor"].tolist() == [6, 7] * 3
    )
    assert steps.next_obs["place"][1].tolist() == [4, 5] and steps.reward.tolist() == [1, 2] * 3
    assert steps.terminated.tolist() == [0, 1, 0, 0, 0, 0]
    assert steps.truncated.tolist() == [0, 0, 0, 1, 0, 1]
    assert rl.from_minari(data.filter_episodes(lambda x: x.id == 1)).size == 2
    run, _ = train(rl.presets.bc(data, buffer, hidden=(), batch_size=2, key=KEY), 2)
    assert run.agent.updates == 2


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"rewards": [1.0, np.nan]}, "`rewards` at step 1 of episode 1 of mine-v0 holds nan"),
        (
            {"actions": np.float32([[1.5], [0]])},
            r"`actions` at step 0 of episode 1 .* 1.5, outside",
        ),
        ({"actions": np.float32([[0, 0], [0, 0]])}, r"`actions` of episode 1 .* shape \(2,\)"),
        ({"terminations": [False]}, "`terminations` of episode 1"),
        (
            {"observations": {"place": np.zeros((2, 2)), "floor": np.array([5, 5, 5])}},
            r"`observations\['place'\]` of episode 1 .* 3 observations",
        ),
        (
            {"observations": {"place": np.full((3, 2), np.nan), "floor": np.array([5, 5, 5])}},
            r"`observations\['place'\]` at step 0 of episode 1",
        ),
    ],
)
def test_a_fault_names_its_episode_and_field(changes, message):
    with pytest.raises(ValueError, match=message):
        rl.from_minari(dataset(episode(), episode(**changes)))


def test_what_minaris_collector_recorded_goes_back_unchanged():
    collector = minari.DataCollector(gymnasium.make("Blackjack-v1"))
    for seed in range(3):
        collector.reset(seed=seed)
        while not collector.step(1)[2]:
            pass
    first = collector.create_dataset("cards/first-v0")
    steps = rl.from_minari(first)._ring.items
    second = rl.to_minari("cards/second-v0", steps, rl.GymnasiumEnv("Blackjack-v1", num_envs=2))
    assert second.recover_environment().spec.id == "Blackjack-v1"
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(a.observations, b.observations)
        np.testing.assert_array_equal(a.terminations, b.terminations)


def test_rollouts_come_back_exactly_images_included():
    def picture(obs):
        return {"image": (jnp.arange(1024) * 37 * obs[0] % 256).astype(jnp.uint8).reshape(32, 32)}

    env = rl.MapObs(Count(3), picture, {"image": rl.Box(0, 255, (32, 32), np.uint8)})
    steps = jax.vmap(lambda key: rl.rollout(lambda obs, key: 1, env, steps=4, key=key)[0])(keys(2))
    assert [len(x) for x in rl.to_minari("count-v0", steps, env)] == [3, 1, 3, 1]
    expected = eqx.tree_at(lambda x: x.truncated, steps, steps.truncated.at[:, -1].set(True))
    expected = jax.tree.map(lambda x: x.reshape(8, *x.shape[2:]), expected)
    assert_same(rl.from_minari("count-v0")._ring.items, expected)
    with pytest.raises(ValueError, match="time as the last leading axis"):
        rl.to_minari("count-v1", jax.tree.map(lambda x: x.swapaxes(0, 1), steps), env)
    assert list(minari.list_local_datasets()) == ["count-v0"]


def test_masks_come_back_and_a_failed_write_leaves_nothing():
    steps = recorded(Lock(), 4)._ring.items
    with pytest.raises(AssertionError):
        rl.to_minari("lock-v0", steps, Lock(), author=3)
    data = rl.to_minari("lock-v1", steps, rl.to_minari("lock-v0", steps, Lock()))
    assert_same((buffer := rl.from_minari(data))._ring.items.obs, steps.obs)
    assert isinstance(rl.presets.bc(data, buffer, key=KEY).env.observation_space, rl.Masked)


def test_actions_are_clipped_on_request():
    data = dataset(episode(actions=np.float32([[1.5], [0]])))
    assert rl.from_minari(data, clip_actions=True)._ring.items.action.tolist() == [[1], [0]]


class Planes(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (4, 4, 4), np.uint8)
    action_space = gymnasium.spaces.Discrete(3, start=-1)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_layout_the_numbers_of_actions_and_a_wrapper_of_ones_own_survive(is_wrapped):
    class Plain(gymnasium.Wrapper):
        def __init__(self, env):
            super().__init__(env)

    raw = gymnasium.make(gymnasium.envs.registration.EnvSpec("Planes-v0", Planes))
    env = rl.GymnasiumEnv(Plain(raw) if is_wrapped else raw, layout="CHW", action_mask=False)
    frames = np.arange(256, dtype=np.uint8).reshape(4, 4, 4, 4)
    ends = np.arange(3) == 2
    steps = rl.Transition(
        frames[:-1], np.int32([-1, 0, 1]), np.ones(3, "f"), frames[1:], ends, ends
    )
    written = rl.to_minari("planes-v0", steps, env)
    data = rl.from_minari("planes-v0")
    assert_same(data._ring.items, steps)
    runs = [rl.presets.bc(x, data, hidden=(), key=KEY) for x in (written, env)]
    assert eqx.tree_equal(runs[0].agent, runs[1].agent)


def test_a_dataset_that_only_names_its_environment_is_not_opened(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    (folder := tmp_path / "bare-v0" / "data").mkdir(parents=True)
    (folder / "metadata.json").write_text('{"env_spec": "{}", "data_format": "hdf5"}')
    with pytest.raises(ValueError, match="does not state its spaces"):
        rl.from_minari("bare-v0")
