"""Experience from environments in JAX: `rollout` over several copies."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core._data import Transition
from ..core._data_axis import spread
from ..core._env import AbstractEnv
from ..core._kernels import materialize
from ..core._policy import AbstractPolicy
from ..core._random import split
from ..core._rollout import Carry, begin, collect_steps, track_returns
from ..core._tree import replace
from ..core._types import Key, default_float
from ..core._world import agent_axes
from ._jax_engine import JaxEngine
from ._run import AbstractSource


@final
class JaxSource(AbstractSource):
    """Each environment's carry, and the return so far of its episode as a compensated sum."""

    _carry: Carry
    _returns: Float[Array, "..."]
    _returns_error: Float[Array, "..."]
    engine = JaxEngine

    def __init__(self, policy: AbstractPolicy, env: AbstractEnv, num_envs: int, key: Key):
        self._carry, self._returns = _begin_all(policy, env, num_envs, key)
        self._returns_error = jnp.zeros_like(self._returns)

    def collect(
        self, policy: AbstractPolicy, env: AbstractEnv, steps: int, key: Key, for_gradients: bool
    ) -> tuple[Transition, "JaxSource"]:
        def one(carry: Carry, key: Key) -> tuple[Transition, Carry]:
            return collect_steps(
                policy, env, carry, steps, key, joined=steps > 1 and not for_gradients
            )

        keys = split(key, len(self._returns))
        transitions, carry = jax.vmap(one, out_axes=(1, 0))(*spread((self._carry, keys)))
        collected = transitions, replace(self, _carry=carry)
        # Arrays that are tied together all get a gradient, and 0 times an infinite slope is NaN.
        return collected if for_gradients else materialize(collected)

    def count_episodes(self, transitions: Transition) -> tuple["JaxSource", Array, Array]:
        track = jax.vmap(track_returns, (0, 0, 1))
        (returns, error), ended = track(self._returns, self._returns_error, transitions)
        episodes = jnp.sum(transitions.terminated | transitions.truncated, dtype=jnp.int32)
        source = replace(self, _returns=returns, _returns_error=error)
        return source, episodes, ended.sum((0, 1)).mean()


@eqx.filter_jit
def _begin_all(
    policy: AbstractPolicy, env: AbstractEnv, num_envs: int, key: Key
) -> tuple[Carry, Array]:
    def one(key: Key) -> tuple[Carry, Array]:
        carry = begin(policy, env, key)
        return carry, jnp.zeros(agent_axes(env, carry.obs), default_float())

    return jax.vmap(one)(split(key, num_envs))
