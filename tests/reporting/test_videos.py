import sys

import av
import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageSequence

import eqx_rl as rl

from ..helpers import KEY, Count, Table


def frames_in(path):
    if path.suffix == ".gif":
        with Image.open(path) as gif:
            return np.array([np.asarray(x.convert("RGB")) for x in ImageSequence.Iterator(gif)])
    with av.open(path) as video:
        return np.array([frame.to_ndarray(format="rgb24") for frame in video.decode()])


class Dimmer(gymnasium.Env):
    """Each step brightens its picture by 20, or by 40 for action 1. It ends after four."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.level, self.steps = 0, 0
        return 0, {}

    def step(self, action):
        self.level, self.steps = self.level + 20 * (1 + action), self.steps + 1
        return 0, 0.0, self.steps == 4, False, {}

    def render(self):
        if self.render_mode == "rgb_array":
            return np.full((16, 16, 3), self.level, np.uint8)


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
def test_frames_come_back_in_order_with_their_colours(name, tmp_path):
    colours = np.uint8([[200, 0, 0], [0, 200, 0], [0, 0, 200]])
    rl.write_video(tmp_path / name, np.broadcast_to(colours[:, None, None], (3, 15, 33, 3)))
    frames = frames_in(tmp_path / name)
    assert frames.shape[1:3] == ((15, 33) if name == "a.gif" else (16, 34))
    np.testing.assert_allclose(frames.mean((1, 2)), colours, atol=6)


def test_bad_frames_leave_an_earlier_video_alone(tmp_path, monkeypatch):
    path, good = tmp_path / "a.mp4", np.zeros((4, 4), np.uint8)
    path.write_bytes(b"earlier")
    for frames, message in [
        ([], "at least one"),
        ([good / 2], "uint8"),
        ([good, good[1:]], "one shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            rl.write_video(path, frames)
    with pytest.raises(ValueError, match=r"\.gif or an \.mp4"):
        rl.write_video(tmp_path / "a.avi", [good])
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match="extra `render`"):
        rl.write_video(path, [good])
    assert path.read_bytes() == b"earlier"


@pytest.mark.parametrize(
    "make",
    [
        Dimmer,
        lambda: rl.GymnasiumEnv(Dimmer, num_envs=2),
        pytest.param(
            lambda: rl.GymnasiumEnv(Dimmer, vectorization="async"), marks=pytest.mark.slow
        ),
    ],
)
def test_any_member_is_filmed_on_gymnasium(make, tmp_path):
    agents, env = rl.stack([rl.DQN(Table([row])) for row in ([1, 0], [0, 1])]), make()
    for member, step in enumerate([20, 40]):
        rl.render(agents, env, tmp_path / "a.gif", member=member, key=KEY)
        assert frames_in(tmp_path / "a.gif")[:, 0, 0, 0].tolist() == [0, step, 2 * step, 3 * step]
    assert getattr(env, "env", env).render_mode is None
    with pytest.raises(ValueError, match="`member=0`"):
        rl.render(agents, env, tmp_path / "a.gif", key=KEY)


def hosts():
    from mpe2 import simple_v3

    return {
        "name": lambda: rl.GymnasiumEnv("CartPole-v1", num_envs=2),
        "ale": lambda: rl.GymnasiumEnv("ALE/Freeway-v5", vectorization="ale"),
        "envpool": lambda: rl.GymnasiumEnv("CartPole-v1", vectorization="envpool"),
        "pettingzoo": lambda: rl.PettingZooEnv(simple_v3.parallel_env),
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["name", "ale", "envpool", "pettingzoo"])
def test_the_other_environments_on_the_host(kind, tmp_path):
    if kind == "envpool":
        pytest.importorskip("envpool")
    action = jnp.ones((1,) * (kind == "pettingzoo"), int)
    rl.render(lambda obs, key: action, hosts()[kind](), tmp_path / "a.mp4", key=KEY, max_steps=6)
    frames = frames_in(tmp_path / "a.mp4")
    assert len(frames) == 6 and (frames[0] != frames[-1]).any()


@pytest.mark.parametrize(
    ("name", "file"),
    [("CartPole-v1", "a.gif"), ("Pendulum-v1", "a.mp4"), ("Catch-bsuite", "a.mp4")],
)
def test_an_episode_of_gymnax(name, file, tmp_path):
    env = rl.GymnaxEnv(name, params={"max_steps_in_episode": 6})
    action = jnp.zeros(1) if name == "Pendulum-v1" else 0
    rl.render(lambda obs, key: action, env, tmp_path / file, key=KEY, max_steps=8)
    frames = frames_in(tmp_path / file)
    assert (frames[0] != frames[-1]).any()
    if file == "a.mp4":  # A GIF joins frames that are equal.
        assert len(frames) == 6


def test_what_cannot_be_rendered_is_named(tmp_path):
    blind = Dimmer()
    blind.metadata = {}
    for env, path, message in [
        (rl.GymnaxEnv("DeepSea-bsuite"), "a.gif", "gymnax cannot draw DeepSea"),
        (Count(), "a.gif", r"give it `draw\(states, path\)`"),
        (Count(), "missing/a.gif", "no folder"),
        (blind, "a.gif", "not among the `render_modes`"),
    ]:
        with pytest.raises((TypeError, FileNotFoundError), match=message):
            rl.render(lambda obs, key: 0, env, tmp_path / path, key=KEY, max_steps=2)
