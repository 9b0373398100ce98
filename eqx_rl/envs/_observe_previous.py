"""Showing an agent its previous action and reward."""

from typing import final

import jax
import jax.numpy as jnp
import numpy as np

from ..core._data import Step, remask, unmask
from ..core._env import AbstractEnv, State, checked_reset, checked_step
from ..core._spaces import Box, Discrete, Space, is_leaf_space, zeros
from ..core._world import agent_axes
from ..support._tree import conform, default_float, replace
from ..support._types import Action, Key, Obs, Tree
from ._wrapper import AbstractWrapper


@final
class ObservePrevious(AbstractWrapper):
    """Shows `{"obs", "action", "reward"}`: the observation, and the step that led to it.

    With these, an agent with a memory can tell what it has tried and what that paid. An episode
    begins with a reward of 0, and the action nearest to 0. A mask of legal actions stays outside
    the dict. `GymnasiumEnv` does the same with `observe_previous=True`.

    Example:
        ```python
        run = rl.presets.ppo(rl.ObservePrevious(env), recurrent=True, key=key)
        ```
    """

    def __init__(self, env: AbstractEnv):
        self._wrap(env)

    @property
    def observation_space(self) -> Space:
        return space_with_previous(self.env.observation_space, self.env.action_space)

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        state, obs = checked_reset(self.env, key)
        agents = agent_axes(self.env, obs)
        first = first_action(self.action_space), jnp.zeros((), default_float())
        first = jax.tree.map(lambda x: jnp.broadcast_to(x, agents + x.shape), first)
        return state, with_previous(obs, *first)

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        state, step = checked_step(self.env, state, action, key)
        agents = agent_axes(self.env, step.obs)
        action = conform(action, zeros(self.action_space), "action", agents)
        reward = conform(step.reward, jnp.zeros(agents, default_float()), "reward")
        return state, replace(step, obs=with_previous(step.obs, action, reward))


def with_previous(obs: Obs, action: Action, reward: Tree) -> Obs:
    return remask({"obs": unmask(obs)[0], "action": action, "reward": reward}, obs)


def space_with_previous(observation_space: Space, action_space: Space) -> Space:
    def as_no_image(part: Box | Discrete) -> Box | Discrete:
        if isinstance(part, Box):
            return replace(part, layout="flat")
        return part

    actions = jax.tree.map(as_no_image, action_space, is_leaf=is_leaf_space)
    return with_previous(observation_space, actions, Box(-np.inf, np.inf, (), default_float()))


def first_action(action_space: Space) -> Action:
    def nearest(part: Box | Discrete) -> Tree:
        zero = zeros(part)
        if isinstance(part, Discrete):
            return zero
        return jnp.clip(zero, part.low, part.high)

    return jax.tree.map(nearest, action_space, is_leaf=is_leaf_space)
