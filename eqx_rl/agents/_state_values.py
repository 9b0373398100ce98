"""What agents with a critic of observations do alike."""

from typing import Any

import jax.numpy as jnp

from ..core._moments import Moments
from ..core._types import Obs, Scalar


def raw_value(critic: Any, obs: Obs) -> Scalar:
    value = critic(obs)
    if jnp.shape(value) != ():
        raise ValueError(
            f"`critic(obs)` must give a scalar, as `rl.ValueNetwork` does, got shape {value.shape}."
        )
    return value


def value_of(critic: Any, scale: Moments, obs: Obs) -> Scalar:
    """The value of `obs`, by a critic that learns returns standardised with `scale`."""
    return scale.restore(raw_value(critic, obs))
