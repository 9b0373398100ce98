"""The losses of an encoder that learns by predicting the next steps."""

from collections.abc import Callable
from typing import TypeAlias, final

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from ..core._data import Transition
from ..support._arguments import as_coefficient
from ..support._types import Coefficient, Number, Scalar
from ._td import Loss, Metrics
from ._two_hot import symlog_loss
from ._unroll import in_first_episode


@final
class PredictionBatch(eqx.Module):
    """Windows of steps, and what an encoder predicted from their first states and their actions.

    Attributes:
        steps: The transitions. They run on across the ends of episodes.
        mask: False where a window passes the newest step.
        weights: The windows' importance weights.
        codes: The predicted code of each step's successor.
        reward_logits: The predicted rewards, for `symlog_loss`.
        termination_logits: The predicted log-odds of a termination.
        target_codes: The target encoder's code of each `next_obs`.
    """

    steps: Transition
    mask: Bool[Array, "batch window"]
    weights: Float[Array, " batch"]
    codes: Float[Array, "batch window code"]
    reward_logits: Float[Array, "batch window atoms"]
    termination_logits: Float[Array, "batch window"]
    target_codes: Float[Array, "batch window code"]


PredictionTerm: TypeAlias = Callable[[PredictionBatch], Loss]


@final
class PredictionLoss(eqx.Module):
    """The loss of MR.Q's encoder, summed over each window up to the end of its first episode.

    A step's loss is the mean squared error of the code, and the weighted cross-entropies of the
    reward and of termination. A step that terminates has a reward, but no next code to predict.

    Args:
        reward_weight: The weight of the reward's loss.
        termination_weight: That of the termination's.
        contrastive_weight: That of DR.Q's `info_nce` between predicted and target codes.
        contrastive_temperature: Its temperature.
    """

    reward_weight: Coefficient
    termination_weight: Coefficient
    contrastive_weight: Coefficient
    contrastive_temperature: Coefficient

    def __init__(
        self,
        *,
        reward_weight: Number = 0.1,
        termination_weight: Number = 0.1,
        contrastive_weight: Number = 0.1,
        contrastive_temperature: Number = 0.1,
    ):
        self.reward_weight = as_coefficient(reward_weight, "reward_weight")
        self.termination_weight = as_coefficient(termination_weight, "termination_weight")
        self.contrastive_weight = as_coefficient(contrastive_weight, "contrastive_weight")
        self.contrastive_temperature = as_coefficient(
            contrastive_temperature, "contrastive_temperature", low=1e-30
        )

    def __call__(self, batch: PredictionBatch) -> tuple[Scalar, Metrics]:
        steps = batch.steps
        is_real = jax.vmap(in_first_episode)(steps, batch.mask)
        has_successor = is_real & ~steps.terminated
        # What follows a termination may be anything, even NaN, and `0 * NaN` is NaN.
        targets = jnp.where(has_successor[..., None], batch.target_codes, 0)

        def total(losses: Float[Array, "batch window"], is_counted: Array) -> Scalar:
            return jnp.mean(batch.weights * jnp.where(is_counted, losses, 0).sum(1))

        dynamics = total(jnp.mean((batch.codes - targets) ** 2, axis=2), has_successor)
        rewards = jax.vmap(jax.vmap(symlog_loss))(batch.reward_logits, steps.reward)
        reward = total(rewards, is_real)
        ends = optax.sigmoid_binary_cross_entropy(batch.termination_logits, steps.terminated)
        termination = total(ends, is_real)
        each_position = jax.vmap(info_nce, (1, 1, 1, None), out_axes=1)
        picks = each_position(batch.codes, targets, has_successor, self.contrastive_temperature)
        contrastive = total(picks, has_successor)
        loss = (
            dynamics
            + self.reward_weight * reward
            + self.termination_weight * termination
            + self.contrastive_weight * contrastive
        )
        return loss, {
            "dynamics_loss": dynamics,
            "reward_loss": reward,
            "termination_loss": termination,
            "contrastive_loss": contrastive,
        }


def info_nce(
    predictions: Float[Array, "batch size"],
    targets: Float[Array, "batch size"],
    is_real: Bool[Array, " batch"],
    temperature: Number,
) -> Float[Array, " batch"]:
    """Each prediction's cross-entropy of picking its own target (van den Oord et al., 2018).

    The logits are the cosines between it and the targets that are real, over `temperature`.
    """
    predictions = _directions(predictions) / temperature
    targets = _directions(targets)
    logits = jnp.where(is_real[None], predictions @ targets.T, -1e30)
    return jax.nn.logsumexp(logits, axis=1) - jnp.sum(predictions * targets, axis=1)


def _directions(rows: Float[Array, "batch size"]) -> Float[Array, "batch size"]:
    return rows * jax.lax.rsqrt(jnp.sum(rows**2, axis=1, keepdims=True) + 1e-12)
