"""What the adapters for brax and Playground share: a time limit, and a model's arrays by name."""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Integer

from ..core._data import Step
from ..core._env import AbstractEnv, State
from ..core._spaces import Box, Space, zeros
from ..support._tracing import unused_inputs
from ..support._tree import as_arrays, conform, default_float
from ..support._types import Action, Key, Obs, Tree
from ._foreign import as_array, check_one_env, numbers_in, suggest

PhysicsModel: TypeAlias = Any
"""A brax `System` or an MJX `Model`, whose libraries are extras."""

Params: TypeAlias = dict[str, Array]
# MuJoCo's ranges, each with the name of the flags that enable it. It reads them even if disabled.
_RANGES = {
    "actuator_ctrlrange": "actuator_ctrllimited",
    "actuator_forcerange": "actuator_forcelimited",
    "jnt_actfrcrange": "jnt_actfrclimited",
}
_dotted = functools.partial(jax.tree_util.keystr, simple=True, separator=".")


class AbstractPhysicsEnv(AbstractEnv):
    """A task whose states have `obs`, `reward`, `done` and `metrics`, with a time limit added."""

    params: dict[str, Array]
    max_steps: Integer[Array, "*members"]

    @property
    @abc.abstractmethod
    def _env(self) -> Any:
        """The suite's own object."""

    @abc.abstractmethod
    def _reset_task(self, key: Key) -> State: ...

    @abc.abstractmethod
    def _step_task(self, state: State, action: Array) -> State: ...

    @property
    def action_space(self) -> Space:
        return Box(-1, 1, self._env.action_size, default_float())

    @property
    def costly_reset(self) -> bool:
        return True

    @property
    def takes_turns(self) -> bool:
        return False

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        check_one_env(self.max_steps)
        state = self._reset_task(key)
        return (state, jnp.zeros((), jnp.int32)), state.obs

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        action = conform(action, zeros(self.action_space), "action")
        inner = self._step_task(state[0], action)
        steps = state[1] + 1
        reward = inner.reward.astype(default_float())
        flags = inner.done != 0, steps >= self.max_steps
        return (inner, steps), Step(inner.obs, reward, *flags, info=numbers_in(inner.metrics))


def arrays_of(model: PhysicsModel) -> dict[str, Tree]:
    return {_dotted(path): leaf for path, leaf in jax.tree.leaves_with_path(model)}


def with_arrays(model: PhysicsModel, params: Mapping[str, Array]) -> PhysicsModel:
    return jax.tree.map_with_path(lambda path, x: params.get(_dotted(path), x), model)


def as_param(model: PhysicsModel, title: str, path: str, value: object) -> Array:
    known = arrays_of(model)
    if path not in known:
        raise ValueError(f"{title} has no array {path!r}. {suggest(path, known)}")
    name = f"params[{path!r}]"
    return as_arrays(conform(as_array(value, name), jnp.asarray(known[path]), name))


def unread_params(
    model: PhysicsModel,
    reset: Callable[[Params, Key], State],
    step: Callable[[Params, State, Array], State],
    actions: int,
) -> set[str]:
    """The arrays of `model` that affect no observation, reward or termination.

    `step` must have no guards on gradients, which would make every parameter look used.
    """

    def play(params: Params) -> Tree:
        def once(state: State, _: None) -> Tree:
            state = step(params, state, jnp.zeros(actions))
            return state, (state.obs, state.reward, state.done)

        first = reset(params, jr.key(0))
        return first.obs, jax.lax.scan(once, first, length=2)[1]

    arrays = arrays_of(model).items()
    shapes = {path: jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)) for path, x in arrays}
    disabled = {name for name, flags in _RANGES.items() if not np.any(getattr(model, flags, True))}
    return unused_inputs(play, shapes) | disabled
