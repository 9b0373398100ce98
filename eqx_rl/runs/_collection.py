"""`rollout` over the several environments of a run."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array

from ..core._data import Transition
from ..core._env import AbstractEnv, agent_axes, check_is_env, checked_reset
from ..core._policy import AbstractPolicy
from ..core._random import split
from ..core._rollout import Carry, begin, rollout, track_returns
from ..core._types import Key, default_float


def world_shape(env: Any) -> tuple[int, ...]:
    """`(agents,)` for an environment that several agents share, and otherwise `()`."""
    check_is_env(env)
    return agent_axes(env, eqx.filter_eval_shape(checked_reset, env, jr.key(0))[1])


@eqx.filter_jit
def begin_all(
    policy: AbstractPolicy, env: AbstractEnv, num_envs: int, key: Key
) -> tuple[Carry, Array]:
    """The first carries, and the returns so far."""

    def one(key: Key) -> tuple[Carry, Array]:
        carry = begin(policy, env, key)
        return carry, jnp.zeros(agent_axes(env, carry.obs), default_float())

    return jax.vmap(one)(split(key, num_envs))


def collect(
    policy: AbstractPolicy, env: AbstractEnv, carries: Carry, steps: int, key: Key
) -> tuple[Transition, Carry]:
    """Transitions `[steps, envs]`, and the new carries."""

    def one(carry: Carry, key: Key) -> tuple[Transition, Carry]:
        return rollout(policy, env, carry, steps=steps, key=key)

    num_envs = len(jax.tree.leaves(carries)[0])
    return jax.vmap(one, out_axes=(1, 0))(carries, split(key, num_envs))


def count_episodes(
    running: Array, error: Array, transitions: Transition
) -> tuple[tuple[Array, Array], Array, Array]:
    """The new returns so far with their errors, how many episodes ended, and their total return."""
    pair, ended = jax.vmap(track_returns, (0, 0, 1))(running, error, transitions)
    episodes = jnp.sum(transitions.terminated | transitions.truncated, dtype=jnp.int32)
    return pair, episodes, ended.sum((0, 1)).mean()
