"""The parts that all presets share."""

from typing import Any, TypeAlias, final

from ..agents._base import AbstractAgent
from ..agents._normalized import Normalized
from ..buffers._prioritized import PrioritizedReplayBuffer
from ..buffers._uniform import ReplayBuffer
from ..core._arguments import as_count
from ..core._env import check_is_env
from ..core._rollout import example_transition
from ..core._types import Count
from ..envs._gymnasium import GymnasiumEnv, adapt
from ..runs._gymnasium_run import GymnasiumRun
from ..runs._off_policy import OffPolicyRun
from ..runs._on_policy import OnPolicyRun

Run: TypeAlias = OffPolicyRun | GymnasiumRun


@final
class Default(int):
    """A number that the caller did not choose, and that a Gymnasium environment may overrule."""


def as_env(env: Any) -> Any:
    env = adapt(env)
    if not isinstance(env, GymnasiumEnv):
        check_is_env(env)
    return env


def assemble(
    agent: AbstractAgent,
    env: Any,
    *,
    normalize: bool | str,
    prioritized: bool,
    capacity: Count,
    num_envs: Count,
    **run_arguments: Any,
) -> Run:
    """A run of either kind. A Gymnasium environment brings its own number of environments."""
    agent, on_host = _normalized(agent, env, normalize), isinstance(env, GymnasiumEnv)
    if (
        on_host
        and not isinstance(num_envs, Default)
        and as_count(num_envs, "num_envs") != env.num_envs
    ):
        raise ValueError(
            f"`num_envs` is {num_envs}, but the Gymnasium environment brings {env.num_envs}. Leave "
            f"it out here, and use `rl.GymnasiumEnv(name, num_envs={num_envs})`."
        )
    kind = PrioritizedReplayBuffer if prioritized else ReplayBuffer
    buffer = kind(
        example_transition(env, agent), capacity, num_envs=env.num_envs if on_host else num_envs
    )
    return (GymnasiumRun if on_host else OffPolicyRun)(agent, env, buffer, **run_arguments)


def assemble_on_policy(
    agent: AbstractAgent, env: Any, *, normalize: bool | str, **run_arguments: Any
) -> OnPolicyRun:
    return OnPolicyRun(_normalized(agent, env, normalize), env, **run_arguments)


def _normalized(agent: AbstractAgent, env: Any, normalize: bool | str) -> AbstractAgent:
    parts = normalize if isinstance(normalize, str) else None
    return Normalized(agent, env.observation_space, parts=parts) if normalize else agent
