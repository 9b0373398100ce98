"""Choosing the source for an environment, and checking that an agent fits it."""

from typing import Any, TypeAlias, cast

from ..agents._base import AbstractAgent
from ..agents._renumbered import renumbered
from ..backend._random import as_key, split
from ..buffers._base import AbstractBuffer
from ..core._calls import check_single
from ..core._env import (
    AbstractEnv,
    HasSpaces,
    Spaces,
    check_is_env,
)
from ..core._info import check_has_info, info_read_by
from ..core._policy import AbstractPolicy, HeldNoise
from ..core._population import refuse_list
from ..core._rollout import example_info
from ..support._tree import copy
from ..support._types import Key, Tree
from ._jax_source import JaxSource
from ._source import AbstractHostEnv, AbstractSource

Env: TypeAlias = AbstractEnv | AbstractHostEnv | HasSpaces
"""One of our environments, or an object that an `AbstractHostEnv` adapts."""


def adapt(env: Tree) -> Tree:
    """`env` in its adapter if it is an object of another library, and otherwise unchanged."""
    for adapter in AbstractHostEnv.__subclasses__():
        if adapter._accepts(env):
            return cast(Any, adapter)(env)
    return env


def as_env(env: object) -> AbstractEnv | AbstractHostEnv:
    adapted = adapt(env)
    if not isinstance(adapted, AbstractHostEnv):
        check_is_env(adapted)
    return adapted


def as_env_or_spaces(env: object) -> AbstractEnv | AbstractHostEnv | Spaces:
    """An environment, or else the spaces of an object that has those, such as a dataset."""
    env = adapt(env)
    if isinstance(env, AbstractEnv | AbstractHostEnv) or not isinstance(env, HasSpaces):
        return as_env(env)
    for adapter in AbstractHostEnv.__subclasses__():
        env = adapter._recorded_spaces(env)
    return Spaces(env.observation_space, env.action_space)


def as_env_of_data(env: object, data: object) -> AbstractEnv | AbstractHostEnv | Spaces:
    """`as_env_or_spaces`, showing its observations as the recorded steps have them."""
    env = as_env_or_spaces(env)
    if isinstance(env, AbstractHostEnv) and isinstance(data, AbstractBuffer):
        return env._for_data(data)
    return env


def learner_in(agent: object, run: str) -> object:
    """The agent that does the learning. It decides the kind of run that fits."""
    if isinstance(agent, dict):
        raise TypeError(f"`{run}` takes one agent. Put a dict of teams in `rl.Teams`.")
    refuse_list(agent, run)
    if not isinstance(agent, AbstractAgent):
        return agent
    check_single(agent, run)
    return agent.unwrapped


def fitted(agent: Tree, env: object) -> Tree:
    """`agent` with what another library's spaces and wrappers need of it. Most need nothing."""
    if not isinstance(agent, AbstractAgent) or agent.needs.agents:
        return agent
    if isinstance(env, AbstractHostEnv):
        return env._fitted(agent)
    if isinstance(env, Spaces):
        return renumbered(agent, env)
    return agent


def exploring(policy: AbstractPolicy, agent: AbstractAgent) -> AbstractPolicy:
    """`policy` with its noise held as `agent` asks."""
    steps = agent.held_steps()
    if isinstance(steps, int) and steps == 1:
        return policy
    return HeldNoise(policy, steps)


def check_gives_info(agent: AbstractAgent, env: AbstractEnv | AbstractHostEnv) -> None:
    """What a host environment reports shows only once it has been stepped."""
    names = info_read_by(agent)
    if names and isinstance(env, AbstractEnv):
        check_has_info(names, example_info(env) or {})


def start_source(
    agent: AbstractAgent, env: AbstractEnv | AbstractHostEnv, num_envs: int, key: Key
) -> tuple[AbstractSource, Key]:
    """The source of a new run, and that run's key."""
    if isinstance(env, AbstractHostEnv):
        return env._source(), copy(as_key(key))
    key, begin_key = split(key)
    return JaxSource(exploring(agent, agent), env, num_envs, begin_key), key


def check_num_envs(
    env: AbstractEnv | AbstractHostEnv, num_envs: int, name: str = "`num_envs`"
) -> None:
    if isinstance(env, AbstractHostEnv):
        env._check_num_envs(num_envs, name)
