"""Temporal-difference learning of action values, for one sample."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Integer, Real

from ..backend._kernels import argmax, total
from ..support._gradients import detach
from ..support._types import Number, Scalar, default_float


def greedy(
    q_values: Real[ArrayLike, " actions"], legal: Bool[ArrayLike, " actions"] | None = None
) -> Integer[Array, ""]:
    """Returns the legal action of the highest value; the first of them in a tie."""
    scores = jnp.asarray(q_values)
    if legal is not None:
        # The floor keeps a legal action of value -inf ahead of the illegal ones.
        floored = jnp.maximum(scores, jnp.finfo(jnp.float32).min)
        scores = jnp.where(legal, floored, -jnp.inf)
    return argmax(scores)


def take_action(values: Real[Array, "actions ..."], action: Integer[Array, ""]) -> Array:
    """`values[action]` as a masked sum, whose gradient needs no scatter."""
    chosen = jax.lax.broadcasted_iota(action.dtype, values.shape, 0) == action
    return total(jnp.where(chosen, values, 0))


def double_q_value(
    online: Real[ArrayLike, " actions"],
    target: Real[ArrayLike, " actions"],
    legal: Bool[ArrayLike, " actions"] | None = None,
) -> Real[Array, ""]:
    """The target network's value of the online network's legal choice (van Hasselt et al., 2016).

    With the target's values in both places, it is the maximum of ordinary Q-learning.
    """
    return take_action(jnp.asarray(target), greedy(online, legal))


def td_target(reward: Number, discount: Number, next_value: ArrayLike) -> Array:
    """`reward + discount * next_value`, as a constant: no gradient flows through it.

    With a discount of 0 the next value is ignored, even if it is not finite.
    """
    return jax.lax.stop_gradient(bootstrapped(reward, discount, next_value))


def bootstrapped(reward: Number, discount: Number, next_value: ArrayLike) -> Array:
    """`td_target` with its gradient, for a loss that detaches it."""
    return jnp.multiply(discount, jnp.where(discount == 0, 0, next_value)) + reward


def td_loss(prediction: Number, target: Number, huber_delta: Number = 1.0) -> Scalar:
    """The Huber loss of one prediction: `error**2 / 2` up to `huber_delta`, then linear.

    No gradient flows into `target`. An infinite `huber_delta` gives half the squared error.
    """
    if jnp.shape(prediction) != () or jnp.shape(target) != ():
        raise ValueError(
            f"`td_loss` takes two scalars, got shapes {jnp.shape(prediction)} and "
            f"{jnp.shape(target)}. Map it over a batch with `jax.vmap`."
        )
    prediction = jnp.asarray(prediction, default_float())
    return huber(prediction - detach(target, beside=prediction), huber_delta)


def huber(error: Array, delta: Number) -> Array:
    """The Huber loss. The gradient of `optax.huber_loss` rounds to 0 when `delta` is large."""
    clipped = jnp.clip(error, -delta, delta)  # pyright: ignore[reportOperatorIssue]
    return clipped * (error - clipped / 2)
