"""The adapter for brax, which is imported on first use."""

import functools
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.random as jr
import numpy as np
from jaxtyping import Array

from ..backend._random import as_key
from ..core._env import State, check_suffix
from ..core._spaces import Space
from ..support._arguments import as_int32_leaf
from ..support._code import is_from
from ..support._extras import import_extra, lenient
from ..support._gradients import refuse_gradient
from ..support._tree import as_arrays, default_float, describe
from ..support._types import Key, Number
from ._brax_params import to_simulate, unread_options, with_params
from ._foreign import (
    Options,
    as_options,
    key_for,
    no_effect,
    suggest,
    unbounded_box,
    with_dtypes_of,
)
from ._physics import AbstractPhysicsEnv, Params, PhysicsModel, arrays_of, as_param, unread_params

if TYPE_CHECKING:
    from brax.envs import Env
else:
    Env = object

_BACKENDS = ("generalized", "mjx", "positional", "spring")
_CONSTANT_REWARD = (
    "This task's reward is a constant, so it has no gradient. Differentiate a function of the "
    "observations instead, or use an agent that needs no gradients, such as `rl.PPO`."
)
_ITERATIVE_SOLVER = (
    "The mjx back end solves constraints in a `while_loop`, which gives no reverse-mode gradients. "
    'Use `backend="spring"`, "positional" or "generalized".'
)


@final
class BraxEnv(AbstractPhysicsEnv):
    """A [brax](https://github.com/google/brax) environment, with a time limit.

    Actions lie in [-1, 1], and the info holds the task's `metrics`. The state is
    `(brax's State, steps taken)`.

    Args:
        name: Its registered name, such as `"reacher"`, or an instance of `brax.envs.Env` without
            brax's training wrappers. Only adapters of the same instance stack.
        backend: `"generalized"`, `"spring"`, `"positional"` or `"mjx"`. By default the task's own
            choice, which for brax's tasks is the first and slowest.
        params: New values for fields of its `System`, by dotted path: `"gravity"`,
            `"actuator.gear"`, `"link.inertia.mass"`. They become the array leaves `env.params`, so
            members may differ in them, and gradients reach them. The rest stay constants.
        options: Further arguments of its constructor, such as ant's `ctrl_cost_weight`.
        max_steps: The number of steps after which an episode is truncated.
        check_params: Whether to refuse a parameter or an option that this task and back end never
            read. Turn it off to open a file that was saved with one.
    """

    _task: str | Env = eqx.field(static=True)
    _options: Options = eqx.field(static=True)

    def __init__(
        self,
        name: str | Env,
        *,
        backend: str | None = None,
        params: Mapping[str, object] | None = None,
        options: Mapping[str, object] | None = None,
        max_steps: Number = 1_000,
        check_params: bool = True,
    ):
        options = dict(options or {}) | ({} if backend is None else {"backend": backend})
        _check_task(name, options)
        self._task = name
        self._options = as_options(options, name)
        env = self._env
        given = (params or {}).items()
        self.params = {path: as_param(env.sys, "brax's `System`", path, x) for path, x in given}
        self.max_steps = as_int32_leaf(max_steps, "max_steps")
        if check_params:
            _check_effects(env, self.params, options.keys() - {"backend"})

    @property
    def _env(self) -> Any:
        return _make(self._task, self._options, default_float())

    @property
    def system(self) -> PhysicsModel:
        """brax's `System`, with `params` applied: the place to look up a parameter's default."""
        return with_params(self._env, self.params).sys

    @property
    def observation_space(self) -> Space:
        obs = _state_shapes(self._env, default_float()).obs
        return jax.tree.map(unbounded_box, obs)

    def _reset_task(self, key: Key) -> State:
        return _reset(self._env, self.params, as_key(key))

    def _step_task(self, state: State, action: Array) -> State:
        return _step(self._env, self.params, state, action)

    def draw(self, states: list[State], path: Path) -> None:
        """Writes a page of brax's HTML viewer, which loads its script from the web."""
        check_suffix(path, ".html", "brax")
        html = import_extra("brax.io.html", "brax", "Drawing")
        system = self.system.tree_replace({"opt.timestep": with_params(self._env, self.params).dt})
        page = html.render(system, [state.pipeline_state for state, _ in states], height="100vh")
        path.write_text(page, encoding="utf-8")


def _check_task(task: object, options: dict[str, Any]) -> None:
    envs = import_extra("brax.envs", "brax", "`rl.BraxEnv`")
    if isinstance(task, str):
        if task not in envs._envs:
            raise ValueError(f"brax has no environment {task!r}. {suggest(task, envs._envs)}")
        if (backend := options.get("backend", "spring")) not in _BACKENDS:
            raise ValueError(f"brax has no back end {backend!r}. {suggest(backend, _BACKENDS)}")
    elif not isinstance(task, envs.Env):
        raise TypeError(f"`name` must be a name or a `brax.envs.Env`, got {describe(task)}.")
    env: Any = task
    while isinstance(env, envs.Wrapper):
        if is_from(type(env), envs.training.__name__):
            raise ValueError(
                f"brax's {type(env).__name__} hides how episodes start and end, or adds an axis. "
                "Pass `env.unwrapped`, and give `max_steps`."
            )
        env = env.env


@functools.cache
def _make(task: str | Env, options: Options, precision: np.dtype) -> Any:
    """Builds the brax object. It compares by identity, so it is cached."""
    if not isinstance(task, str):
        return task
    envs = import_extra("brax.envs", "brax", "`rl.BraxEnv`")
    try:
        with jax.ensure_compile_time_eval(), lenient():
            return envs.get_environment(task, **dict(options))
    except TypeError as error:
        raise TypeError(
            f"{task} cannot be built with the options {sorted(dict(options))}: {error}. Fields of "
            "its `System` go in `params`."
        ) from error


@functools.cache
def _ignored_params(env: Any, precision: np.dtype) -> set[str]:
    """Returns the arrays of the `System` that affect no observation, reward or termination."""

    def step(params: Params, state: State, action: Array) -> State:
        return _simulate(env, params, state, action)[0]

    return unread_params(env.sys, functools.partial(_reset, env), step, env.action_size)


def _check_effects(env: Any, params: Collection[str], options: Collection[str]) -> None:
    name = type(env.unwrapped).__name__
    if unread := sorted(unread_options(type(env), options)):
        raise no_effect(f"brax's {name} never reads its option `{unread[0]}`.")
    try:
        if params:
            ignored = _ignored_params(env, default_float())
        else:
            ignored = set()
    except jax.errors.JAXTypeError:  # A user's task that needs some other array as a constant.
        return
    for path in sorted(ignored.intersection(params)):
        read = arrays_of(env.sys).keys() - ignored
        stem = re.split("[._]", path)[-1]
        similar = [f"{x!r}" for x in sorted(read) if stem in re.split("[._]", x)]
        if similar:
            hint = f"It reads {' and '.join(similar)}."
        else:
            hint = f"It reads {sorted(read)}."
        back_end = getattr(env, "backend", "own")
        raise no_effect(f"brax's {name} never reads {path!r} on the {back_end} back end. {hint}")


@functools.cache
def _state_shapes(env: Env, precision: np.dtype) -> State:
    return jax.eval_shape(functools.partial(_reset, env), {}, jr.key(0))


# `_reset` and `_step` are jitted to cache their traces: tracing the physics takes seconds.
@jax.jit(static_argnums=0)
def _reset(env: Env, params: Params, key: Key) -> State:
    with lenient():
        return as_arrays(to_simulate(env, params).reset(key_for(env, key)))


def _simulate(env: Env, params: Params, state: State, action: Array) -> tuple[State, bool]:
    """The next state, and whether its reward is a constant."""
    # Copy the containers, since tasks write into the dicts of the state that they are given.
    state_copy = jax.tree.map(lambda x: x, state)
    with lenient():
        new = to_simulate(env, params).step(state_copy, action)
    is_constant = isinstance(new.reward, int | float)
    return with_dtypes_of(state, new), is_constant


@jax.jit(static_argnums=0)
def _step(env: Any, params: Params, state: State, action: Array) -> State:
    new, is_constant = _simulate(env, params, state, action)
    if is_constant:
        reward = refuse_gradient(new.reward, (params, state, action), _CONSTANT_REWARD)
        new = new.replace(reward=reward)
    if getattr(env, "backend", None) == "mjx" and env.sys.opt.iterations != 1:
        new = eqxi.nondifferentiable_backward(new, msg=_ITERATIVE_SOLVER)
    return new
