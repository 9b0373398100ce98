"""The adapter for gymnax. Importing gymnax starts JAX's backend, so it is imported on first use."""

import contextlib
import dataclasses
import difflib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array

from ..core._data import Step
from ..core._env import AbstractEnv
from ..core._random import fused
from ..core._spaces import Box, Discrete, zeros
from ..core._structure import conform
from ..core._tracing import known_values
from ..core._tree import as_arrays
from ..core._types import Action, Key, Obs, Space, State, default_float

# Parameters that gymnax keeps although they follow from others: name -> (inputs, formula).
_DERIVED = {
    "CartPole-v1": {
        "total_mass": (("masscart", "masspole"), jnp.add),
        "polemass_length": (("masspole", "length"), jnp.multiply),
    }
}


@final
class GymnaxEnv(AbstractEnv):
    """A [gymnax](https://github.com/RobertTLange/gymnax) environment, with its own time limit.

    Args:
        name: Its registered name, such as `"CartPole-v1"`.
        params: New values for fields of its `EnvParams`. All of them become array leaves of
            `env.params`, so members may differ in them. Fields that follow from others (CartPole's
            `total_mass` and `polemass_length`) are computed, and cannot be given.
        options: Arguments of its constructor, such as DeepSea's `size`. JAX arrays among them,
            such as DeepSea's `action_mapping_key`, become leaves; the rest are static.
    """

    params: dict[str, Array]
    _array_options: dict[str, Array]
    name: str = eqx.field(static=True)
    _options: tuple[tuple[str, Any], ...] = eqx.field(static=True)
    _obs_dtypes: tuple[np.dtype, ...] = eqx.field(static=True)

    def __init__(
        self,
        name: str,
        *,
        params: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
    ):
        options = dict(options or {})
        arrays = {k: v for k, v in options.items() if isinstance(v, jax.Array) or _is_old_key(v)}
        self.name = name
        self._array_options = as_arrays(arrays)
        self._options = tuple((k, _freeze(options[k])) for k in sorted(options.keys() - arrays))
        env = _make(name, self._options, self._array_options)
        self.params = _as_params(name, env.default_params, params or {})
        # What gymnax declares is not always what it returns.
        with _lenient():
            obs, _ = jax.eval_shape(env.reset_env, jr.key(0), _pack(name, env, self.params))
        self._obs_dtypes = tuple(np.dtype(x.dtype) for x in jax.tree.leaves(obs))

    def _unwrap(self) -> tuple[Any, Any]:
        env = _make(self.name, self._options, self._array_options)
        return env, _pack(self.name, env, self.params)

    def _space(self, which: str) -> Space:
        with jax.ensure_compile_time_eval(), _lenient():
            env, params = self._unwrap()
            dtypes = self._obs_dtypes if which == "observation_space" else ()
            return _convert(getattr(env, which)(params), iter(dtypes))

    @property
    def observation_space(self) -> Space:
        return self._space("observation_space")

    @property
    def action_space(self) -> Space:
        return self._space("action_space")

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        if shape := jnp.shape(self.params["max_steps_in_episode"]):
            raise ValueError(
                f"This is a population of environments, of shape {shape}. Give `evaluate` "
                "`env_per_member=True`, map the call with `eqx.filter_vmap`, or use `rl.member`."
            )
        env, params = self._unwrap()
        with _lenient():
            obs, state = env.reset_env(_key_for(env, key), params)
        return as_arrays((state, obs))

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        env, params = self._unwrap()
        action = conform(action, zeros(self.action_space), "action")
        with _lenient():
            obs, new_state, reward, terminated, _ = env.step_env(
                _key_for(env, key), state, action, params
            )
            truncated = env.is_truncated(new_state, params)
        new_state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), new_state, state)
        leaves, structure = jax.tree.flatten(obs)
        return new_state, Step(
            obs=structure.unflatten(list(map(jnp.asarray, leaves, self._obs_dtypes))),
            reward=jnp.asarray(reward, default_float()),
            terminated=jnp.asarray(terminated, bool),
            truncated=jnp.asarray(truncated, bool),
        )


def _key_for(env: Any, key: Key) -> Key:
    """gymnax's own environments take the faster form of a key; a user's might not."""
    return fused(key) if type(env).__module__.startswith("gymnax.") else key


@contextlib.contextmanager
def _lenient() -> Iterator[None]:
    """gymnax relies on implicit promotion, which the caller may have switched off."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def _is_old_key(option: Any) -> bool:
    return isinstance(option, np.ndarray) and (option.shape, option.dtype) == ((2,), np.uint32)


def _freeze(option: Any) -> Any:
    if isinstance(option, np.ndarray | np.generic):
        option = option.tolist()
    return tuple(map(_freeze, option)) if isinstance(option, list | tuple) else option


def _make(name: str, options: tuple[tuple[str, Any], ...], arrays: dict[str, Array]) -> Any:
    """The gymnax object. Those compare by identity, so one is never kept in a field."""
    if arrays:
        return _construct(name, dict(options) | arrays)
    return _construct_once(name, options, default_float())


@functools.cache
def _construct_once(name: str, options: tuple[tuple[str, Any], ...], precision: np.dtype) -> Any:
    with jax.ensure_compile_time_eval():
        return _construct(name, dict(options))


def _construct(name: str, options: dict[str, Any]) -> Any:
    import gymnax

    if name not in gymnax.registered_envs:
        raise ValueError(
            f"gymnax has no environment {name!r}. {_suggest(name, gymnax.registered_envs)}"
        )
    try:
        with _lenient():
            env, _ = gymnax.make(name, **options)
    except TypeError as error:
        raise TypeError(
            f"{name} cannot be built with the options {sorted(options)}: {error}. Fields of its "
            "`EnvParams` go in `params`."
        ) from error
    return env.with_transition_gradients() if env.supports_transition_gradients else env


def _suggest(name: str, known: Iterable[str]) -> str:
    stems = {option: option.lower().split("-")[0] for option in known}
    near = difflib.get_close_matches(name.lower().split("-")[0], set(stems.values()))
    matches = [repr(option) for stem in near for option in stems if stems[option] == stem]
    return f"Did you mean {' or '.join(matches)}?" if matches else f"Choose from {sorted(stems)}."


def _as_params(name: str, defaults: Any, given: Mapping[str, Any]) -> dict[str, Array]:
    derived = _DERIVED.get(name, {})
    fields = [field for field in dataclasses.fields(defaults) if field.name not in derived]
    params = {field.name: getattr(defaults, field.name) for field in fields}
    for key in given:
        if key in derived:
            inputs = " and ".join(f"`{x}`" for x in derived[key][0])
            raise ValueError(f"{name}'s `{key}` is computed from {inputs}: set those instead.")
        if key not in params:
            raise ValueError(
                f"{name} has no parameter {key!r}. {_suggest(key, params)} Arguments of its "
                "constructor go in `options`."
            )
    params |= {f.name: 1.0 * params[f.name] for f in fields if f.type is float}
    params = as_arrays(params)
    return params | {key: _as_param(value, params[key], key) for key, value in given.items()}


def _as_param(value: Any, default: Array, name: str) -> Array:
    value = as_arrays(jnp.asarray(value))
    known = known_values(value)
    if known.size and np.array_equal(known.astype(default.dtype), known):  # Such as 1e3 steps.
        value = value.astype(default.dtype)
    if name == "max_steps_in_episode" and (known < 1).any():
        raise ValueError(f"`max_steps_in_episode` must be at least 1, got {known.min()}.")
    return conform(value, default, f"params[{name!r}]")


def _pack(name: str, env: Any, params: dict[str, Array]) -> Any:
    derived = {
        key: formula(*(params[x] for x in inputs))
        for key, (inputs, formula) in _DERIVED.get(name, {}).items()
    }
    return env.default_params.replace(**params, **derived)


def _convert(space: Any, dtypes: Iterator[np.dtype]) -> Space:
    """Our form of a gymnax space. Boxes take their dtypes from `dtypes` while it lasts."""
    from gymnax.environments import spaces

    if isinstance(space, spaces.Dict):
        return {key: _convert(space.spaces[key], dtypes) for key in sorted(space.spaces)}
    if isinstance(space, spaces.Tuple):
        return tuple(_convert(part, dtypes) for part in space.spaces)
    dtype = next(dtypes, default_float())
    if isinstance(space, spaces.Discrete):
        return Discrete(space.n)
    return Box(space.low, space.high, space.shape, dtype)
