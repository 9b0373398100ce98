"""Taking pictures of environments on the host, while a policy plays in them."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ..core._policy import AbstractPolicy
from ..envs._video import Video
from ..support._types import Key, Obs
from ._evaluate import play_on_host
from ._objects import is_vector
from ._pool import AbstractPool
from ._session import Adapter

PICTURES = "rgb_array"
_USUAL_FPS = 30
Camera: TypeAlias = Callable[[AbstractPool, Obs], np.ndarray]
"""From a pool and its observations, a picture of its first environment."""


def film(
    policy: AbstractPolicy,
    env: Adapter,
    camera: Camera,
    fps: float | int | None,
    path: Path,
    key: Key,
    max_steps: int,
) -> None:
    """Writes the first episode of the first environment, as `evaluate` would play it."""
    video = Video(path, fps or _USUAL_FPS)

    def watch(pool: AbstractPool, obs: Obs) -> None:
        video.add(camera(pool, obs))

    play_on_host(policy, env, 1, key, max_steps, info=False, explore=False, watch=watch)
    video.save()


def first_picture(pool: AbstractPool, obs: Obs) -> np.ndarray:
    """The usual `Camera`."""
    first = pool.first_env
    if not is_vector(first):
        return _picture_of(first)
    if first.render_mode != PICTURES:  # Those of a vector environment may be out of our reach.
        raise TypeError(
            f'To draw this vector environment, make it with `render_mode="{PICTURES}"`.'
        )
    return np.asarray(first.render()[0])


def _picture_of(env: Any) -> np.ndarray:
    """What one environment of Gymnasium or of PettingZoo renders, whatever its mode."""
    with _rendering_pictures(env.unwrapped):
        picture = env.render()
    if not isinstance(picture, np.ndarray):
        raise TypeError(
            f"The `render` of {env.unwrapped} gave {type(picture).__name__}, not a picture. Make "
            f'the environment with `render_mode="{PICTURES}"`.'
        )
    return picture


@contextlib.contextmanager
def _rendering_pictures(env: Any) -> Iterator[None]:
    """Most environments read their mode only in `render`, so that it can change for one call."""
    mode = getattr(env, "render_mode", None)
    modes = getattr(env, "metadata", {}).get("render_modes", [])
    if mode == PICTURES:
        yield
    elif PICTURES in modes:
        env.render_mode = PICTURES
        try:
            yield
        finally:
            env.render_mode = mode
    else:
        raise TypeError(
            f'{env} cannot be drawn: "{PICTURES}" is not among the `render_modes` of its '
            f"`metadata`, {list(modes)}. Add it, with a `render` that returns a picture."
        )
