"""Learned dynamics."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..support._types import Activation, Counts, Key
from ._mlp import MLP


@final
class GaussianMLP(eqx.Module):
    """Predicts a diagonal Gaussian whose log-variance has soft, learned bounds (Chua et al., 2018).

    Without the bounds, the variance can be anything away from the data.
    """

    mlp: MLP
    min_log_variance: Float[Array, "*members size"]
    max_log_variance: Float[Array, "*members size"]

    def __init__(self, inputs: int, outputs: int, hidden: Counts, activation: Activation, key: Key):
        self.mlp = MLP(inputs, 2 * outputs, hidden=hidden, activation=activation, key=key)
        self.min_log_variance = -10 * jnp.ones(outputs)
        self.max_log_variance = 0.5 * jnp.ones(outputs)

    def __call__(self, x: Float[Array, " in_size"]) -> tuple[Array, Array]:
        """The mean and the log-variance."""
        mean, free = jnp.split(self.mlp(x), 2)
        below_max = self.max_log_variance - jax.nn.softplus(self.max_log_variance - free)
        return mean, self.min_log_variance + jax.nn.softplus(below_max - self.min_log_variance)
