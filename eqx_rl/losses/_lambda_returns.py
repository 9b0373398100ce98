"""TD(lambda) returns."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ..backend._kernels import unroll
from ..core._data import Transition
from ..support._tree import default_float
from ..support._types import Number


def lambda_returns(
    transitions: Transition, next_values: ArrayLike, gamma: Number, lambda_: Number
) -> Float[Array, " steps"]:
    """`G = reward + gamma * ((1 - lambda_) * V(next_obs) + lambda_ * G')`, for each step.

    After a truncation and after the last step, `V(next_obs)` stands in for `G'`; after a
    termination both are 0. The generalised advantage estimate (Schulman et al., 2016) is
    `G - V(obs)`. Gradients flow through it.

    Args:
        transitions: Consecutive steps of one environment, with a leading axis `[steps]`.
        next_values: The value of each `next_obs`.
        gamma: The discount of one step.
        lambda_: 0 gives one-step targets, and 1 the discounted return.
    """
    rewards, values = (jnp.asarray(x, default_float()) for x in (transitions.reward, next_values))
    terminated = jnp.asarray(transitions.terminated, bool)
    truncated = jnp.asarray(transitions.truncated, bool)
    shapes = [x.shape for x in (rewards, terminated, truncated, values)]
    if rewards.ndim != 1 or rewards.size == 0 or len(set(shapes)) > 1:
        raise ValueError(
            "`lambda_returns` takes one environment's steps, whose reward, terminated, truncated "
            f"and next values all have shape (steps,), but got {shapes}. Map it with `jax.vmap`."
        )
    values = jnp.where(terminated, 0, values)

    def backup(later: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        reward, value, ends = step
        now = reward + gamma * jnp.where(ends, value, (1 - lambda_) * value + lambda_ * later)
        return now, now

    steps = rewards, values, terminated | truncated
    return jax.lax.scan(backup, values[-1], steps, reverse=True, unroll=unroll())[1]


def check_rollout(transitions: Transition) -> None:
    if jnp.ndim(transitions.reward) != 2:
        raise ValueError(
            "`update` takes transitions with leading axes [steps, envs], but the rewards are "
            f"{jnp.shape(transitions.reward)}. Map `rollout` over keys with `out_axes=(1, 0)`."
        )
