"""A shared world: its agent axis, its sides, and what a central critic sees of it."""

from collections.abc import Callable, Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from ..support._tree import as_arrays, conform, default_float, describe, is_shaped
from ..support._types import Action, Obs, Tree
from ._data import unmask
from ._env import AbstractEnv, HasSpaces, Spaces, State, check_is_env, checked_reset, traceable
from ._images import layout_of, stacked_box
from ._spaces import Box, Discrete, Space, flatten_space, is_leaf_space, starts_of, zeros

_MAX_ONE_HOT = 32


def has_sides(env: HasSpaces) -> bool:
    env = traceable(env)
    return isinstance(env, AbstractEnv) and env.has_sides


def side_of(agent: object) -> str:
    """The side of an agent of another library: its name without the number."""
    return str(agent).rstrip("0123456789").rstrip("_")


def refuse_sides(env: HasSpaces, user: str) -> None:
    if has_sides(env):
        raise TypeError(
            f"`{user}` is for agents that are all alike, and this world has sides: build that into "
            "the world itself."
        )


def by_side(f: Callable[..., Tree], env: HasSpaces, *values: Tree) -> Tree:
    """`f(spaces, *values)`; in a world with sides, a dict of that for each side's own entries."""
    if not has_sides(env):
        return f(env, *values)
    values = env.observation_space, env.action_space, *values
    for value in values:
        if not isinstance(value, Mapping) or value.keys() != values[0].keys():
            raise ValueError(
                "In a world with sides, the spaces, observations, actions and rewards are dicts "
                f"with the same keys. Got {describe(value)}, beside {describe(values[0])}."
            )
    sides = {name: [x[name] for x in values] for name in sorted(values[0])}
    return {name: f(Spaces(*own[:2]), *own[2:]) for name, own in sides.items()}


def leading_axes(value: Tree, space: Space) -> tuple[int, ...]:
    """`(agents,)` if `value` has one axis more than `space`, and otherwise `()`."""
    shape = jnp.shape(jax.tree.leaves(value)[0])
    if shape and shape[1:] == flatten_space(space)[0][0].shape:
        return shape[:1]
    return ()


def agent_axes(env: HasSpaces, obs: Obs) -> tuple[int, ...]:
    """`(agents,)`, over all sides, if `obs` comes from a shared world, and otherwise `()`."""
    if not has_sides(env):
        return leading_axes(obs, env.observation_space)
    axes = by_side(agent_axes, env, obs)
    if lone := [name for name in axes if not axes[name]]:
        raise ValueError(
            f"`obs[{lone[0]!r}]` needs a leading axis for the agents of that side, also if there "
            "is only one."
        )
    return (sum(own[0] for own in axes.values()),)


def checked_obs(env: HasSpaces, obs: Obs) -> Obs:
    def check(own: HasSpaces, obs: Obs) -> Obs:
        if any(starts_of((own.observation_space, own.action_space))):
            raise ValueError(
                "The `Discrete` spaces of an `rl.AbstractEnv` begin at 0: leave `start` out, and "
                "add it in your `step`."
            )
        return conform(obs, zeros(own.observation_space), "obs", agent_axes(own, obs))

    return by_side(check, env, obs)


def checked_action(env: HasSpaces, obs: Obs, action: Action) -> Action:
    def check(own: HasSpaces, obs: Obs, action: Action) -> Action:
        return conform(action, zeros(own.action_space), "action", agent_axes(own, obs))

    return by_side(check, env, obs, action)


def for_each_agent(env: HasSpaces, obs: Obs, value: Tree, dtype: DTypeLike, name: str) -> Array:
    """A checked `value` with a number for each agent. Sides are joined in the order of names."""

    def check(own: HasSpaces, obs: Obs, value: Tree) -> Array:
        return conform(value, jnp.zeros(agent_axes(own, obs), dtype), name)

    checked = by_side(check, env, obs, value)
    if has_sides(env):
        return jnp.concatenate(list(checked.values()))
    return checked


def active_in(env: AbstractEnv, state: State, obs: Obs) -> Array | None:
    if not env._agents_can_leave:
        return None
    return for_each_agent(env, obs, env.active_agents(state), bool, "active_agents(state)")


def index_space(num_agents: int) -> Space:
    """Of an agent's index. A large team has its bits, since one-hot costs `n` for each agent."""
    if num_agents <= _MAX_ONE_HOT:
        return Discrete(num_agents)
    return Box(False, True, ((num_agents - 1).bit_length(),), bool)


def indices(num_agents: int) -> Array:
    """Each agent's value of `index_space`."""
    index = jnp.arange(num_agents, dtype=jnp.int32)
    space = index_space(num_agents)
    if not isinstance(space, Box):
        return index
    return (index[:, None] >> jnp.arange(space.shape[0], dtype=jnp.int32)[None]) % 2 == 1


def world_axes(env: HasSpaces) -> Tree:
    """`(agents,)` for a shared world, a dict of those if it has sides, and otherwise `()`."""
    env = traceable(env)
    if not isinstance(env, AbstractEnv):
        return ()
    obs = eqx.filter_eval_shape(checked_reset, env, jr.key(0))[1]
    if not _has_unlike_agents(env, obs):
        return by_side(agent_axes, env, obs)
    raise ValueError(
        "The agents of a shared world need equal spaces, and their observations are stacked. This "
        f"one gave {describe(obs)}. For unlike agents, give it `has_sides`, and use `rl.Teams`."
    )


def _has_unlike_agents(env: AbstractEnv, obs: Obs) -> bool:
    """Whether `obs` is a list or dict of arrays that differ in shape, where its space has one."""
    shapes = {x.shape for x in jax.tree.leaves(obs) if is_shaped(x)}
    return is_leaf_space(env.observation_space) and len(shapes) > 1


def check_agent_axes(env: HasSpaces, axes: Tree) -> None:
    """Raises unless an agent with these `axes` plays for all of the agents in `env`."""
    world = world_axes(env)
    if axes == world:
        return
    remedy = "one agent, not a team"
    if isinstance(world, dict):
        remedy = "`rl.Teams`, with a team of that size for each side"
    elif world:
        remedy = f"an `rl.SharedTeam` or an `rl.Team` of {world[0]} agents"
    raise ValueError(
        f"The agent axes must agree, but `agent` has {axes} and the environment's "
        f"observations {world}. This environment takes {remedy}."
    )


def critic_space(env: HasSpaces) -> Space:
    """The space of a central critic's input, for one agent of a shared world.

    It is a dict of the agent's `"index"`, its `"own"` observation, and the `"world"`. That is
    `env.world_state(state)` or, if there is none, the observations of all agents. A world with
    sides gives a dict of such spaces.
    """
    world_env = traceable(env)
    check_is_env(world_env)

    def first(env: AbstractEnv) -> tuple[Tree, Obs]:
        state, obs = checked_reset(env, jr.key(0))
        return _world_state(env, as_arrays(state)), checked_obs(env, obs)

    state, obs = eqx.filter_eval_shape(first, world_env)
    if not agent_axes(env, obs):
        raise ValueError(
            "A central critic is for a world that several agents share, but the observations of "
            "`env` have no agent axis. Use an ordinary critic, as `rl.presets.ppo` does."
        )
    if state is None:
        world = by_side(_stacked_space, env, obs)
    else:
        world = jax.tree.map(_box, state)

    def space(own: HasSpaces, obs: Obs) -> Space:
        index = index_space(*agent_axes(own, obs))
        return {"index": index, "own": unmask(own.observation_space)[0], "world": world}

    return by_side(space, env, obs)


def critic_obs(env: AbstractEnv, state: State, obs: Obs) -> Obs:
    """A value of `critic_space(env)` for each agent."""
    world = _world_state(env, state)
    if world is None:
        world = by_side(_stacked_obs, env, obs)

    def inputs(own: HasSpaces, obs: Obs) -> Obs:
        (n,) = agent_axes(own, obs)
        each = jax.tree.map(lambda x: jnp.broadcast_to(x, (n, *x.shape)), world)
        return {"index": indices(n), "own": unmask(obs)[0], "world": each}

    return by_side(inputs, env, obs)


def _world_state(env: AbstractEnv, state: State) -> Tree:
    return jax.tree.map(lambda x: jnp.asarray(x, default_float()), env.world_state(state))


def _box(x: jax.ShapeDtypeStruct) -> Box:
    return Box(-np.inf, np.inf, x.shape, x.dtype)


def _stacked_space(own: HasSpaces, obs: Obs) -> Space:
    def stacked(part: Box | Discrete) -> Box:
        if isinstance(part, Discrete):
            box = Box(False, True, (part.n,), bool)
        else:
            box = part
        if "T" in layout_of(box):
            raise ValueError(
                "A central critic cannot join observations that are stacks of images already: give "
                "the environment a `world_state(state)`."
            )
        return stacked_box(box, *agent_axes(own, obs))

    return jax.tree.map(stacked, unmask(own.observation_space)[0], is_leaf=is_leaf_space)


def _stacked_obs(own: HasSpaces, obs: Obs) -> Obs:
    def encode(part: Box | Discrete, x: Array) -> Array:
        if isinstance(part, Discrete):
            return jax.nn.one_hot(x, part.n, dtype=bool)
        return x

    space = unmask(own.observation_space)[0]
    return jax.tree.map(encode, space, unmask(obs)[0], is_leaf=is_leaf_space)
