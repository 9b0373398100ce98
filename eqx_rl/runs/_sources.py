"""Choosing the source for an environment, and checking that an agent fits it."""

from typing import TypeAlias

import equinox as eqx
import jax.random as jr

from ..agents._base import AbstractAgent
from ..agents._scaled_rewards import check_scaled_envs
from ..core._arguments import as_key
from ..core._env import AbstractEnv, HasSpaces, agent_axes, check_is_env, checked_reset
from ..core._policy import check_single
from ..core._population import refuse_list
from ..core._random import split
from ..core._tracing import known_members
from ..core._tree import copy
from ..core._types import Key
from ..envs._gymnasium import GymnasiumEnv, adapt
from ._host_engine import HostSource
from ._jax_source import JaxSource
from ._run import AbstractSource

Env: TypeAlias = AbstractEnv | GymnasiumEnv | HasSpaces
"""One of our environments, or one of Gymnasium's own objects."""


def as_env(env: object) -> AbstractEnv | GymnasiumEnv:
    adapted = adapt(env)
    if not isinstance(adapted, GymnasiumEnv):
        check_is_env(adapted)
    return adapted


def innermost(agent: object, run: str) -> object:
    """The agent that does the learning, which decides the kind of run that fits."""
    refuse_list(agent, run)
    if not isinstance(agent, AbstractAgent):
        return agent
    check_single(agent, run)
    return agent._innermost


def check_agent(agent: AbstractAgent, env: AbstractEnv | GymnasiumEnv) -> None:
    world = ()
    if isinstance(env, AbstractEnv):
        world = agent_axes(env, eqx.filter_eval_shape(checked_reset, env, jr.key(0))[1])
    if agent._team_shape != world:
        remedy = f"an `rl.Team` of {world[0]} agents" if world else "one agent, not a team"
        raise ValueError(
            f"The agent axes must agree, but `agent` has {agent._team_shape} and the environment's "
            f"observations {world}. This environment takes {remedy}."
        )
    agent.check_spaces(env.observation_space, env.action_space)


def start_source(
    agent: AbstractAgent, env: AbstractEnv | GymnasiumEnv, num_envs: int, key: Key
) -> tuple[AbstractSource, Key]:
    """The source of a new run, and that run's key."""
    check_scaled_envs(agent, num_envs)
    if isinstance(env, GymnasiumEnv):
        env._check_members(known_members())
        return HostSource(num_envs), copy(as_key(key))
    key, begin_key = split(key)
    return JaxSource(agent, env, num_envs, begin_key), key


def check_num_envs(
    env: AbstractEnv | GymnasiumEnv, num_envs: int, name: str = "`num_envs`"
) -> None:
    if isinstance(env, GymnasiumEnv) and num_envs != env.num_envs:
        raise ValueError(
            f"{name} is {num_envs}, but the Gymnasium environment brings {env.num_envs}. Pass "
            f"`num_envs=env.num_envs`, or use `rl.GymnasiumEnv(name, num_envs={num_envs})`."
        )
