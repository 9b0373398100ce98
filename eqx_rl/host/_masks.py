"""Gymnasium's conventions for legal actions.

They are an `action_mask` in the info or the observation, or sb3-contrib's method `action_masks()`.
"""

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, final

import jax
import numpy as np

from ..core._data import Masked
from ..core._masks import mask_shape
from ..core._spaces import Box, Discrete, Space, flatten_space, is_continuous, is_leaf_space
from ..support._tree import TreeDef
from ..support._types import Obs
from ._objects import copy_of, each_has, is_vector, layers_of
from ._spaces import row_of
from ._usage import usage_of

KEY = "action_mask"
METHOD = "action_masks"


def unnoticed_mask() -> ValueError:
    return ValueError(
        f"This environment has an `{KEY}` in the info of a step, but not of its first `reset`. "
        "Give one at every `reset` too, so that agents take only legal actions; or pass "
        "`action_mask=False` to `rl.GymnasiumEnv`."
    )


def can_be_masked(action_space: Space) -> bool:
    return not all(map(is_continuous, flatten_space(action_space)[0]))


def from_method(env: Any) -> list[Any]:
    """The present mask of each environment in `env`."""
    if not is_vector(env):
        return [_called(env.get_wrapper_attr(METHOD))]
    if hasattr(env.unwrapped, METHOD):
        return list(_called(getattr(env.unwrapped, METHOD)))
    return list(env.unwrapped.call(METHOD))


def _called(method: Any) -> Any:
    """It may also be a plain attribute, as for a vector environment's `call`."""
    return method() if callable(method) else method


def has_method(env: Any) -> bool:
    return (is_vector(env) and hasattr(env.unwrapped, METHOD)) or each_has(env, METHOD)


def is_in_info(env: Any) -> bool:
    """Whether a `reset` gives a mask. The answer is kept, as `env` may later be in mid-episode."""
    known = usage_of(env).gives_mask
    layers = tuple(type(layer).__name__ for layer in layers_of(env))  # A wrapper may add the mask.
    if layers not in known:
        known[layers] = False
        with contextlib.suppress(Exception):  # Training reports a `reset` that fails, by name.
            first = getattr(env, "envs", [env])[0]
            known[layers] = (copy_of(first) or first).reset()[1].get(KEY) is not None
    return known[layers]


def is_in_observation(space: Space) -> bool:
    return isinstance(space, dict) and KEY in space


def _mask_space(action_space: Space) -> Space:
    def one(part: Box | Discrete) -> Box | None:
        if is_continuous(part):
            return None
        return Box(False, True, mask_shape(part), bool)

    return jax.tree.map(one, action_space, is_leaf=is_leaf_space)


@final
class Masks:
    """Makes an environment's observations `Masked`.

    Attributes:
        by_method: Whether the pool has to call `action_masks()`, and put the result in the info.
    """

    def __init__(self, observation_space: Space, action_space: Space, *, by_method: bool):
        legal = _mask_space(action_space)
        self._parts, structure = jax.tree.flatten(legal, is_leaf=is_leaf_space)
        self._structure = TreeDef(structure)
        if not self._parts:
            raise TypeError("`action_mask=True` needs a `Discrete` action space: leave it out.")
        self.in_observation = is_in_observation(observation_space)
        self.by_method = by_method and not self.in_observation
        self.space = Masked(self._rest(observation_space), legal)

    def _rest(self, obs: Obs) -> Obs:
        if self.in_observation:
            return {name: x for name, x in obs.items() if name != KEY}
        return obs

    def apply(self, obs: Obs, info: Any, needed: np.ndarray) -> Masked:
        """Observations `[*envs]` with their masks. Where one is not `needed` it may be missing."""
        source = obs if self.in_observation else info
        given = np.broadcast_to(source.get(f"_{KEY}", KEY in source), needed.shape)
        if (needed & ~given).any():
            raise ValueError(
                f"The environment gave no `{KEY}` in its info. Give one at every `reset` and "
                "`step`, or pass `action_mask=False` to `rl.GymnasiumEnv`."
            )
        legal = [np.ones(needed.shape + part.shape, bool) for part in self._parts]
        for i in (i for i in np.ndindex(needed.shape) if given[i]):
            own = self._row(source[KEY], i[0]) if i else source[KEY]
            for masks, mask in zip(legal, _checked(own, self.space.legal, needed[i])):
                masks[i] = mask
        return Masked(self._rest(obs), self._structure.unflatten(legal))

    def _row(self, masks: Any, i: int) -> Any:
        if self.in_observation:
            return jax.tree.map(lambda x: x[i], masks)
        if isinstance(masks, Mapping):
            return row_of(masks, i)
        return masks[i]


def _checked(mask: Any, space: Space, needed: Any) -> list[np.ndarray]:
    """One environment's mask as an array for each part of `space`."""
    if isinstance(space, Box):
        return [_checked_part(mask, space, needed)]

    def each(mask: Any, space: Space) -> list[np.ndarray]:
        if mask is None or space is None:
            return [np.ones(part.shape, bool) for part in jax.tree.leaves(space, is_leaf_space)]
        return _checked(mask, space, needed)

    return [x for pair in _pairs(mask, space) for x in each(*pair)]


def _pairs(mask: Any, space: Space) -> Iterable[tuple[Any, Space]]:
    if isinstance(space, dict) and isinstance(mask, Mapping) and mask.keys() <= space.keys():
        return [(mask.get(name), space[name]) for name in sorted(space)]
    if isinstance(space, tuple) and isinstance(mask, tuple | list | np.ndarray):
        parts = jax.tree.leaves(space, is_leaf_space)
        ends = np.cumsum([math.prod(part.shape) for part in parts])
        if len(mask) == ends[-1] and all(map(np.isscalar, mask)):
            return zip(np.split(np.asarray(mask), ends[:-1]), parts)
        if len(mask) == len(space):
            return zip(mask, space)
    raise ValueError(
        f"`{KEY}` must mirror the action space, with a mask for each discrete part. Those of a "
        f"`MultiDiscrete` may also be joined into one array. Got {mask}."
    )


def _checked_part(mask: Any, space: Box, needed: Any) -> np.ndarray:
    mask = np.asarray(mask)
    fits = mask.shape in (space.shape, (math.prod(space.shape),))
    if not fits or not ((mask == 0) | (mask == 1)).all():
        actions = " x ".join(map(str, space.shape))
        raise ValueError(
            f"`{KEY}` must have a 0 or a 1 for each of the {actions} actions, got {mask}."
        )
    if needed and not mask.reshape(space.shape).any(-1).all():
        raise ValueError(f"`{KEY}` leaves no legal action: terminate the episode there.")
    return mask.reshape(space.shape)
