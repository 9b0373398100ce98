"""A wrapper that makes the true state observable."""

from pathlib import Path
from typing import final

import equinox as eqx
import jax
import jax.random as jr
import numpy as np

from ..core._data import Step
from ..core._env import AbstractEnv, State, check_is_env
from ..core._spaces import Box, Space
from ..core._tree import as_arrays, copy, replace
from ..core._types import Action, Key, Obs


@final
class ObserveState(AbstractEnv):
    """`env` with its state as the observation, for a policy that plans on `env` itself."""

    env: AbstractEnv

    def __init__(self, env: AbstractEnv):
        check_is_env(env)
        self.env = copy(env)

    @property
    def observation_space(self) -> Space:
        state, _ = eqx.filter_eval_shape(self.reset, key=jr.key(0))
        return jax.tree.map(_unbounded_box, state)

    @property
    def action_space(self) -> Space:
        return self.env.action_space

    @property
    def costly_reset(self) -> bool:
        return self.env.costly_reset

    def draw(self, states: list[State], path: Path) -> None:
        self.env.draw(states, path)

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        state = as_arrays(self.env.reset(key=key)[0])
        return state, state

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        state, step = self.env.step(state, action, key=key)
        return state, replace(step, obs=state)


def _unbounded_box(leaf: jax.ShapeDtypeStruct) -> Box:
    return Box(False if leaf.dtype == bool else -np.inf, np.inf, leaf.shape, leaf.dtype)
