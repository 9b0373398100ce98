"""The adapter for navix, which is imported on first use."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array

from ..core._data import Step
from ..core._env import AbstractEnv, State
from ..core._spaces import Discrete, Space, zeros
from ..support._extras import import_extra, lenient
from ..support._tree import as_arrays, conform, default_float, describe
from ..support._types import UNSAVED, Action, Key, Obs
from ._foreign import (
    Options,
    as_options,
    as_raw_key,
    channels_last,
    constructing,
    suggest,
    unbounded_box,
    with_dtypes_of,
)


class _Task(NamedTuple):
    """What the caches go by. A name that is registered again has another `constructor`."""

    name: str
    options: Options
    constructor: object


@final
class NavixEnv(AbstractEnv):
    """A grid world of [navix](https://github.com/epignatelli/navix). It needs the extra `navix`.

    The default observation, a grid of each cell's object, colour and state, is given as `int8`, so
    that `Normalized` scales it. The state is navix's `Timestep`.

    Args:
        name: Its registered name, such as `"Navix-DoorKey-5x5-v0"`. Give a task of your own a name
            with `navix.register_env`.
        options: Arguments of `navix.make`, such as `observation_fn`, or `max_steps`, which is 100
            for every task unless it is given.
    """

    name: str = eqx.field(static=True)
    _options: Options = eqx.field(static=True)
    _constructor: object = eqx.field(static=True, default=None, metadata=UNSAVED)

    def __init__(self, name: str, *, options: Mapping[str, object] | None = None):
        if not isinstance(name, str):
            raise TypeError(
                f"`name` must be the name of a navix task, got {describe(name)}. Pass its settings "
                "as `options`, or give it a name with `navix.register_env`."
            )
        known = _navix().registry()
        if name not in known:
            raise ValueError(f"navix has no environment {name!r}. {suggest(name, known)}")
        self.name = name
        self._options = as_options(options, name)
        self._constructor = known[name]
        _observation_space(self._task, default_float())

    @property
    def _task(self) -> _Task:
        return _Task(self.name, self._options, self._constructor)

    @property
    def observation_space(self) -> Space:
        return _observation_space(self._task, default_float())

    @property
    def action_space(self) -> Space:
        return Discrete(len(_make(self._task).action_set))

    @property
    def costly_reset(self) -> bool:
        return True

    @property
    def takes_turns(self) -> bool:
        return False

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        return _reset(self._task, as_raw_key(key))

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        action = conform(action, zeros(self.action_space), "action")
        return _step(self._task, state, action)


def _navix() -> Any:
    # Its import makes arrays, which must not belong to a trace.
    with constructing("navix", ()):
        return import_extra("navix", "navix", "`rl.NavixEnv`")


@functools.cache
def _make(task: _Task) -> Any:
    with constructing(task.name, task.options):
        return _navix().make(task.name, **dict(task.options))


# These are jitted to cache their traces.
@jax.jit(static_argnums=0)
def _reset(task: _Task, key: Key) -> tuple[State, Obs]:
    env = _make(task)
    with lenient():
        timestep = as_arrays(env.reset(key))
    return timestep, _as_obs(env, timestep.observation)


@jax.jit(static_argnums=0)
def _step(task: _Task, state: State, action: Array) -> tuple[State, Step]:
    env = _make(task)
    with lenient():
        # Its `step` resets after an episode's end, and under `vmap` computes that at every step.
        # The copy is for tasks that write into the dict of entities that they are given.
        timestep = env._step(jax.tree.map(lambda x: x, state), action)
        terminated = timestep.is_termination()
        truncated = timestep.is_truncation()
    obs = _as_obs(env, timestep.observation)
    reward = jnp.asarray(timestep.reward, default_float())
    return with_dtypes_of(state, timestep), Step(obs, reward, terminated, truncated)


def _as_obs(env: Any, observation: Array) -> Obs:
    observations = _navix().observations
    if env.observation_fn in (observations.symbolic, observations.symbolic_first_person):
        # Unsigned bytes count as pixels, which are divided by 255 and pass through `Normalized`.
        return observation.astype(jnp.int8)
    return observation


@functools.cache
def _observation_space(task: _Task, precision: np.dtype) -> Space:
    """From a traced reset, since the codes leave the bounds that navix declares."""
    _, obs = jax.eval_shape(functools.partial(_reset, task), as_raw_key(jr.key(0)))
    return jax.tree.map(lambda x: unbounded_box(x, channels_last(x.shape)), obs)
