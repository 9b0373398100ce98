"""What a central critic sees."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array

from ..support._tree import as_arrays
from ..support._types import Obs, Tree, default_float
from ._env import AbstractEnv, HasSpaces, State, check_is_env, checked_reset
from ._images import layout_of, stacked_box
from ._spaces import Box, Discrete, Space, is_leaf_space, unmask
from ._world import agent_axes, by_side, checked_obs, index_space, indices


def critic_space(env: AbstractEnv) -> Space:
    """The space of a central critic's input, for one agent of a shared world.

    It is a dict of the agent's `"index"`, its `"own"` observation, and the `"world"`. That is
    `env.world_state(state)` or, if there is none, the observations of all agents. A world with
    sides gives a dict of such spaces.
    """
    check_is_env(env)

    def first(env: AbstractEnv) -> tuple[Tree, Obs]:
        state, obs = checked_reset(env, jr.key(0))
        return _world_state(env, as_arrays(state)), checked_obs(env, obs)

    state, obs = eqx.filter_eval_shape(first, env)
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
