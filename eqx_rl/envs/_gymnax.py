"""The adapter for gymnax. Importing gymnax starts JAX's backend, so it is imported on first use."""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array

from ..backend._processes import is_global, to_host, to_local
from ..core._data import Step
from ..core._env import AbstractEnv, State
from ..core._spaces import Box, Discrete, Space, zeros
from ..support._extras import lenient
from ..support._gradients import refuse_gradient
from ..support._tracing import concrete_values, is_traced, unused_inputs
from ..support._tree import as_arrays, conform, default_float, map_arrays, replace
from ..support._types import Action, Key, Node, Obs, Tree
from ._foreign import (
    Options,
    as_param,
    channels_last,
    check_one_env,
    check_time_limit,
    freeze,
    key_for,
    no_effect,
    numbers_in,
    suggest,
    with_dtypes_of,
)
from ._gymnax_video import draw_gymnax
from ._late_imports import postponing

if TYPE_CHECKING:
    from gymnax.environments.environment import Environment
else:
    Environment = object

# Parameters that gymnax stores although they derive from others: name -> (inputs, formula).
_DERIVED = {
    "CartPole-v1": {
        "total_mass": (("masscart", "masspole"), operator.add),
        "polemass_length": (("masspole", "length"), operator.mul),
    }
}
_NO_GRADIENTS = (
    "gymnax gives no gradients through {}. It does through Pendulum, MountainCarContinuous, "
    "Reacher, Swimmer and PointRobot. To treat the steps as data, use `jax.lax.stop_gradient`."
)
_SPARSE_REWARD = (
    "PointRobot's reward is 0 or 1, so its gradient is 0 everywhere. Build it with "
    '`params={"dense_reward": True}`, or use an agent that needs no gradients, such as `rl.PPO`.'
)


@final
class GymnaxEnv(AbstractEnv):
    """A [gymnax](https://github.com/RobertTLange/gymnax) environment, with its own time limit.

    Args:
        name: Its registered name, such as `"CartPole-v1"`, or an instance of gymnax's
            `Environment`. Only adapters of the same instance stack.
        params: New values for fields of its `EnvParams`. All of them become array leaves of
            `env.params`, so members may differ in them. Fields derived from others (CartPole's
            `total_mass` and `polemass_length`) are computed, and cannot be given.
        options: Arguments of its constructor, such as DeepSea's `size`. JAX arrays among them,
            such as DeepSea's `action_mapping_key`, become leaves; the rest are static.
        check_params: Whether to refuse a new value for a parameter that the environment never
            reads. Turn it off to open a file that was saved with one.

    Example:
        ```python
        env = rl.GymnaxEnv("CartPole-v1", params={"gravity": 5.0})
        state, obs = env.reset(key=key)
        ```
    """

    params: dict[str, Array]
    _array_options: dict[str, Array]
    name: str = eqx.field(static=True)
    _options: Options = eqx.field(static=True)
    _obs_dtypes: tuple[np.dtype, ...] = eqx.field(static=True)
    _instance: Environment | None = eqx.field(static=True)
    _checks_params: bool = eqx.field(static=True)

    def __init__(
        self,
        name: str | Environment,
        *,
        params: Mapping[str, object] | None = None,
        options: Mapping[str, object] | None = None,
        check_params: bool = True,
    ):
        options = dict(options or {})
        if isinstance(name, str):
            self._instance = None
        else:
            self._instance = _as_instance(name, options)
        if not isinstance(name, str):
            name = str(name.name)
        arrays = {k: v for k, v in options.items() if isinstance(v, jax.Array) or _is_legacy_key(v)}
        self.name = name
        self._checks_params = check_params
        self._array_options = as_arrays(arrays)
        self._options = tuple((k, freeze(options[k])) for k in sorted(options.keys() - arrays))
        env = self._make()
        self.params = _as_params(name, env.default_params, params or {})

        def reset(params: dict[str, Array]) -> Tree:
            return env.reset_env(jr.key(0), _env_params(self.name, env, params))

        # The observation's dtypes come from tracing `reset`, as gymnax's spaces can be wrong.
        try:
            with lenient():
                obs, _ = jax.eval_shape(reset, self.params)
        except (TypeError, ValueError) as error:
            if options:  # Reacher takes any `num_joints`, and works with 2.
                error.add_note(f"gymnax's {name} fails with {options}: leave those options out.")
            raise
        self._obs_dtypes = tuple(np.dtype(x.dtype) for x in jax.tree.leaves(obs))
        self._check_effects(params or {})

    def _make(self) -> Environment:
        """Builds the gymnax object. It compares by identity, so it is not stored in a field."""
        if self._instance is not None:
            return _differentiable(self._instance)
        if self._array_options:
            return _construct(self.name, dict(self._options) | self._array_options)
        return _construct_once(self.name, self._options, default_float())

    def _check_effects(self, names: Iterable[str]) -> None:
        """Raises if one of these parameters differs from its default but is never read."""
        if not names or not self._checks_params:
            return
        one = self
        shape = self.params["max_steps_in_episode"].shape
        if shape and self._array_options:
            one = map_arrays(lambda x: to_local(x)[(0,) * len(shape)], self)
        env = one._make()
        changed = {x for x in names if _may_differ(self.params[x], getattr(env.default_params, x))}
        if changed and (ignored := sorted(changed & _ignored_params(self.name, env))):
            raise no_effect(f"gymnax's {self.name} never reads its parameter `{ignored[0]}`.")

    def _env_and_params(self) -> tuple[Environment, Tree]:
        env = self._make()
        return env, _env_params(self.name, env, self.params)

    def _space(self, which: str) -> Space:
        with jax.ensure_compile_time_eval(), lenient():
            env = self._make()
            params = _env_params(self.name, env, map_arrays(_as_numpy_scalar, self.params))
            dtypes = self._obs_dtypes if which == "observation_space" else ()
            space = _convert_space(getattr(env, which)(params), iter(dtypes))
        if self._instance is None and dtypes and isinstance(space, Box):
            return replace(space, layout=channels_last(space.shape))
        return space

    @property
    def observation_space(self) -> Space:
        return self._space("observation_space")

    @property
    def action_space(self) -> Space:
        return self._space("action_space")

    @property
    def takes_turns(self) -> bool:
        return False

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        check_one_env(self.params["max_steps_in_episode"])
        env, params = self._env_and_params()
        with lenient():
            obs, state = env.reset_env(key_for(env, key), params)
        return as_arrays((state, obs))

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        env, params = self._env_and_params()
        action = conform(action, zeros(self.action_space), "action")
        key = key_for(env, key)
        with lenient():
            obs, new_state, reward, terminated, info = env.step_env(key, state, action, params)
            truncated = env.is_truncated(new_state, params)
        if self.name == "DiscountingChain-bsuite":  # It terminates after its last reward.
            terminated = truncated & (new_state.time >= params.reward_timestep.max())
            truncated = truncated & ~terminated
        new_state = with_dtypes_of(state, new_state)
        leaves, structure = jax.tree.flatten(obs)
        obs = structure.unflatten(list(map(jnp.asarray, leaves, self._obs_dtypes)))
        reward = jnp.asarray(reward, default_float())
        flags = jnp.asarray(terminated, bool), jnp.asarray(truncated, bool)
        step = Step(obs, reward, *flags, info=numbers_in(info, leaving={"discount"}))
        inputs = self, state, action
        if self.name == "PointRobot-misc":
            reward = refuse_gradient(reward, inputs, _SPARSE_REWARD, unless=params.dense_reward)
            return new_state, replace(step, reward=reward)
        if env.supports_transition_gradients:
            return new_state, step
        return refuse_gradient((new_state, step), inputs, _NO_GRADIENTS.format(self.name))

    def draw(self, states: list[State], path: Path) -> None:
        """Writes a GIF or an mp4 of what gymnax draws."""
        draw_gymnax(self.name, *self._env_and_params(), states, path)


def _as_numpy_scalar(param: Array) -> Array | np.ndarray:
    """With NumPy's numbers, gymnax computes a space's bounds without compiling each operation."""
    is_known_float = param.ndim == 0 and eqx.is_inexact_array(param) and not is_traced(param)
    return np.asarray(param) if is_known_float else param


def _is_legacy_key(option: object) -> bool:
    return isinstance(option, np.ndarray) and (option.shape, option.dtype) == ((2,), np.uint32)


@functools.cache
def _construct_once(name: str, options: Options, precision: np.dtype) -> Environment:
    with jax.ensure_compile_time_eval():
        return _construct(name, dict(options))


def gymnax_tasks() -> list[str]:
    return list(_import_gymnax().registered_envs)


def _import_gymnax() -> Any:
    # These would take most of the time.
    with postponing("seaborn", "matplotlib", "matplotlib.colors", "matplotlib.pyplot"):
        import gymnax
    return gymnax


def _construct(name: str, options: dict[str, object]) -> Environment:
    gymnax = _import_gymnax()
    if name not in gymnax.registered_envs:
        hint = suggest(name, gymnax.registered_envs)
        raise ValueError(f"gymnax has no environment {name!r}. {hint}")
    try:
        with lenient():
            env, _ = gymnax.make(name, **options)
    except TypeError as error:
        raise TypeError(
            f"{name} cannot be built with the options {sorted(options)}: {error}. Fields of its "
            "`EnvParams` go in `params`."
        ) from error
    return _differentiable(env)


def state_classes(name: str) -> list[type]:
    """The classes in a state of one of gymnax's own tasks. Any other name has none."""
    if name.startswith("MNIST"):  # Its constructor downloads data.
        return []
    try:
        env = _construct_once(name, (), default_float())
    except ValueError:
        return []
    with lenient():
        state = jax.eval_shape(lambda key: env.reset_env(key, env.default_params)[1], jr.key(0))
    return _dataclasses_in(state)


def _dataclasses_in(node: Node) -> list[type]:
    children = jax.tree.leaves(node, is_leaf=lambda x: x is not node)
    inside = [kind for x in children if x is not node for kind in _dataclasses_in(x)]
    if dataclasses.is_dataclass(node):
        return [type(node), *inside]
    return inside


def _differentiable(env: Environment) -> Environment:
    if env.supports_transition_gradients:
        return env.with_transition_gradients()
    return env


def _as_instance(env: object, options: Mapping[str, object]) -> Environment:
    from gymnax.environments import environment

    if not isinstance(env, environment.Environment):
        remedy = " Of what `gymnax.make` gives, pass the first." * isinstance(env, tuple)
        raise TypeError(
            f"`name` must be a name or a subclass of gymnax's `Environment`, got a "
            f"{type(env).__name__}.{remedy} Put any other environment in an `rl.AbstractEnv`."
        )
    if type(env).step_env is environment.Environment.step_env:
        raise TypeError(
            f"{type(env).__name__} has no `step_env`, and gymnax's `step` hides the last "
            "observation of an episode. Put the environment in an `rl.AbstractEnv` instead."
        )
    if options:
        raise ValueError(f"{sorted(options)} go with a name: pass them to your own constructor.")
    return env


def _as_params(name: str, defaults: Tree, given: Mapping[str, object]) -> dict[str, Array]:
    derived = _DERIVED.get(name, {})
    fields = [field for field in dataclasses.fields(defaults) if field.name not in derived]
    # A user's own parameters may have static fields, such as sizes, which stay as they are.
    fields = [field for field in fields if field.metadata.get("pytree_node", True)]
    params = {field.name: getattr(defaults, field.name) for field in fields}
    for key in given:
        if key in derived:
            inputs = " and ".join(f"`{x}`" for x in derived[key][0])
            raise ValueError(f"{name}'s `{key}` is computed from {inputs}: set those instead.")
        if key not in params:
            raise ValueError(
                f"{name} has no parameter {key!r}. {suggest(key, params)} Arguments of its "
                "constructor go in `options`."
            )
    params |= {f.name: 1.0 * params[f.name] for f in fields if f.type is float}
    params = as_arrays(params)
    return params | {key: _as_param(value, params[key], key) for key, value in given.items()}


def _as_param(value: Any, default: Array, name: str) -> Array:
    value = as_param(value, default, name)
    if name == "max_steps_in_episode":
        check_time_limit(value, name)
    return value


def _may_differ(value: Array, default: Tree) -> bool:
    known = concrete_values(to_host(value) if is_global(value) else value)
    default = concrete_values(default).astype(value.dtype)
    if not known.size or not default.size:
        return True
    return bool((known.reshape(-1, default.size) != default).any())


@functools.lru_cache(64)
def _ignored_params(name: str, env: Environment) -> set[str]:
    """Returns the parameters that affect no observation, reward, episode end or action bound."""

    def play(arrays: dict[str, Array]) -> Tree:
        params = _env_params(name, env, arrays)
        key = jr.key(0)
        space = _convert_space(env.action_space(params), iter(()))

        def step(old: State, _xs: None) -> Tree:
            obs, state, reward, terminated, _ = env.step_env(key, old, zeros(space), params)
            outcome = obs, reward, terminated, env.is_truncated(state, params)
            return with_dtypes_of(old, state), outcome

        obs, state = env.reset_env(key, params)
        return obs, space, jax.lax.scan(step, as_arrays(state), length=2)[1]

    with lenient():
        return unused_inputs(play, _as_params(name, env.default_params, {}))


def _env_params(name: str, env: Environment, params: Mapping[str, Array | np.ndarray]) -> Tree:
    formulas = _DERIVED.get(name, {})
    defaults = env.default_params
    derived = {key: f(*(params[x] for x in inputs)) for key, (inputs, f) in formulas.items()}
    return defaults.replace(**params, **derived)  # pyright: ignore[reportAttributeAccessIssue]


def _convert_space(space: Space, dtypes: Iterator[np.dtype]) -> Space:
    """Converts a gymnax space. Boxes take the next of `dtypes`, or else the default float."""
    from gymnax.environments import spaces

    if isinstance(space, spaces.Dict):
        return {key: _convert_space(space.spaces[key], dtypes) for key in sorted(space.spaces)}
    if isinstance(space, spaces.Tuple):
        return tuple(_convert_space(part, dtypes) for part in space.spaces)
    dtype = next(dtypes, default_float())
    if isinstance(space, spaces.Discrete):
        return Discrete(space.n)
    return Box(space.low, space.high, space.shape, dtype)
