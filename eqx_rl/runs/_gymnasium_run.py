"""The run of an agent that learns from replay, in a Gymnasium environment."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from ..agents._base import AbstractAgent
from ..buffers._base import AbstractBuffer
from ..core._arguments import as_count, as_key, as_period
from ..core._counter import Counter
from ..core._tree import copy
from ..core._types import SINCE_VERSION_2, Count, Key, Number, default_float
from ..envs._gymnasium import GymnasiumEnv
from ._replay_run import AbstractReplayRun, check_parts


@final
class GymnasiumRun(AbstractReplayRun):
    """An `OffPolicyRun` whose environment is stepped on the host. It takes the same arguments.

    `env` is a `GymnasiumEnv`, or anything that makes one, with as many environments as the buffer.
    Agent and buffer stay on the device, and are updated in place. There are no populations of it.

    A later `train` goes on with the episodes under way. If anything else has used the environment
    since, `evaluate` included, it ends them as truncated and starts new ones.
    """

    agent: AbstractAgent
    env: GymnasiumEnv
    buffer: AbstractBuffer
    warmup_steps: Integer[Array, ""]
    _returns: Float[Array, " envs"]
    _returns_error: Float[Array, " envs"] = eqx.field(metadata=SINCE_VERSION_2)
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
        self.env = env if isinstance(env, GymnasiumEnv) else GymnasiumEnv(env)
        check_parts("GymnasiumRun", agent, self.env, buffer, ())
        if (buffer.num_envs or 1) != self.env.num_envs:
            raise ValueError(
                f"There are {self.env.num_envs} environments, but the buffer is for "
                f"{buffer.num_envs or 1}: build it with `num_envs=env.num_envs`."
            )
        self.agent, self.buffer, self._key = copy((agent, buffer, as_key(key)))
        self.batch_size = as_count(batch_size, "batch_size")
        self.warmup_steps = as_period(warmup_steps, "warmup_steps", minimum=0)
        self.updates_per_step = as_count(updates_per_step, "updates_per_step")
        self.update_period = as_count(update_period, "update_period")
        self._returns = jnp.zeros(self.env.num_envs, default_float())
        self._returns_error = jnp.zeros_like(self._returns)
        self._made, self._asked = Counter(), Counter()
