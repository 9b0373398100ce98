"""The targets of a model that is unrolled along recorded actions."""

from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..core._data import Transition
from ..support._tree import replace
from ..support._types import Flag, Number, Obs, Scalar
from ._td import bootstrapped, n_step


@final
class UnrollTargets(eqx.Module):
    """Targets for each position `k`, the state reached after `k` of a window's actions.

    Attributes:
        value: The n-step return from there; 0 after a termination.
        reward: That of the step taken there; 0 after a termination.
        real: Whether the window's step `k` was taken there, in the episode of its first step.
        known: Whether `value` and `reward` are targets: `real`, or after a termination.
    """

    value: Float[Array, "*batch positions"]
    reward: Float[Array, "*batch positions"]
    real: Bool[Array, "*batch positions"]
    known: Bool[Array, "*batch positions"]


def unroll_targets(
    window: Transition,
    mask: Bool[Array, " window"],
    stored_values: Float[Array, " window"],
    fresh_value: Callable[[Obs], Scalar],
    *,
    fresh: Flag | bool,
    gamma: Number,
    n_steps: int,
) -> UnrollTargets:
    """Computes the targets of all but the last `n_steps` positions of one window.

    A return bootstraps from the stored value of the next step. If there is none (at a truncation or
    the buffer's newest step), or if `fresh`, it bootstraps from `fresh_value` of the true
    `next_obs`.
    """
    positions = len(mask) - n_steps
    done = window.terminated | window.truncated
    real = in_first_episode(window, mask)
    absorbing = ~_none_earlier(real & window.terminated)
    use_stored = ~done[:-1] & mask[1:] & jnp.logical_not(fresh)
    steps = jax.tree.map(lambda x: x[:-1], window)
    steps = replace(steps, next_obs=(steps.next_obs, use_stored, stored_values[1:]))

    def value_from(span: Array) -> Scalar:
        ahead = n_step(jax.tree.map(lambda x: x[span], steps), gamma, mask[span])
        obs, use_stored, stored = ahead.next_obs
        next_value = jnp.where(use_stored, stored, fresh_value(obs))
        return bootstrapped(ahead.reward, ahead.discount, next_value)

    values = jax.vmap(value_from)(jnp.arange(positions)[:, None] + jnp.arange(n_steps)[None])
    real = real[:positions]
    absorbing = absorbing[:positions]
    rewards = window.reward[:positions]
    values = jnp.where(real, values, 0)
    rewards = jnp.where(real, rewards, 0)
    return UnrollTargets(values, rewards, real, real | absorbing)


def in_first_episode(window: Transition, mask: Bool[Array, " window"]) -> Bool[Array, " window"]:
    """Which steps of one window are stored, and belong to the episode of its first step."""
    return mask & _none_earlier(window.terminated | window.truncated)


def _none_earlier(flags: Array) -> Array:
    return jnp.cumsum(flags) == flags
