"""Checking recorded steps, on the host, before anything learns from them."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ..backend._processes import to_host
from ..core._data import Transition, unmask
from ..core._env import Spaces
from ..core._masks import masks_of
from ..core._spaces import Box, Discrete, Space, is_leaf_space
from ..support._tracing import is_traced
from ..support._types import Legal, Tree
from ._ring import Ring

_FAR_OUTSIDE = 3  # Times the width of a `Box`.
Fault: TypeAlias = tuple[str, tuple[object, ...], int, str]
"""A field, a path in it, the row of the step, and what is wrong there with the remedy."""


def check_steps(
    steps: Transition,
    spaces: Spaces,
    place: Callable[[int], str],
    names: Mapping[str, str] | None = None,
) -> None:
    """Refuses NumPy `steps` that no agent could learn from.

    A space that is `None` is unknown. `place(row)` says where a step is, and `names` what the user
    calls its fields.
    """
    seen, actions = (
        None if is_traced(x) else x for x in (spaces.observation_space, spaces.action_space)
    )
    faults = itertools.chain(_faults(steps, actions), _observation_faults(steps, seen))
    for field, path, row, cause in faults:
        name = (names or {}).get(field, field) + jax.tree_util.keystr(path)
        raise ValueError(f"`{name}` at {place(row)} {cause}.")


def check_stored(ring: Ring, spaces: Spaces, name: str) -> None:
    """`check_steps` for a buffer's contents, whose episodes are counted from the oldest."""
    if is_traced(ring):
        return
    size = int(to_host(ring.size))
    items = ring.items_on_host()
    if not size:
        raise ValueError(f"`{name}` is empty: `fill` or `extend` it with the recorded steps first.")
    fields = (
        items.obs,
        items.action,
        items.reward,
        items.next_obs,
        items.terminated,
        items.truncated,
    )
    steps = Transition(*jax.tree.map(lambda x: x[:size], fields))

    def place(slot: int) -> str:
        oldest = int(to_host(ring.cursor)) % size
        earlier = np.arange((slot - oldest) % size, -1, -ring.width)[1:][::-1]
        ends = np.flatnonzero((steps.terminated | steps.truncated)[(earlier + oldest) % size])
        step = len(earlier) - ends.max(initial=-1) - 1
        env = (slot - oldest) % size % ring.width
        own = f" of environment {env}" * (ring.width > 1)
        return f"step {step} of episode {len(ends)}{own} in `{name}`"

    for frames in filter(None, ring.frames or ()):  # Above, an image is the numbers of its frames.
        pixels = to_host(frames.pixels)
        if jnp.issubdtype(pixels.dtype, jnp.inexact) and (
            found := _first(~np.isfinite(pixels), pixels)
        ):
            raise ValueError(
                f"A frame of the observations in `{name}` holds {found[1]}: mend that episode, or "
                "leave it out."
            )
    check_steps(steps, spaces, place)


def _faults(steps: Transition, action_space: Space | None) -> Iterator[Fault]:
    for field in ("obs", "action", "reward", "next_obs"):
        for path, x in jax.tree.leaves_with_path(getattr(steps, field)):
            if jnp.issubdtype(x.dtype, jnp.inexact) and (found := _first(~np.isfinite(x), x)):
                cause = f"holds {found[1]}: mend that episode, or leave it out"
                yield field, path, found[0], cause
    if action_space is None:
        return
    parts = jax.tree.leaves_with_path(action_space, is_leaf_space)
    masks = _masks(unmask(steps.obs)[1], action_space)
    for (path, part), x, legal in zip(parts, jax.tree.leaves(steps.action), masks, strict=True):
        low, high = _bounds(part)
        if found := _first((x < np.asarray(low)) | (x > np.asarray(high)), x):
            if isinstance(part, Discrete):
                remedy = "renumber"
            else:
                remedy = "rescale or clip"
            cause = f"holds {found[1]!s}, outside the bounds {low} to {high}: {remedy} the actions"
            yield "action", path, found[0], cause
        if legal is not None:
            values = (x - np.asarray(low).max()).astype(int)[..., None]
            if found := _first(~np.take_along_axis(legal, values, -1)[..., 0].astype(bool), x):
                yield (
                    "action",
                    path,
                    found[0],
                    f"is {found[1]}, which `obs.legal` forbids: mend the mask",
                )


def _observation_faults(steps: Transition, space: Space | None) -> Iterator[Fault]:
    """Environments often stray a little from their `Box`. Far outside, the units are others."""
    if space is not None:
        for field in ("obs", "next_obs"):
            parts = jax.tree.leaves_with_path(space, is_leaf_space)
            for (path, part), x in zip(parts, jax.tree.leaves(getattr(steps, field)), strict=True):
                if x.shape[1:] != part.shape:  # A buffer holds only the numbers of its frames.
                    continue
                low, high = (np.asarray(bound, float) for bound in _bounds(part))
                slack = 0
                remedy = "renumber the observations"
                if isinstance(part, Box):
                    slack = np.where(high > low, _FAR_OUTSIDE * (high - low), np.inf)
                    remedy = (
                        "give the observations in the environment's units, or correct its space"
                    )
                is_wrong = (x < low - slack) | (x > high + slack)
                if field == "next_obs":  # Nothing is learned from what follows a termination.
                    is_wrong[steps.terminated] = False
                if found := _first(is_wrong, x):
                    bounds = "{} to {}".format(*_bounds(part))
                    yield field, path, found[0], f"holds {found[1]!s}, outside {bounds}: {remedy}"


def _bounds(part: Box | Discrete) -> tuple[Tree, Tree]:
    if isinstance(part, Discrete):
        return part.start, part.start + part.n - 1
    return part.low, part.high


def _masks(legal: Legal, action_space: Space) -> list[np.ndarray | None]:
    """Each part's mask, with its axis of steps. One array may have a row for each part."""
    steps_last = jax.tree.map(lambda x: np.moveaxis(x, 0, -1), legal)
    return [x if x is None else np.moveaxis(x, -1, 0) for x in masks_of(steps_last, action_space)]


def _first(is_wrong: np.ndarray, values: np.ndarray) -> tuple[int, Tree] | None:
    """The row and the value of the first entry that is wrong."""
    if not is_wrong.any():
        return None
    index = np.unravel_index(is_wrong.argmax(), is_wrong.shape)
    return int(index[0]), values[index]
