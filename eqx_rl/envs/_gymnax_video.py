"""Drawing the states of gymnax's tasks."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core._env import State
from ..support._extras import import_extra, lenient
from ._video import draw_through_gif, write_video

_DRAWN_BY_GYMNASIUM = ("Acrobot", "CartPole", "MountainCar", "Pendulum")
_DRAWN = (*_DRAWN_BY_GYMNASIUM, "Catch", "FourRooms", "MetaMaze", "MinAtar", "PointRobot", "Pong")


def draw_gymnax(name: str, env: Any, params: Any, states: list[State], path: Path) -> None:
    if not any(task in name for task in _DRAWN):
        raise TypeError(f"gymnax cannot draw {name}. It draws {', '.join(_DRAWN)}.")
    user = f"Drawing {name}"
    if name.startswith(_DRAWN_BY_GYMNASIUM):
        import_extra("pygame", "render", user)
        gymnasium = import_extra("gymnasium", "render", user)
        with contextlib.closing(gymnasium.make(name, render_mode="rgb_array").unwrapped) as twin:
            pictures = _pictures(twin, name, jax.device_get(params), states)
            write_video(path, pictures, fps=twin.metadata["render_fps"])
        return
    visualizer = import_extra("gymnax.visualize", "render", user).Visualizer
    with lenient():
        states = jax.tree.map(jnp.asarray, states)
        draw_through_gif(lambda gif: visualizer(env, params, states).animate(str(gif)), path)


def _pictures(twin: Any, name: str, params: Any, states: list[State]) -> Iterator[np.ndarray]:
    """gymnax's own visualiser would start Gymnasium's twin, and pygame, anew for each frame."""
    translate = import_extra("gymnax.visualize.vis_gym", "render", f"Drawing {name}")
    twin.reset(seed=0)
    translate.set_gym_params(twin, name, params)
    for state in states:
        twin.state = translate.get_gym_state(state, name)
        if name.startswith("Pendulum"):
            twin.last_u = float(np.squeeze(state.last_u))
        yield twin.render()
