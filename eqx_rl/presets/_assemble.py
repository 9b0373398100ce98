"""The parts that all presets share."""

import dataclasses
from typing import TypeAlias, final

from ..agents._base import AbstractAgent
from ..agents._normalized import Normalized
from ..buffers._prioritized import PrioritizedReplayBuffer
from ..buffers._uniform import ReplayBuffer
from ..core._arguments import as_count
from ..core._env import AbstractEnv
from ..core._rollout import example_transition
from ..core._types import Count, Key, Number, Tree
from ..envs._gymnasium import GymnasiumEnv
from ..runs._off_policy import GymnasiumRun, OffPolicyRun
from ..runs._on_policy import OnPolicyRun
from ..runs._sources import check_num_envs

Run: TypeAlias = OffPolicyRun | GymnasiumRun
_Env: TypeAlias = AbstractEnv | GymnasiumEnv


@final
class Default(int):
    """A number that the caller did not choose, and that a Gymnasium environment may overrule."""


@final
@dataclasses.dataclass(frozen=True)
class Replay:
    """How a preset stores its steps, and how often it learns from them."""

    prioritized: bool
    capacity: Count
    batch_size: Count
    warmup_steps: Number
    updates_per_step: Count
    update_period: Count

    def run(
        self,
        agent: AbstractAgent,
        env: _Env,
        normalize: bool | str,
        num_envs: Count | None,
        key: Key,
    ) -> Run:
        agent, settings = _normalized(agent, env, normalize), dict(vars(self))
        kind = PrioritizedReplayBuffer if settings.pop("prioritized") else ReplayBuffer
        example, capacity = example_transition(env, agent), settings.pop("capacity")
        buffer = kind(example, capacity, num_envs=_num_envs(env, num_envs))
        run = GymnasiumRun if isinstance(env, GymnasiumEnv) else OffPolicyRun
        return run(agent, env, buffer, **settings, key=key)


def on_policy_run(
    agent: AbstractAgent,
    env: _Env,
    normalize: bool | str,
    num_envs: Count,
    horizon: Count,
    key: Key,
) -> OnPolicyRun:
    """With fewer Gymnasium environments, a default `horizon` grows to keep the batch's size."""
    count = _num_envs(env, num_envs)
    if isinstance(horizon, Default) and isinstance(num_envs, Default):
        horizon = horizon * -(-num_envs // int(count))
    agent = _normalized(agent, env, normalize)
    return OnPolicyRun(agent, env, num_envs=count, horizon=horizon, key=key)


def _num_envs(env: _Env, num_envs: Tree) -> Tree:
    if not isinstance(env, GymnasiumEnv):
        return num_envs
    if not isinstance(num_envs, Default):
        check_num_envs(env, as_count(num_envs, "num_envs"))
    return env.num_envs


def _normalized(agent: AbstractAgent, env: _Env, normalize: bool | str) -> AbstractAgent:
    parts = normalize if isinstance(normalize, str) else None
    return Normalized(agent, env.observation_space, parts=parts) if normalize else agent
