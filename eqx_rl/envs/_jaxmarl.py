"""The adapter for JaxMARL, which is imported on first use."""

import contextlib
import functools
import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, final

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array

from ..core._arguments import as_key
from ..core._data import Step
from ..core._env import AbstractEnv, State
from ..core._extras import import_extra, lenient
from ..core._spaces import Box, Discrete, Masked, Space, is_leaf_space, zeros
from ..core._structure import conform, describe
from ..core._tree import as_arrays
from ..core._types import Action, Flag, Key, Obs, Tree, default_float
from ._foreign import (
    Options,
    as_features,
    as_options,
    constructing,
    numbers_in,
    suggest,
    unbounded_box,
    with_dtypes_of,
)

if TYPE_CHECKING:
    from jaxmarl.environments import MultiAgentEnv
else:
    MultiAgentEnv = object

_ON_BRAX = "ant_", "halfcheetah_", "hopper_", "humanoid_", "walker2d_"


@final
class JaxMARLEnv(AbstractEnv):
    """A [JaxMARL](https://github.com/FLAIROx/JaxMARL) task, as a world that a `Team` shares.

    It needs the extra `jaxmarl`. Observations, actions and rewards have a leading axis, in the
    order of `agents`. Observations are floats, and `Masked` if the task says which actions are
    available. JaxMARL has one flag for an episode's end, which counts as truncation if the time
    is up, and otherwise as termination. The state is the task's own.

    Args:
        name: Its registered name, such as `"MPE_simple_spread_v3"`, or an instance of
            `MultiAgentEnv`. Only adapters of the same instance stack.
        options: Arguments of its constructor, such as `num_agents`.
        pad: Whether agents whose spaces differ in size all get the largest. Observations are
            filled up with zeros, surplus discrete actions are illegal, and surplus entries of a
            continuous action are ignored. Without it, such a task is refused.
    """

    _task: str | MultiAgentEnv = eqx.field(static=True)
    _options: Options = eqx.field(static=True)

    def __init__(
        self,
        name: str | MultiAgentEnv,
        *,
        options: Mapping[str, object] | None = None,
        pad: bool = False,
    ):
        _check_task(name)
        self._task, self._options = name, as_options(options, name)
        if getattr(self._env, "auto_reset", False):
            raise ValueError("This task resets within its step: build it with `auto_reset=False`.")
        sizes = _sizes(self._env)
        if len(set(sizes)) > 1 and not pad:
            each = ", ".join(f"{agent} {size}" for agent, size in zip(self.agents, sizes))
            raise ValueError(
                f"The agents of a world need equal spaces, but those of {self._env.name} differ: "
                f"{each}. Pass `pad=True` to give them all the largest."
            )

    @property
    def _env(self) -> Any:
        return _make(self._task, self._options) if isinstance(self._task, str) else self._task

    @property
    def agents(self) -> tuple[str, ...]:
        """JaxMARL's names of the agents."""
        return tuple(map(str, self._env.agents))

    @property
    def num_agents(self) -> int:
        return len(self._env.agents)

    @property
    def observation_space(self) -> Space:
        obs = _obs_shapes(self._env, default_float())

        def box(x: Tree) -> Box:
            own = jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
            return unbounded_box(own, "HWC" if own.ndim == 3 else None)

        return jax.tree.map(box, obs)

    @property
    def action_space(self) -> Space:
        return _largest(_action_spaces(self._env))

    @property
    def costly_reset(self) -> bool:
        return "MPE" not in self._env.name

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        return _reset(self._env, as_key(key))

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        action = conform(action, zeros(self.action_space), "action", (self.num_agents,))
        return _step(self._env, state, action, as_key(key))


def _import() -> Any:
    with contextlib.redirect_stdout(io.StringIO()):  # It reports on its own optional imports.
        return import_extra("jaxmarl", "jaxmarl", "`rl.JaxMARLEnv`")


def _check_task(task: object) -> None:
    jaxmarl = _import()
    if isinstance(task, str) and task not in (known := jaxmarl.registered_envs):
        raise ValueError(f"JaxMARL has no environment {task!r}. {suggest(task, known)}")
    if not isinstance(task, str | jaxmarl.environments.MultiAgentEnv):
        raise TypeError(
            f"`name` must be a name or a JaxMARL `MultiAgentEnv` without wrappers, got "
            f"{describe(task)}."
        )


@functools.cache
def _make(name: str, options: Options) -> MultiAgentEnv:
    defaults = {"auto_reset": False} if name.startswith(_ON_BRAX) else {}
    with constructing(name, options):
        env = _import().make(name, **defaults | dict(options))
    if name.startswith("MPE"):  # These take any keyword, and look up the ones that they know.
        codes = [
            vars(x)["__init__"].__code__ for x in type(env).mro()[:-1] if "__init__" in vars(x)
        ]
        known = {word for code in codes for word in (*code.co_varnames, *code.co_consts)}
        if unknown := sorted(dict(options).keys() - known):
            raise TypeError(f"{name} would ignore the options {unknown}: leave them out.")
    return env


def _convert(space: Any) -> Space:
    if "num_categories" in vars(space):
        return tuple(map(Discrete, np.asarray(space.num_categories)))
    if "low" in vars(space):
        return Box(np.asarray(space.low), np.asarray(space.high), space.shape, default_float())
    return Discrete(space.n)


@functools.cache
def _action_spaces(env: Any) -> list[Space]:
    with jax.core.eval_context():
        return [_convert(env.action_space(agent)) for agent in env.agents]


def _largest(spaces: list[Space]) -> Space:
    if all(isinstance(space, Discrete) for space in spaces):
        return max(spaces, key=lambda space: space.n)
    if all(isinstance(space, Box) and len(space.shape) == 1 for space in spaces):
        spaces = sorted(spaces, key=lambda space: space.shape, reverse=True)
        starts = [Box(spaces[0].low[: x.shape[0]], spaces[0].high[: x.shape[0]]) for x in spaces]
        if all(eqx.tree_equal(*map(jax.tree.leaves, pair)) for pair in zip(starts, spaces)):
            return spaces[0]
    if not eqx.tree_equal(*spaces):
        raise ValueError(
            "The agents of a world need equal spaces, and these actions differ in kind or in their "
            f"bounds, which padding cannot mend: {spaces}."
        )
    return spaces[0]


@functools.cache
def _sizes(env: Any) -> list[str]:
    """A description of each agent's observation and action."""
    with lenient():
        obs = jax.eval_shape(lambda key: _of_agents(env, env.reset(key)[0]), jr.key(0))
    _largest(spaces := _action_spaces(env))
    seen = [[x.shape for x in jax.tree.leaves(own)] for own in obs]
    parts = [jax.tree.leaves(space, is_leaf_space) for space in spaces]
    taken = [[getattr(x, "n", x.shape) for x in own] for own in parts]
    return [f"sees {a} and acts in {b}" for a, b in zip(seen, taken)]


@functools.cache
def _obs_shapes(env: MultiAgentEnv, precision: np.dtype) -> Obs:
    return jax.eval_shape(functools.partial(_reset, env), jr.key(0))[1]


def _of_agents(env: Any, values: Tree) -> list[Tree]:
    try:
        return [values[agent] for agent in env.agents]
    except KeyError as error:
        raise ValueError(
            f"JaxMARL's {env.name} does not give a value for each agent, as its interface asks: it "
            f"gave {describe(values)}."
        ) from error


def _stack(*arrays: Array) -> Array:
    """Stacks the agents' arrays, filling the smaller ones up with zeros."""
    shape = np.max([x.shape for x in arrays], 0).astype(int)
    pad = [[(0, n - own) for n, own in zip(shape, x.shape)] for x in arrays]
    return jnp.stack([jnp.pad(x, widths) if widths else x for x, widths in zip(arrays, pad)])


def _legal(env: Any, state: State) -> Array | None:
    spaces = _action_spaces(env)
    if not isinstance(spaces[0], Discrete):
        return None
    with contextlib.suppress(NotImplementedError):
        available = getattr(env, "get_legal_moves", env.get_avail_actions)(state)
        return _stack(*(jnp.asarray(x, bool) for x in _of_agents(env, available)))
    is_padded = len({space.n for space in spaces}) > 1
    return _stack(*(jnp.ones(space.n, bool) for space in spaces)) if is_padded else None


def _as_obs(env: Any, obs: Tree, state: State) -> Obs:
    obs, legal = jax.tree.map(_stack, *as_features(_of_agents(env, obs))), _legal(env, state)
    return obs if legal is None else Masked(obs, legal)


def _is_time_up(env: Any, state: State, info: Tree) -> Flag:
    if "truncation" in info:  # The tasks on brax.
        return info["truncation"] != 0
    steps = getattr(getattr(state, "state", state), "step", None)  # SMAX's enemies nest the state.
    if (limit := getattr(env, "max_steps", None)) is not None and steps is not None:
        return steps >= limit
    return jnp.array(getattr(env, "num_outer_steps", None) is not None)  # They end no other way.


def _stack_by_agent(env: Any, info: Tree) -> Tree:
    """Turns each dict with an entry for every agent into an array."""
    if not isinstance(info, Mapping):
        return info
    if info.keys() == set(env.agents):
        return jax.tree.map(lambda *xs: jnp.stack(xs), *_of_agents(env, info))
    return {name: _stack_by_agent(env, x) for name, x in info.items()}


# These are jitted to cache their traces.
@jax.jit(static_argnums=0)
def _reset(env: Any, key: Key) -> tuple[State, Obs]:
    with lenient():
        obs, state = env.reset(key)
        return as_arrays(state), _as_obs(env, obs, state)


@jax.jit(static_argnums=0)
def _step(env: Any, state: State, action: Action, key: Key) -> tuple[State, Step]:
    def own(i: int, space: Space) -> Array:
        row = jnp.stack([x[i] for x in action]) if isinstance(space, Sequence) else action[i]
        return row[: space.shape[0]] if isinstance(space, Box) and space.shape else row

    actions = {
        agent: own(i, x) for i, (agent, x) in enumerate(zip(env.agents, _action_spaces(env)))
    }
    with lenient():
        obs, new, rewards, dones, info = env.step_env(key, state, actions)
        reward = jnp.stack([jnp.asarray(x, default_float()) for x in _of_agents(env, rewards)])
        done, is_time_up = jnp.asarray(dones["__all__"], bool), _is_time_up(env, new, info)
        info = numbers_in(_stack_by_agent(env, info), (len(env.agents),), leaving={"discount"})
        step = Step(_as_obs(env, obs, new), reward, done & ~is_time_up, done & is_time_up, info)
    return with_dtypes_of(state, new), step
