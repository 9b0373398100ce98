"""Learned dynamics."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core._arguments import as_count
from ..core._random import split
from ..core._types import Activation, Count, Counts, Key
from ._mlp import MLP


@final
class GaussianMLP(eqx.Module):
    """Predicts a diagonal Gaussian whose log-variance has soft, learned bounds (Chua et al., 2018).

    Without the bounds, the variance can be anything away from the data.
    """

    mlp: MLP
    min_log_variance: Float[Array, "*members size"]
    max_log_variance: Float[Array, "*members size"]

    def __call__(self, x: Float[Array, " in_size"]) -> tuple[Array, Array]:
        """The mean and the log-variance."""
        mean, free = jnp.split(self.mlp(x), 2)
        below_max = self.max_log_variance - jax.nn.softplus(self.max_log_variance - free)
        return mean, self.min_log_variance + jax.nn.softplus(below_max - self.min_log_variance)


def gaussian_ensemble(
    in_size: int,
    out_size: int,
    *,
    num_models: Count,
    hidden: Counts,
    activation: Activation,
    key: Key,
) -> GaussianMLP:
    """A stack of independently initialised models."""

    def make(key: Key) -> GaussianMLP:
        mlp = MLP(in_size, 2 * out_size, hidden=hidden, activation=activation, key=key)
        return GaussianMLP(mlp, -10 * jnp.ones(out_size), 0.5 * jnp.ones(out_size))

    return jax.vmap(make)(split(key, as_count(num_models, "num_models")))
