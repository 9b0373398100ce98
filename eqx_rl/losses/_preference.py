"""Teaching an actor which of two choices is the better."""

import jax
import jax.numpy as jnp

from ..support._types import Number, Scalar


def preference_loss(margin: Number, gain: Number) -> Scalar:
    """A logistic loss that prefers a challenger to the actor's own choice, if it gains anything.

    It is `|gain| * log(1 + exp(-sign(gain) * margin))`. Over noisy gains its minimum is at a margin
    with the sign of their mean. Its slope is steepest where the actor is most wrong, so a choice
    that has fallen far behind can return.

    Args:
        margin: The actor's score for the challenger, less that for its own choice.
        gain: How much better the challenger is, as a constant.
    """
    return jnp.abs(gain) * jax.nn.softplus(-jnp.sign(gain) * margin)
