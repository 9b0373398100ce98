"""The adapter for Craftax, which is imported on first use."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..backend._random import as_key
from ..core._data import Step
from ..core._env import AbstractEnv, State
from ..core._spaces import Box, Discrete, Space, zeros
from ..support._extras import import_extra, lenient
from ..support._tree import as_arrays, conform, default_float, describe
from ..support._types import Action, Key, Obs
from ._foreign import (
    Options,
    as_options,
    as_param,
    channels_last,
    check_one_env,
    check_time_limit,
    constructing,
    numbers_in,
    suggest,
    with_dtypes_of,
)

_NAMES = (
    "Craftax-Classic-Pixels-v1",
    "Craftax-Classic-Symbolic-v1",
    "Craftax-Pixels-v1",
    "Craftax-Symbolic-v1",
)


@final
class CraftaxEnv(AbstractEnv):
    """A game of [Craftax](https://github.com/MichaelTMatthews/Craftax), with the extra `craftax`.

    An episode terminates when the player dies or wins, and is truncated after `max_timesteps`. The
    info has the achievements, as 0 or 100 at an episode's last step. The state is Craftax's own.

    Args:
        name: `"Craftax-Symbolic-v1"` or `"Craftax-Pixels-v1"`, or the same of `Craftax-Classic`.
        params: New values for the numbers among its `EnvParams`, such as `day_length`. All of those
            become array leaves of `env.params`, so members may differ in them.
        options: New values for its `StaticEnvParams`, such as `map_size`.
    """

    params: dict[str, Array]
    name: str = eqx.field(static=True)
    _options: Options = eqx.field(static=True)

    def __init__(
        self,
        name: str,
        *,
        params: Mapping[str, object] | None = None,
        options: Mapping[str, object] | None = None,
    ):
        if not isinstance(name, str):
            raise TypeError(f"`name` must be one of {_NAMES}, got {describe(name)}.")
        if name not in _NAMES:
            raise ValueError(f"Craftax has no game {name!r}. {suggest(name, _NAMES)}")
        self.name = name
        self._options = as_options(options, name)
        self.params = _as_params(name, self._env.default_params, params or {})

    @property
    def _env(self) -> Any:
        return _make(self.name, self._options)

    @property
    def observation_space(self) -> Space:
        shape = tuple(self._env.observation_space(None).shape)
        # It declares 0 to 1, which the counts in a full inventory pass.
        return Box(-np.inf, np.inf, shape, default_float(), layout=channels_last(shape))

    @property
    def action_space(self) -> Space:
        return Discrete(self._env.num_actions)

    @property
    def costly_reset(self) -> bool:
        return True

    @property
    def takes_turns(self) -> bool:
        return False

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        check_one_env(self.params["max_timesteps"])
        return _reset(self._env, self.params, as_key(key))

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        action = conform(action, zeros(self.action_space), "action")
        return _step(self._env, self.params, state, action, as_key(key))


@functools.cache
def _make(name: str, options: Options) -> Any:
    with constructing(name, options):
        games = import_extra("craftax.craftax_env", "craftax", "`rl.CraftaxEnv`")
        env = games.make_craftax_env_from_name(name, auto_reset=False)
        if options:
            env = type(env)(env.default_static_params().replace(**dict(options)))
    return env


def _as_params(name: str, defaults: Any, given: Mapping[str, object]) -> dict[str, Array]:
    values = dataclasses.asdict(defaults)
    params = as_arrays({key: x for key, x in values.items() if isinstance(x, int | float)})
    for key, value in given.items():
        if key not in params:
            raise ValueError(
                f"{name} has no parameter {key!r}. {suggest(key, params)} Fields of its "
                "`StaticEnvParams` go in `options`."
            )
        params[key] = as_param(value, params[key], key)
    check_time_limit(params["max_timesteps"], "max_timesteps")
    return params


# These are jitted to cache their traces, which take seconds.
@jax.jit(static_argnums=0)
def _reset(env: Any, params: dict[str, Array], key: Key) -> tuple[State, Obs]:
    with lenient():
        obs, state = env.reset_env(key, env.default_params.replace(**params))
    return as_arrays(state), obs.astype(default_float())


@jax.jit(static_argnums=0)
def _step(
    env: Any, params: dict[str, Array], state: State, action: Array, key: Key
) -> tuple[State, Step]:
    env_params = env.default_params.replace(**params)
    with lenient():
        obs, new_state, reward, is_over, info = env.step_env(key, state, action, env_params)
        # Craftax has one flag. The task itself has ended if that holds with the clock set back.
        terminated = env.is_terminal(new_state.replace(timestep=0), env_params)
    step = Step(
        obs.astype(default_float()),
        jnp.asarray(reward, default_float()),
        terminated,
        is_over & ~terminated,
        info=numbers_in(info, leaving={"discount"}),
    )
    return with_dtypes_of(state, new_state), step
