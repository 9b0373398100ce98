"""The adapter for Jumanji, which is imported on first use."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array

from ..core._data import Masked, Step, remask, unmask
from ..core._env import AbstractEnv, State
from ..core._spaces import Box, Discrete, Space, zeros
from ..support._extras import import_extra, lenient
from ..support._tree import as_arrays, conform, default_float, describe
from ..support._types import Action, Key, Obs, Tree
from ._foreign import (
    Options,
    as_features,
    as_options,
    as_raw_key,
    constructing,
    numbers_in,
    suggest,
    unbounded_box,
    with_dtypes_of,
)
from ._video import draw_through_gif

if TYPE_CHECKING:
    from jumanji.env import Environment
else:
    Environment = object

_MASK = "action_mask"


@final
class JumanjiEnv(AbstractEnv):
    """A [Jumanji](https://github.com/instadeepai/jumanji) task. It needs the extra `jumanji`.

    An observation is a dict of the task's fields, with integers as floats, and is `Masked` if the
    task has an `action_mask`. The info holds its `extras`, and the state is its own.

    | Jumanji's action | Ours |
    |---|---|
    | several integers under one joint mask, as in Sudoku | one `Discrete`, in row-major order |
    | any other integers, such as one for each robot | a tuple of `Discrete` |
    | one integer, or floats | a `Discrete`, or a `Box` |

    Where a task has several agents, one policy acts for all, and is paid the sum of their rewards.

    Args:
        name: Its registered name, such as `"Knapsack-v1"`, or an instance of `jumanji.Environment`
            that does not reset by itself. Only adapters of the same instance stack.
        options: Arguments of its constructor, such as `time_limit` or `generator`. Adapters
            stack only if they share such an object, and `load` compares only its class.
    """

    _task: str | Environment = eqx.field(static=True)
    _options: Options = eqx.field(static=True)

    def __init__(self, name: str | Environment, *, options: Mapping[str, object] | None = None):
        _check_task(name)
        self._task = name
        self._options = as_options(options, name)
        _spaces(self._env, default_float())

    @property
    def _env(self) -> Any:
        if isinstance(self._task, str):
            return _make(self._task, self._options)
        return self._task

    @property
    def observation_space(self) -> Space:
        return jax.tree.map(lambda x: x, _spaces(self._env, default_float())[0])

    @property
    def action_space(self) -> Space:
        return _spaces(self._env, default_float())[1]

    @property
    def costly_reset(self) -> bool:
        return True

    @property
    def takes_turns(self) -> bool:
        return False

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        state, first = _reset(self._env, as_raw_key(key))
        return state, _as_obs(first.observation, self.action_space)

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        space = self.action_space
        spec = self._env.action_spec
        action = conform(action, zeros(space), "action")
        if isinstance(space, Discrete) and spec.shape:
            action = jnp.unravel_index(action, _sizes(spec))
        action = jnp.asarray(action).reshape(spec.shape).astype(spec.dtype)
        state, made = _step(self._env, state, action)
        reward = made.reward.sum().astype(default_float())
        is_last = made.last()
        terminated = is_last & (made.discount == 0).all()
        flags = terminated, is_last & ~terminated
        obs = _as_obs(made.observation, space)
        if isinstance(obs, Masked):  # FlatPack plays on when no block fits, and ignores the action.
            legal = jax.tree.map(lambda mask: mask | ~(mask.any() | terminated), obs.legal)
            obs = Masked(obs.obs, legal)
        return state, Step(obs, reward, *flags, info=numbers_in(made.extras))

    def draw(self, states: list[State], path: Path) -> None:
        """Writes a GIF or an mp4 with the task's own viewer."""
        with lenient():
            states = jax.tree.map(jnp.asarray, states)
            draw_through_gif(lambda gif: self._env.animate(states, save_path=str(gif)), path)


def _check_task(task: Any) -> None:
    jumanji = import_extra("jumanji", "jumanji", "`rl.JumanjiEnv`")
    wrappers = import_extra("jumanji.wrappers", "jumanji", "`rl.JumanjiEnv`")
    if isinstance(task, str) and task not in (known := jumanji.registered_environments()):
        raise ValueError(f"Jumanji has no environment {task!r}. {suggest(task, known)}")
    if not isinstance(task, str | jumanji.Environment):
        raise TypeError(f"`name` must be a name or a `jumanji.Environment`, got {describe(task)}.")
    while isinstance(task, wrappers.Wrapper):
        if "AutoReset" in type(task).__name__ or isinstance(task, wrappers.VmapWrapper):
            raise ValueError(
                f"Jumanji's {type(task).__name__} hides how episodes end, or adds an axis. Pass "
                "`env.unwrapped`."
            )
        task = vars(task)["_env"]


@functools.cache
def _make(name: str, options: Options) -> Environment:
    with constructing(name, options):
        return import_extra("jumanji", "jumanji", "`rl.JumanjiEnv`").make(name, **dict(options))


# These are jitted to cache their traces.
@jax.jit(static_argnums=0)
def _reset(env: Environment, key: Key) -> Tree:
    with lenient():
        return as_arrays(env.reset(key))


@jax.jit(static_argnums=0)
def _step(env: Environment, state: State, action: Array) -> Tree:
    with lenient():  # Some tasks write into the state that they are given.
        new, made = env.step(jax.tree.map(lambda x: x, state), action)
    return with_dtypes_of(state, new), made


def _as_dicts(node: Any) -> Tree:
    if dataclasses.is_dataclass(node):
        node = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    node = node._asdict() if isinstance(node, tuple) and "_asdict" in dir(node) else node  # pyright: ignore
    if isinstance(node, dict):
        return {name: _as_dicts(x) for name, x in node.items()}
    return node


def _as_obs(observation: Tree, action_space: Space) -> Obs:
    fields = _as_dicts(observation)
    if not isinstance(fields, dict) or _MASK not in fields or isinstance(action_space, Box):
        return as_features(fields)
    mask = fields.pop(_MASK).astype(bool)
    if isinstance(action_space, Discrete):
        legal = mask.ravel()
    else:
        legal = jnp.unstack(mask)
    return Masked(as_features(fields), legal)


def _sizes(spec: Any) -> tuple[int, ...]:
    """The number of values of each entry of an integer action."""
    return tuple(int(x) + 1 for x in np.broadcast_to(spec.maximum, spec.shape).flat)


def _action_space(spec: Any, mask: Tree) -> Space:
    if jnp.issubdtype(spec.dtype, jnp.floating):
        return Box(np.asarray(spec.minimum), np.asarray(spec.maximum), spec.shape, spec.dtype)
    sizes = _sizes(spec)
    if not spec.shape or (mask is not None and mask.shape == sizes):
        return Discrete(math.prod(sizes))
    # The mask decides, since MultiCVRP declares one value too many.
    return tuple(Discrete(n if mask is None else mask.shape[-1]) for n in sizes)


@functools.cache
def _spaces(env: Environment, precision: np.dtype) -> tuple[Space, Space]:
    """Observations are unbounded, since many tasks leave the bounds that they declare."""
    with jax.core.eval_context(), lenient():
        spec = env.action_spec  # It is cached, so it must not be made in a trace.
    _, first = jax.eval_shape(functools.partial(_reset, env), as_raw_key(jr.key(0)))
    observation = first.observation
    action_space = _action_space(spec, getattr(observation, _MASK, None))
    obs = jax.eval_shape(lambda x: _as_obs(x, action_space), observation)

    def box(path: tuple[object, ...], x: Tree) -> Box:
        is_image = x.ndim == 3 and path[-1:] == (jax.tree_util.DictKey("grid"),)
        return unbounded_box(x, "HWC" if is_image else "flat")

    space = jax.tree.map_with_path(box, unmask(obs)[0])
    return remask(space, jax.tree.map(unbounded_box, obs)), action_space
