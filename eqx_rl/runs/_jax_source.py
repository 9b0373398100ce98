"""Experience from environments in JAX: `rollout` over several copies."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from ..backend._data_axis import spread
from ..backend._kernels import materialize
from ..backend._random import split
from ..core._data import Transition
from ..core._env import AbstractEnv
from ..core._policy import AbstractPolicy, HeldMemory, HeldNoise, Memory
from ..core._rollout import Carry, begin, collect_steps, track_returns
from ..core._world import agent_axes
from ..support._eager import full
from ..support._tree import default_float, replace
from ..support._types import Key, Scalar
from ._source import AbstractSource
from ._totals import Ended


@final
class JaxSource(AbstractSource):
    """Each environment's carry, and the return so far of its episode as a compensated sum.

    Attributes:
        _step_numbers: Which step of its episode each makes next, from 1; or 0 if that is unknown.
    """

    _carry: Carry
    _returns: Float[Array, "..."]
    _returns_error: Float[Array, "..."]
    _step_numbers: Int32[Array, "*members envs"]

    def __init__(self, policy: AbstractPolicy, env: AbstractEnv, num_envs: int, key: Key):
        self._carry, self._returns = _begin_all(policy, env, num_envs, key)
        self._returns_error = full(self._returns.shape, 0, self._returns.dtype)
        self._step_numbers = full((num_envs,), 1, np.int32)

    @property
    def num_envs(self) -> int:
        return self._step_numbers.shape[-1]

    def collect(
        self, policy: AbstractPolicy, env: AbstractEnv, steps: int, key: Key, for_gradients: bool
    ) -> tuple[Transition, "JaxSource"]:
        policy = _for_memory(policy, self._carry.memory)

        def one(carry: Carry, key: Key) -> tuple[Transition, Carry]:
            return collect_steps(
                policy, env, carry, steps, key, joined=steps > 1 and not for_gradients
            )

        keys = split(key, len(self._returns))
        transitions, carry = jax.vmap(one, out_axes=(1, 0))(*spread((self._carry, keys)))
        collected = transitions, replace(self, _carry=carry)
        # Arrays that are tied together all get a gradient, and 0 times an infinite slope is NaN.
        return collected if for_gradients else materialize(collected)

    def count_episodes(self, transitions: Transition) -> tuple["JaxSource", Ended]:
        track = jax.vmap(track_returns, (0, 0, 1))
        (returns, error), ended = track(self._returns, self._returns_error, transitions)
        done = transitions.terminated | transitions.truncated
        step_numbers, total_length = _count_steps(self._step_numbers, done)
        source = replace(self, _returns=returns, _returns_error=error, _step_numbers=step_numbers)
        episodes = jnp.sum(done, dtype=jnp.int32)
        return source, Ended(episodes, ended.sum((0, 1)).mean(), total_length)


def _for_memory(policy: AbstractPolicy, memory: Memory) -> AbstractPolicy:
    """The run may have been built for another agent, which held its noise or did not."""
    is_held = isinstance(policy, HeldNoise)
    if is_held == isinstance(memory, HeldMemory):
        return policy
    if not is_held:
        return HeldNoise(policy, 1)
    raise ValueError(
        "This run was built for an agent with `hold_noise=1`, and has no room for held noise. Give "
        "the new agent `hold_noise=1` too, or build a new run around it."
    )


def _count_steps(
    step_numbers: Int32[Array, " envs"], done: Bool[Array, "steps envs"]
) -> tuple[Int32[Array, " envs"], Scalar]:
    """The step numbers after a rollout, and the total length of the episodes that ended in it."""
    steps = len(done)
    # An environment's ended episodes fill all the time up to its last end, so no scan is needed.
    last_end = jnp.where(done, jnp.arange(1, steps + 1, dtype=jnp.int32)[:, None], 0).max(0)
    has_ended = last_end > 0
    is_known = step_numbers > 0
    lengths = jnp.where(is_known, (step_numbers - 1 + last_end).astype(default_float()), jnp.nan)
    going_on = jnp.where(is_known, step_numbers + steps, 0)
    step_numbers = jnp.where(has_ended, steps - last_end + 1, going_on)
    return step_numbers, jnp.where(has_ended, lengths, 0).sum()


@eqx.filter_jit
def _begin_all(
    policy: AbstractPolicy, env: AbstractEnv, num_envs: int, key: Key
) -> tuple[Carry, Array]:
    def one(key: Key) -> tuple[Carry, Array]:
        carry = begin(policy, env, key)
        return carry, jnp.zeros(agent_axes(env, carry.obs), default_float())

    return jax.vmap(one)(split(key, num_envs))
