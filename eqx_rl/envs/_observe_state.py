"""A wrapper that makes the true state observable."""

from typing import final

import equinox as eqx
import jax
import jax.random as jr

from ..core._data import Step
from ..core._env import AbstractEnv, State
from ..core._spaces import Space
from ..support._tree import as_arrays, replace
from ..support._types import Action, Key, Obs
from ._foreign import unbounded_box
from ._wrapper import AbstractWrapper


@final
class ObserveState(AbstractWrapper):
    """`env` with its state as the observation, for a policy that plans on `env` itself."""

    def __init__(self, env: AbstractEnv):
        self._wrap(env)

    @property
    def observation_space(self) -> Space:
        state, _ = eqx.filter_eval_shape(self.reset, key=jr.key(0))
        return jax.tree.map(unbounded_box, state)

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        state = as_arrays(self.env.reset(key=key)[0])
        return state, state

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        state, step = self.env.step(state, action, key=key)
        return state, replace(step, obs=state)
