"""Truncating the episodes of an environment."""

from pathlib import Path
from typing import final

import jax.numpy as jnp
from jaxtyping import Array, Integer

from ..core._arguments import as_int32_leaf
from ..core._data import Step
from ..core._env import AbstractEnv, State, check_is_env, checked_reset, checked_step
from ..core._spaces import Space
from ..core._tree import copy, replace
from ..core._types import Action, Key, Number, Obs
from ._foreign import check_one_env


@final
class TimeLimit(AbstractEnv):
    """Truncates the episodes of `env` after `max_steps`. The state is `(env's state, steps)`.

    Example:
        ```python
        short = rl.TimeLimit(env, max_steps=50)
        (inner_state, steps), obs = short.reset(key=key)
        ```
    """

    env: AbstractEnv
    max_steps: Integer[Array, "*members"]

    def __init__(self, env: AbstractEnv, max_steps: Number):
        check_is_env(env)
        self.env = copy(env)
        self.max_steps = as_int32_leaf(max_steps, "max_steps")

    @property
    def observation_space(self) -> Space:
        return self.env.observation_space

    @property
    def action_space(self) -> Space:
        return self.env.action_space

    @property
    def costly_reset(self) -> bool:
        return self.env.costly_reset

    def draw(self, states: list[State], path: Path) -> None:
        self.env.draw([state for state, _ in states], path)

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        check_one_env(self.max_steps)
        state, obs = checked_reset(self.env, key)
        return (state, jnp.zeros((), jnp.int32)), obs

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        inner, steps = state
        inner, step = checked_step(self.env, inner, action, key)
        truncated = jnp.logical_or(step.truncated, steps + 1 >= self.max_steps)
        return (inner, steps + 1), replace(step, truncated=truncated)
