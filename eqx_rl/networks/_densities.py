"""The distributions behind our actors, as functions of a network's outputs."""

import math

import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, Integer

from ..backend._kernels import argmax, total
from ..backend._random import fused
from ..core._weights import detach
from ..support._arguments import as_coefficient
from ..support._tracing import concrete_values
from ..support._types import Key, Number, Scalar

_MAX_LOG_STD = 2.0
_MARGIN = 1e-6


def draw_category(log_probs: Float[Array, " actions"], key: Key) -> Integer[Array, ""]:
    """An index, drawn with these log-probabilities."""
    return argmax(jr.gumbel(fused(key), log_probs.shape, log_probs.dtype) + log_probs)


def of_category(log_probs: Float[Array, " actions"], action: Integer[Array, ""]) -> Scalar:
    return total(jnp.where(jnp.arange(len(log_probs)) == action, log_probs, 0))


def categorical_entropy(log_probs: Float[Array, " actions"]) -> Scalar:
    """The entropy of a distribution with these log-probabilities, which must be finite."""
    return -total(jnp.exp(log_probs) * log_probs)


def gaussian(
    outputs: Float[Array, " outputs"], min_std: float, gain: float = 1.0
) -> tuple[Array, Array]:
    """The mean and the deviation, from the means and then the deviations' logarithms / `gain`."""
    mean, log_std = jnp.split(outputs, 2)
    return mean, jnp.exp(jnp.clip(gain * log_std, math.log(min_std), _MAX_LOG_STD))


def gaussian_outputs(
    std: Number, min_std: float, size: int, gain: float = 1.0
) -> Float[Array, " outputs"]:
    """The outputs that `gaussian` turns into mean 0 and this deviation."""
    std = as_coefficient(std, "std", high=math.exp(_MAX_LOG_STD))
    if (concrete_values(std) < min_std).any():
        raise ValueError(
            f"`std` is below `min_std`, {min_std:g}: raise the one or lower the other."
        )
    return jnp.repeat(jnp.stack([0, jnp.log(std) / gain]), size)


def draw_gaussian(mean: Array, std: Array, key: Key) -> tuple[Float[Array, " size"], Scalar]:
    """A draw and its log-density."""
    draw = mean + std * jr.normal(fused(key), mean.shape, mean.dtype)
    return draw, _log_density((draw - mean) / std, std)


def assess_gaussian(mean: Array, std: Array, draw: Array) -> tuple[Scalar, Scalar]:
    """The log-density of `draw`, and an estimate of the entropy of its tanh.

    That is the Gaussian's exact entropy, plus the log-slope of tanh at `draw`.
    """
    noise = (draw - mean) / std
    entropy = jnp.sum(jnp.log(std) + math.log(2 * math.pi * math.e) / 2)
    _, log_slope = _tanh(mean + std * detach(noise))
    return _log_density(noise, std), entropy + log_slope


def squash(
    mean: Float[Array, " size"], std: Float[Array, " size"], noise: Float[Array, " size"]
) -> tuple[Float[Array, " size"], Scalar]:
    """`tanh(mean + std * noise)` and its log-density, from the values before the tanh."""
    unit, log_slope = _tanh(mean + std * noise)
    return unit, _log_density(noise, std) - log_slope


def of_squashed(mean: Array, std: Array, unit: Float[Array, " size"]) -> Scalar:
    """The log-density of `unit`. At a bound it would be infinite, so it is taken just inside."""
    limit = 1 - _MARGIN
    return squash(mean, std, (jnp.arctanh(jnp.clip(unit, -limit, limit)) - mean) / std)[1]


def _tanh(draw: Array) -> tuple[Array, Scalar]:
    """`tanh(draw)`, and the sum of `log(1 - tanh(draw)**2)` in a form that cannot overflow."""
    return jnp.tanh(draw), jnp.sum(2 * (math.log(2) - draw - jax.nn.softplus(-2 * draw)))


def _log_density(noise: Array, std: Array) -> Scalar:
    return jnp.sum(jax.scipy.stats.norm.logpdf(noise) - jnp.log(std))
