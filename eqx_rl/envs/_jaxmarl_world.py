"""A JaxMARL task's dicts by agent, as arrays with an agent axis."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array

from ..core._data import Masked, Step
from ..core._env import State
from ..core._spaces import Box, Discrete, Space, is_leaf_space
from ..core._world import side_of
from ..support._extras import lenient
from ..support._tree import as_arrays, default_float, describe
from ..support._types import Action, Flag, Key, Obs, Tree
from ._foreign import as_features, channels_last, numbers_in, unbounded_box, with_dtypes_of

Names: TypeAlias = tuple[str, ...]


def sides_of(env: Any, has_sides: bool) -> dict[str, Names]:
    """The agents of each side, which is their name without its number; or all, under `""`."""
    sides = {x: side_of(x) if has_sides else "" for x in env.agents}
    return {y: tuple(x for x in sides if sides[x] == y) for y in sorted(set(sides.values()))}


def in_order(env: Any, has_sides: bool) -> Names:
    return sum(sides_of(env, has_sides).values(), ())


def for_sides(f: Callable[[Names], Tree], env: Any, has_sides: bool) -> Tree:
    results = {side: f(agents) for side, agents in sides_of(env, has_sides).items()}
    return results if has_sides else results[""]


def _convert(space: Any) -> Space:
    if "num_categories" in vars(space):
        return tuple(map(Discrete, np.asarray(space.num_categories)))
    if "low" in vars(space):
        return Box(np.asarray(space.low), np.asarray(space.high), space.shape, default_float())
    return Discrete(space.n)


@functools.cache
def _action_spaces(env: Any, agents: Names) -> list[Space]:
    with jax.core.eval_context():
        return [_convert(env.action_space(agent)) for agent in agents]


def action_space(env: Any, agents: Names) -> Space:
    """The largest of these agents' spaces."""
    spaces = _action_spaces(env, agents)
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
            f"bounds, which padding cannot mend: {spaces}. Pass `sides=True`."
        )
    return spaces[0]


@functools.cache
def _first(env: Any, precision: np.dtype) -> tuple[Tree, State]:
    with lenient():
        return jax.eval_shape(env.reset, jr.key(0))


@functools.cache
def _obs_shapes(env: Any, agents: Names, precision: np.dtype) -> Obs:
    with lenient():
        return jax.eval_shape(functools.partial(_as_obs, env, agents), *_first(env, precision))


def observation_space(env: Any, agents: Names) -> Space:
    def box(x: Tree) -> Box:
        own = jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
        return unbounded_box(own, channels_last(own.shape))

    return jax.tree.map(box, _obs_shapes(env, agents, default_float()))


def sizes(env: Any, agents: Names) -> list[str]:
    """A description of each agent's observation and action."""
    obs = _of_agents(env, agents, _first(env, default_float())[0])
    action_space(env, agents)
    seen = [[x.shape for x in jax.tree.leaves(own)] for own in obs]
    parts = [jax.tree.leaves(space, is_leaf_space) for space in _action_spaces(env, agents)]
    taken = [[getattr(x, "n", x.shape) for x in own] for own in parts]
    return [f"sees {a} and acts in {b}" for a, b in zip(seen, taken)]


def _of_agents(env: Any, agents: Names, values: Tree) -> list[Tree]:
    try:
        return [values[agent] for agent in agents]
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


def _legal(env: Any, agents: Names, state: State) -> Array | None:
    spaces = _action_spaces(env, agents)
    if not isinstance(spaces[0], Discrete):
        return None
    with contextlib.suppress(NotImplementedError):
        available = getattr(env, "get_legal_moves", env.get_avail_actions)(state)
        return _stack(*(jnp.asarray(x, bool) for x in _of_agents(env, agents, available)))
    is_padded = len({space.n for space in spaces}) > 1
    if is_padded:
        return _stack(*(jnp.ones(space.n, bool) for space in spaces))
    return None


def _as_obs(env: Any, agents: Names, obs: Tree, state: State) -> Obs:
    obs = jax.tree.map(_stack, *as_features(_of_agents(env, agents, obs)))
    if (legal := _legal(env, agents, state)) is None:
        return obs
    return Masked(obs, legal)


def _is_decided(env: Any, state: State, rewards: Tree) -> Flag:
    """Whether the task has ended by its own rules, which it can do at its very last step too."""
    if "SMAX" in env.name:
        alive = getattr(state, "state", state).unit_alive
        return ~alive[: env.num_allies].any() | ~alive[env.num_allies :].any()
    if type(env).__name__ == "SwitchRiddle":  # Only an answer, right or wrong, has a reward.
        return rewards[env.agents[0]] != 0
    if type(env).__name__ == "JaxNav":
        return jnp.stack([state.term, state.move_term, state.goal_reached]).any(0).all()
    return jnp.array(False)


def _is_time_up(env: Any, state: State, info: Tree) -> Flag:
    if "truncation" in info:  # The tasks on brax.
        return info["truncation"] != 0
    steps = getattr(getattr(state, "state", state), "step", None)  # SMAX's enemies nest the state.
    if (limit := getattr(env, "max_steps", None)) is not None and steps is not None:
        return steps >= limit
    return jnp.array(getattr(env, "num_outer_steps", None) is not None)  # They end no other way.


def _stack_by_agent(agents: Names, info: Tree) -> Tree:
    """Turns each dict with an entry for every agent into an array."""
    if not isinstance(info, Mapping):
        return info
    if info.keys() == set(agents):
        return jax.tree.map(lambda *xs: jnp.stack(xs), *(info[agent] for agent in agents))
    return {name: _stack_by_agent(agents, x) for name, x in info.items()}


def _own_action(action: Action, i: int, space: Space) -> Array:
    if isinstance(space, Sequence):
        row = jnp.stack([x[i] for x in action])
    else:
        row = action[i]
    if isinstance(space, Box) and space.shape:
        return row[: space.shape[0]]
    return row


# These are jitted to cache their traces.
@jax.jit(static_argnums=(0, 1))
def reset(env: Any, has_sides: bool, key: Key) -> tuple[State, Obs]:
    with lenient():
        obs, state = env.reset(key)
        return as_arrays(state), for_sides(lambda x: _as_obs(env, x, obs, state), env, has_sides)


@jax.jit(static_argnums=(0, 1))
def step(env: Any, has_sides: bool, state: State, action: Action, key: Key) -> tuple[State, Step]:
    actions = {
        agent: _own_action(action[side] if has_sides else action, i, space)
        for side, agents in sides_of(env, has_sides).items()
        for i, (agent, space) in enumerate(zip(agents, _action_spaces(env, agents)))
    }
    with lenient():
        obs, new, rewards, dones, info = env.step_env(key, state, actions)

        def reward(agents: Names) -> Array:
            return jnp.array(_of_agents(env, agents, rewards), default_float())

        done = jnp.asarray(dones["__all__"], bool)
        is_time_up = _is_time_up(env, new, info) & ~_is_decided(env, new, rewards)
        info = _stack_by_agent(in_order(env, has_sides), info)
        return with_dtypes_of(state, new), Step(
            for_sides(lambda x: _as_obs(env, x, obs, new), env, has_sides),
            for_sides(reward, env, has_sides),
            done & ~is_time_up,
            done & is_time_up,
            numbers_in(info, (len(env.agents),), leaving={"discount"}),
        )
