"""The parts that all presets share."""

from typing import Any, TypeAlias

from ..agents._base import AbstractAgent
from ..agents._normalized import Normalized
from ..buffers._prioritized import PrioritizedReplayBuffer
from ..buffers._uniform import ReplayBuffer
from ..core._env import check_is_env
from ..core._rollout import example_transition
from ..core._types import Count
from ..envs._gymnasium import GymnasiumEnv, adapt
from ..training._gymnasium_run import GymnasiumRun
from ..training._off_policy import OffPolicyRun
from ..training._on_policy import OnPolicyRun

Run: TypeAlias = OffPolicyRun | GymnasiumRun


def as_env(env: Any) -> Any:
    env = adapt(env)
    if not isinstance(env, GymnasiumEnv):
        check_is_env(env)
    return env


def assemble(
    agent: AbstractAgent,
    env: Any,
    *,
    normalize: bool,
    prioritized: bool,
    capacity: Count,
    num_envs: Count,
    **run_arguments: Any,
) -> Run:
    """A run of either kind. A Gymnasium environment brings its own number of environments."""
    if normalize:
        agent = Normalized(agent, env.observation_space)
    on_host = isinstance(env, GymnasiumEnv)
    kind = PrioritizedReplayBuffer if prioritized else ReplayBuffer
    buffer = kind(
        example_transition(env, agent), capacity, num_envs=env.num_envs if on_host else num_envs
    )
    return (GymnasiumRun if on_host else OffPolicyRun)(agent, env, buffer, **run_arguments)


def assemble_on_policy(
    agent: AbstractAgent, env: Any, *, normalize: bool, **run_arguments: Any
) -> OnPolicyRun:
    agent = Normalized(agent, env.observation_space) if normalize else agent
    return OnPolicyRun(agent, env, **run_arguments)
