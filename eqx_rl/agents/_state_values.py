"""Calling a critic of observations."""

import jax.numpy as jnp

from ..core._calls import call
from ..core._sums import Moments
from ..core._types import Key, Obs, Scalar, Tree


def raw_value(critic: Tree, obs: Obs, key: Key | None = None) -> Scalar:
    value = call(critic, obs, key=key)
    if jnp.shape(value) != ():
        raise ValueError(
            f"`critic(obs)` must give a scalar, as `rl.ValueNetwork` does, got shape {value.shape}."
        )
    return value


def value_of(critic: Tree, scale: Moments, obs: Obs) -> Scalar:
    """The value of `obs`, by a critic that learns returns standardised with `scale`."""
    return scale.restore(raw_value(critic, obs))
