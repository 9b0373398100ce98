"""Truncating the episodes of an environment."""

from typing import final

import jax.numpy as jnp
from jaxtyping import Array, Integer

from ..core._data import Step
from ..core._env import AbstractEnv, State, checked_reset, checked_step
from ..support._arguments import as_int32_leaf
from ..support._tree import replace
from ..support._types import Action, Key, Number, Obs
from ._foreign import check_one_env
from ._wrapper import AbstractWrapper


@final
class TimeLimit(AbstractWrapper):
    """Truncates the episodes of `env` after `max_steps`. The state is `(env's state, steps)`.

    Example:
        ```python
        short = rl.TimeLimit(env, max_steps=50)
        (inner_state, steps), obs = short.reset(key=key)
        ```
    """

    max_steps: Integer[Array, "*members"]

    def __init__(self, env: AbstractEnv, max_steps: Number):
        self._wrap(env, takes_sides=True)
        self.max_steps = as_int32_leaf(max_steps, "max_steps")

    def inner_state(self, state: State) -> State:
        return state[0]

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        check_one_env(self.max_steps)
        state, obs = checked_reset(self.env, key)
        return (state, jnp.zeros((), jnp.int32)), obs

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        inner, steps = state
        inner, step = checked_step(self.env, inner, action, key)
        truncated = jnp.logical_or(step.truncated, steps + 1 >= self.max_steps)
        return (inner, steps + 1), replace(step, truncated=truncated)
