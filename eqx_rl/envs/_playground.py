"""The adapter for MuJoCo Playground, which is imported on first use."""

import contextlib
import copy
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, final

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.random as jr
import numpy as np
from jaxtyping import Array

from ..core._env import State
from ..core._spaces import Space
from ..support._arguments import as_int32_leaf
from ..support._extras import import_extra, lenient
from ..support._tree import as_arrays, default_float, describe, replace
from ..support._types import Key, Number, Obs
from ._foreign import (
    Options,
    as_options,
    as_raw_key,
    constructing,
    suggest,
    unbounded_box,
    with_dtypes_of,
)
from ._physics import AbstractPhysicsEnv, Params, PhysicsModel, as_param, unread_params, with_arrays

if TYPE_CHECKING:
    from mujoco_playground import MjxEnv
else:
    MjxEnv = object

_ITERATIVE_SOLVER = (
    "This task solves constraints in a `while_loop`, which gives no reverse-mode gradients. Use an "
    "agent that needs none, such as `rl.PPO`."
)
_PRIVILEGED = "privileged_state"


@final
class PlaygroundEnv(AbstractPhysicsEnv):
    """A [MuJoCo Playground](https://playground.mujoco.org) task, with a time limit.

    It needs the extra `playground`. Actions lie in [-1, 1], and the info holds the task's
    `metrics`. Only critics see a `privileged_state`. The state is `(Playground's State,
    steps taken)`.

    Args:
        name: Its registered name, such as `"CartpoleBalance"`, or an instance of `MjxEnv` without
            Playground's training wrappers. Only adapters of the same instance stack.
        params: New values for arrays of its MJX model, by dotted path: `"body_mass"`,
            `"opt.gravity"`. They become the array leaves `env.params`, for members to differ in or
            for `Randomized` to draw. One that the task never reads is refused.
        options: Changes to its configuration, by dotted path, such as `ctrl_dt`. `impl` is `"jax"`
            unless given.
        max_steps: The number of steps after which an episode is truncated; by default the task's
            `episode_length`.
    """

    _task: str | MjxEnv = eqx.field(static=True)
    _options: Options = eqx.field(static=True)

    def __init__(
        self,
        name: str | MjxEnv,
        *,
        params: Mapping[str, object] | None = None,
        options: Mapping[str, object] | None = None,
        max_steps: Number | None = None,
    ):
        self._task = name
        self._options = as_options(options, name)
        _check_task(name, dict(self._options))
        env = self._env
        given = (params or {}).items()
        self.params = {path: as_param(env.mjx_model, "MJX's model", path, x) for path, x in given}
        # Some tasks overwrite the option, and others end their episodes by it themselves.
        length = env.unwrapped._config.get("episode_length", 1_000)
        length = dict(self._options).get("episode_length", length)
        self.max_steps = as_int32_leaf(length if max_steps is None else max_steps, "max_steps")
        if self.params and (unread := sorted(self.params.keys() & _unread(env, default_float()))):
            raise ValueError(f"This task never reads {unread[0]!r}: leave it out of `params`.")

    @property
    def _env(self) -> Any:
        if not isinstance(self._task, str):
            return self._task
        return _make(self._task, self._options, default_float())

    @property
    def model(self) -> PhysicsModel:
        """MJX's model, with `params` applied: the place to look up a parameter's default."""
        return _with_params(self._env, self.params).mjx_model

    @property
    def observation_space(self) -> Space:
        space = jax.tree.map(unbounded_box, _obs_shapes(self._env, default_float()))
        if isinstance(space, dict) and _PRIVILEGED in space and len(space) > 1:
            space[_PRIVILEGED] = replace(space[_PRIVILEGED], privileged=True)
        return space

    def _reset_task(self, key: Key) -> State:
        return _reset(self._env, self.params, as_raw_key(key))

    def _step_task(self, state: State, action: Array) -> State:
        return _step(self._env, self.params, state, action)


def _import() -> Any:
    return import_extra("mujoco_playground", "playground", "`rl.PlaygroundEnv`")


def _check_task(task: Any, options: dict[str, object]) -> None:
    playground = _import()
    suites = playground.dm_control_suite, playground.locomotion, playground.manipulation
    if isinstance(task, str) and task not in (known := [x for s in suites for x in s.ALL_ENVS]):
        raise ValueError(f"Playground has no environment {task!r}. {suggest(task, known)}")
    if not isinstance(task, str | playground.MjxEnv):
        raise TypeError(f"`name` must be a name or Playground's `MjxEnv`, got {describe(task)}.")
    if isinstance(task, playground.wrapper.Wrapper):
        raise ValueError(
            f"Playground's {type(task).__name__} may hide how episodes end, or add an axis. Pass "
            "`env.unwrapped`, and use the library's wrappers."
        )
    if options.get("action_repeat", 1) != 1:
        raise ValueError(
            "Only Playground's training wrappers apply `action_repeat`: use `rl.ActionRepeat`."
        )


@functools.cache
def _make(name: str, options: Options, precision: np.dtype) -> MjxEnv:
    from unittest import mock

    # Reacher compares MuJoCo's version as text, and so takes 3.10 and later for older than 3.3.
    if name.startswith("Reacher"):
        version = mock.patch("mujoco.__version__", "3.9")
    else:
        version = None
    with constructing(name, options), version or contextlib.nullcontext():
        return _import().registry.load(name, config_overrides={"impl": "jax"} | dict(options))


def _with_params(env: Any, params: Params) -> Any:
    if params:
        env = copy.copy(env)
        env._mjx_model = with_arrays(env.mjx_model, params)
    return env


@functools.cache
def _obs_shapes(env: MjxEnv, precision: np.dtype) -> Obs:
    return jax.eval_shape(functools.partial(_reset, env), {}, as_raw_key(jr.key(0))).obs


@functools.cache
def _unread(env: Any, precision: np.dtype) -> set[str]:
    reset = functools.partial(_reset, env)
    step = functools.partial(_simulate, env)
    return unread_params(env.mjx_model, reset, step, env.action_size)


# `_reset` and `_step` are jitted to cache their traces: tracing the physics takes seconds.
@jax.jit(static_argnums=0)
def _reset(env: MjxEnv, params: Params, key: Key) -> State:
    with lenient():
        return as_arrays(_with_params(env, params).reset(key))


def _simulate(env: MjxEnv, params: Params, state: State, action: Array) -> State:
    with lenient():  # Tasks write into the dicts of the state that they are given.
        new = _with_params(env, params).step(jax.tree.map(lambda x: x, state), action)
    return with_dtypes_of(state, new)


@jax.jit(static_argnums=0)
def _step(env: Any, params: Params, state: State, action: Array) -> State:
    new = _simulate(env, params, state, action)
    is_iterative = env.mjx_model.opt.iterations != 1
    if is_iterative:
        return eqxi.nondifferentiable_backward(new, msg=_ITERATIVE_SOLVER)
    return new
