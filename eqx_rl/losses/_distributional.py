"""Losses between distributions of returns, for one sample."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Real

from ..backend._kernels import fence, on_cpu
from ..core._weights import detach
from ..support._arguments import as_coefficient
from ..support._tree import default_float
from ..support._types import Coefficient, Number, Scalar
from ._td import QSample, ReturnDistribution, huber
from ._two_hot import position_among, two_hot


def categorical_loss(
    logits: Real[ArrayLike, "..."],
    atoms: Real[ArrayLike, "..."],
    target_probs: Real[ArrayLike, "..."],
    target_atoms: Real[ArrayLike, "..."],
) -> Scalar:
    """The KL divergence of a prediction from a target projected onto its atoms.

    Each target atom shares its probability between the two nearest `atoms`, and one outside them
    gives it all to the nearest (Bellemare et al., 2017). No gradient flows into the target.

    Args:
        logits: The predicted distribution, `[atoms]`.
        atoms: Its support, increasing and evenly spaced.
        target_probs: The target distribution.
        target_atoms: Its support: `td_target(reward, discount, atoms)`.
    """
    logits, atoms = _vectors("categorical_loss", logits, atoms)
    target_probs, target_atoms = _vectors("categorical_loss", target_probs, target_atoms)
    target = detach(_project(target_probs, target_atoms, atoms), beside=logits)
    log_target = jnp.log(jnp.where(target > 0, target, 1))  # `xlogy` has no finite slope at 0.
    return jnp.sum(target * (log_target - jax.nn.log_softmax(logits)))


def _project(probs: Array, points: Array, atoms: Array) -> Array:
    if on_cpu():
        position = fence(position_among(points, atoms))
        below = position.astype(jnp.int32)
        above = probs * (position - below.astype(position.dtype))
        sums = jnp.zeros(len(atoms), probs.dtype).at[below].add(probs - above, mode="clip")
        return sums.at[below + 1].add(above, mode="clip")
    # A dense sum depends neither on the order of a parallel scatter nor on a product's precision.
    return (probs[:, None] * jax.vmap(two_hot, (0, None))(points, atoms)).sum(0)


def quantile_loss(
    quantiles: Real[ArrayLike, "..."], targets: Real[ArrayLike, "..."], huber_delta: Number = 1.0
) -> Scalar:
    """The quantile Huber loss (Dabney et al., 2018): a sum over quantiles of a mean over targets.

    Quantile `i` of `n` is at the level `(i + 0.5) / n`. The Huber loss is divided by its delta, so
    a delta of 0 gives plain quantile regression. No gradient flows into `targets`.
    """
    quantiles, targets = _vectors("quantile_loss", quantiles, targets, same_length=False)
    levels = (jnp.arange(len(quantiles), dtype=quantiles.dtype)[:, None] + 0.5) / len(quantiles)
    errors = detach(targets, beside=quantiles)[None, :] - quantiles[:, None]
    delta = jnp.maximum(huber_delta, 1e-12)
    return (jnp.where(errors < 0, 1 - levels, levels) * huber(errors, delta)).mean(1).sum() / delta


def _vectors(name: str, a: ArrayLike, b: ArrayLike, same_length: bool = True) -> tuple[Array, ...]:
    a = jnp.asarray(a, default_float())
    b = jnp.asarray(b, default_float())
    if a.ndim != 1 or b.ndim != 1 or (same_length and a.shape != b.shape):
        raise ValueError(
            f"`{name}` takes the vectors of one sample, got shapes {a.shape} and {b.shape}. "
            "Map it over a batch with `jax.vmap`."
        )
    return a, b


@final
class QuantileLoss(eqx.Module):
    """`quantile_loss` of the action taken.

    Args:
        huber_delta: Errors below it are smoothed; 0 gives plain quantile regression.
    """

    huber_delta: Coefficient

    def __init__(self, huber_delta: Number = 1.0):
        self.huber_delta = as_coefficient(huber_delta, "huber_delta", high=1e30)

    def __call__(self, sample: QSample, target: Float[Array, " quantiles"]) -> Scalar:
        return quantile_loss(sample.value, target, self.huber_delta)


@final
class CategoricalLoss(eqx.Module):
    """`categorical_loss` of the action taken."""

    def __call__(self, sample: QSample, target: ReturnDistribution) -> Scalar:
        assert sample.atoms is not None
        return categorical_loss(sample.value, sample.atoms, target.probs, target.returns)
