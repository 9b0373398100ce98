"""Gymnasium's conventions for legal actions: an `action_mask` in the info or the observation."""

import warnings
from typing import Any, final

import numpy as np

from ..core._spaces import Box, Discrete, Masked, Space
from ..core._types import Obs

KEY = "action_mask"


def hint(where: str) -> None:
    warnings.warn(
        f"This environment has an `{KEY}` in its {where}, which is not being applied, so agents "
        "will take illegal actions. Use `rl.GymnasiumEnv(env, action_mask=True)`, or pass "
        "`action_mask=False` if that is what you want.",
        stacklevel=3,
    )


def is_in_observation(space: Space) -> bool:
    return isinstance(space, dict) and KEY in space


@final
class Masks:
    """Makes an environment's observations `Masked`."""

    def __init__(self, observation_space: Space, action_space: Space):
        if not isinstance(action_space, Discrete):
            raise TypeError("`action_mask=True` needs a `Discrete` action space: leave it out.")
        self._actions, self.in_observation = action_space.n, is_in_observation(observation_space)
        self.space = Masked(self._rest(observation_space), Box(False, True, self._actions, bool))

    def _rest(self, obs: Obs) -> Obs:
        return {name: x for name, x in obs.items() if name != KEY} if self.in_observation else obs

    def apply(self, obs: Obs, info: Any, needed: np.ndarray) -> Masked:
        """Observations `[*envs]` with their masks. Where one is not `needed` it may be missing."""
        source = obs if self.in_observation else info
        shape = *needed.shape, self._actions
        given = np.broadcast_to(source.get(f"_{KEY}", KEY in source), needed.shape)
        if (needed & ~given).any():
            raise ValueError(
                f"The environment gave no `{KEY}` in its info. Give one at every `reset` and "
                "`step`, or leave `action_mask=True` out."
            )
        legal = np.ones(shape, bool)
        for i in (i for i in np.ndindex(needed.shape) if given[i]):
            legal[i] = self._checked(source[KEY][i[0]] if i else source[KEY], needed[i])
        return Masked(self._rest(obs), legal)

    def _checked(self, mask: Any, needed: Any) -> np.ndarray:
        mask = np.asarray(mask)
        if mask.shape != (self._actions,) or not ((mask == 0) | (mask == 1)).all():
            raise ValueError(
                f"`{KEY}` must have a 0 or a 1 for each of the {self._actions} actions, got {mask}."
            )
        if needed and not mask.any():
            raise ValueError(f"`{KEY}` leaves no legal action: terminate the episode there.")
        return mask
