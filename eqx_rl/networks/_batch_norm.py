"""Batch normalisation."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core._calls import BATCH_AXIS
from ..core._weights import RunningStatistics
from ..support._arguments import as_coefficient, as_constant, as_count
from ..support._types import Count, Key, Number


@final
class BatchNorm(eqx.Module):
    """Batch normalisation (Ioffe and Szegedy, 2015) of a sample's last axis. It needs no state.

    In the network that an agent's loss is training, it normalises by the batch, and the update
    moves `statistics.mean` and `statistics.variance` towards the batch's. Everywhere else, as in
    acting and in target networks, it normalises by those and changes nothing.

    Args:
        size: The length of the last axis. Other axes, such as an image's, count as more samples.
        momentum: The share of the running statistics that each gradient step keeps.
        eps: Added to the variance.

    Example:
        ```python
        layers = [eqx.nn.Linear(4, 32, key=key), rl.BatchNorm(32), eqx.nn.Lambda(jax.nn.relu)]
        critic = rl.ValueNetwork(env.observation_space, body=eqx.nn.Sequential(layers), key=key)
        ```
    """

    weight: Float[Array, "*members size"]
    bias: Float[Array, "*members size"]
    statistics: RunningStatistics
    size: int = eqx.field(static=True)
    eps: float = eqx.field(static=True)

    def __init__(self, size: Count, *, momentum: Number = 0.99, eps: Number = 1e-3):
        self.size = n = as_count(size, "size")
        self.weight = jnp.ones(n)
        self.bias = jnp.zeros(n)
        momentum = as_coefficient(momentum, "momentum", high=1.0)
        self.statistics = RunningStatistics(jnp.zeros(n), jnp.ones(n), jnp.zeros(()), momentum)
        self.eps = as_constant(eps, "eps", 1e-30, 1e30)

    def __call__(self, x: Array, *, key: Key | None = None) -> Float[Array, "... size"]:
        if x.shape[-1:] != (self.size,):
            raise ValueError(f"`BatchNorm({self.size})` needs that last axis, got shape {x.shape}.")
        if not self.statistics.training or not _is_in_a_batch():
            stored = self.statistics.stored()
            return self._normalize(x, stored.mean, stored.variance)
        rows = x.reshape(-1, self.size).astype(self.statistics.mean.dtype)
        mean = jax.lax.pmean(rows.mean(0), BATCH_AXIS)
        variance = jax.lax.pmean(((rows - mean[None]) ** 2).mean(0), BATCH_AXIS)
        return self.statistics.record(self._normalize(x, mean, variance), mean, variance)

    def _normalize(self, x: Array, mean: Array, variance: Array) -> Array:
        with jax.numpy_rank_promotion("allow"):
            y = (x - mean) * (self.weight * jax.lax.rsqrt(variance + self.eps)) + self.bias
        return y.astype(jnp.result_type(x, self.weight))


def _is_in_a_batch() -> bool:
    try:
        return jax.lax.axis_size(BATCH_AXIS) > 1
    except NameError:
        return False
