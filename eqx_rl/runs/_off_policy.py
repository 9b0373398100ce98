"""The run of an agent that learns from replay, in a JAX environment."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from ..agents._base import AbstractAgent
from ..buffers._base import AbstractBuffer
from ..core._arguments import as_count, as_period
from ..core._counter import Counter
from ..core._env import AbstractEnv
from ..core._random import split
from ..core._rollout import Carry
from ..core._tree import copy, replace
from ..core._types import SINCE_VERSION_2, Count, Key, Number
from ._collection import begin_all, collect, world_shape
from ._replay_run import AbstractReplayRun, check_parts, resumed
from ._run import AbstractPureRun, Report


@final
class OffPolicyRun(AbstractReplayRun, AbstractPureRun):
    """An agent, its environments and its replay buffer, ready for `train`.

    Each iteration steps all environments `update_period` times, stores the transitions, and makes
    `updates_per_step` updates, each on a fresh batch whose priorities it then refreshes.

    Args:
        agent: An `AbstractReplayAgent` such as `DQN`, or a `Team` of them in a shared world.
        env: An `AbstractEnv`. As many copies are stepped as the buffer has `num_envs`.
        buffer: Built from `example_transition(env, agent)`. It may already hold experience.
            A team has a stack of buffers, one for each agent.
        batch_size: The number of windows in one update.
        warmup_steps: Environment steps made with uniformly random legal actions before the first
            update, rounded up to whole iterations.
        updates_per_step: Updates in each iteration.
        update_period: Steps of all environments in each iteration.
        key: Seeds all of the run's randomness.
    """

    agent: AbstractAgent
    env: AbstractEnv
    buffer: AbstractBuffer
    warmup_steps: Integer[Array, "*members"]
    _carry: Carry
    _returns: Float[Array, "..."]
    _returns_error: Float[Array, "..."] = eqx.field(metadata=SINCE_VERSION_2)
    _key: Key
    _made: Counter
    _asked: Counter
    batch_size: int = eqx.field(static=True)
    updates_per_step: int = eqx.field(static=True)
    update_period: int = eqx.field(static=True)

    def __init__(
        self,
        agent: Any,
        env: Any,
        buffer: Any,
        *,
        batch_size: Count,
        warmup_steps: Number,
        updates_per_step: Count = 1,
        update_period: Count = 1,
        key: Key,
    ):
        check_parts("OffPolicyRun", agent, env, buffer, world_shape(env))
        self.agent, self.env, self.buffer = copy((agent, env, resumed(buffer)))
        self.batch_size = as_count(batch_size, "batch_size")
        self.warmup_steps = as_period(warmup_steps, "warmup_steps", minimum=0)
        self.updates_per_step = as_count(updates_per_step, "updates_per_step")
        self.update_period = as_count(update_period, "update_period")
        self._key, begin_key = split(key)
        self._carry, self._returns = begin_all(agent, env, buffer.num_envs or 1, begin_key)
        self._returns_error = jnp.zeros_like(self._returns)
        self._made, self._asked = Counter(), Counter()

    def _in_lockstep(self) -> bool:
        return np.ptp(self.steps - np.asarray(self.warmup_steps)).item() == 0

    def _step(self, *, lockstep: bool) -> tuple["OffPolicyRun", Report]:
        policy, key = self._behaviour(self.env)
        transitions, carry = collect(policy, self.env, self._carry, self.update_period, key)
        return replace(self, _carry=carry)._absorb(transitions, lockstep)
