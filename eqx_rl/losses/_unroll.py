"""The targets of a model that is unrolled along recorded actions."""

from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..core._data import Transition
from ..core._tree import replace
from ..core._types import Flag, Number, Obs, Scalar
from ._n_step import n_step
from ._td import td_target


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
    """The targets of all but the last `n_steps` positions of one window.

    A return ends on the stored value of the step that follows its last. Where none follows, at a
    truncation or the write head, or if `fresh`, it ends on `fresh_value` of the true successor.
    """
    positions = len(mask) - n_steps
    done = window.terminated | window.truncated
    real = mask & _never_before(done)
    absorbed = ~_never_before(real & window.terminated)
    followed = ~done[:-1] & mask[1:] & jnp.logical_not(fresh)
    steps = jax.tree.map(lambda x: x[:-1], window)
    steps = replace(steps, next_obs=(steps.next_obs, followed, stored_values[1:]))

    def value_from(span: Array) -> Scalar:
        ahead = n_step(jax.tree.map(lambda x: x[span], steps), gamma, mask[span])
        obs, followed, stored = ahead.next_obs
        next_value = jnp.where(followed, stored, fresh_value(obs))
        return td_target(ahead.reward, ahead.discount, next_value)

    values = jax.vmap(value_from)(jnp.arange(positions)[:, None] + jnp.arange(n_steps)[None])
    real, absorbed, rewards = real[:positions], absorbed[:positions], window.reward[:positions]
    return UnrollTargets(
        jnp.where(real, values, 0), jnp.where(real, rewards, 0), real, real | absorbed
    )


def _never_before(flags: Array) -> Array:
    return jnp.cumsum(flags) == flags
