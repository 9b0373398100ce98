"""The terms of the losses of the agents that learn from rollouts."""

from collections.abc import Callable
from typing import TypeAlias, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Integer

from ..core._calls import map_steps
from ..core._data import Transition
from ..core._learner import Schedule, as_schedule, value_at
from ..support._arguments import as_coefficient
from ..support._types import Coefficient, Number, Obs, Scalar
from ._lambda_returns import check_rollout, lambda_returns
from ._td import Loss, Metrics


@final
class ValuedRollout(eqx.Module):
    """A rollout with the agent's values of it before the update. Arrays are `[steps, envs]`.

    Attributes:
        steps: The transitions, with their `info`.
        values: The value of each `obs`, in the units of the rewards.
        next_values: That of each `next_obs`.
        gamma: The discount of one step.
    """

    steps: Transition
    values: Float[Array, "steps envs"]
    next_values: Float[Array, "steps envs"]
    gamma: Scalar

    @staticmethod
    def of(steps: Transition, value: Callable[[Obs], Scalar], gamma: Scalar) -> "ValuedRollout":
        """Values `steps` with `value(obs)`. What no term reads is never computed."""
        check_rollout(steps)
        next_values = map_steps(value, steps.next_obs)
        return ValuedRollout(steps, map_steps(value, steps.obs), next_values, gamma)


RolloutTarget: TypeAlias = Callable[[ValuedRollout], ArrayLike]
Advantages: TypeAlias = Callable[[ValuedRollout, Array], ArrayLike]


@final
class LambdaReturns(eqx.Module):
    """`lambda_returns` of each environment's steps.

    Args:
        lambda_: The mix of the returns: lower has less variance and more bias.
    """

    lambda_: Coefficient

    def __init__(self, lambda_: Number = 0.95):
        self.lambda_ = as_coefficient(lambda_, "lambda_", high=1.0)

    def __call__(self, rollout: ValuedRollout) -> Float[Array, "steps envs"]:
        each_env = jax.vmap(lambda_returns, (1, 1, None, None), 1)
        return each_env(rollout.steps, rollout.next_values, rollout.gamma, self.lambda_)


@final
class ReturnsMinusValues(eqx.Module):
    """Advantages. With `LambdaReturns`, they are those of GAE (Schulman et al., 2016)."""

    def __call__(
        self, rollout: ValuedRollout, returns: Float[Array, "steps envs"]
    ) -> Float[Array, "steps envs"]:
        return returns - rollout.values


@final
class PolicySample(eqx.Module):
    """One step of a minibatch, as the terms of PPO's loss see it.

    Attributes:
        step: The transition, with its `info`.
        advantage: Its advantage, after any normalisation.
        log_prob: The actor's log-probability of the action. It has a gradient.
        old_log_prob: That of the actor which took it.
        value: The critic's output, in the units that it learns. It has a gradient.
        old_value: Its output before this update.
        target: The return, in the same units.
        updates: The agent's count so far, for a schedule.
    """

    step: Transition
    advantage: Scalar
    log_prob: Scalar
    old_log_prob: Scalar
    value: Scalar
    old_value: Scalar
    target: Scalar
    updates: Integer[Array, ""]

    @property
    def ratio(self) -> Scalar:
        """The new probability over the old. An infinite one would have a gradient of NaN."""
        return jnp.exp(jnp.minimum(self.log_prob - self.old_log_prob, 20))


PolicyTerm: TypeAlias = Callable[[PolicySample], Loss]


@final
class ClippedSurrogate(eqx.Module):
    """`-min(ratio * A, clip(ratio) * A)`. It records the share of the ratios that were `clipped`.

    Args:
        clip: How far the ratio may leave 1. It may be a schedule.
    """

    clip: Schedule

    def __init__(self, clip: Schedule = 0.2):
        self.clip = as_schedule(clip, "clip")

    def __call__(self, sample: PolicySample) -> tuple[Scalar, Metrics]:
        ratio = sample.ratio
        clip = value_at(self.clip, sample.updates)
        clipped = jnp.clip(ratio, 1 - clip, 1 + clip)
        loss = -jnp.minimum(ratio * sample.advantage, clipped * sample.advantage)
        return loss, {"clipped": ratio != clipped}


@final
class SquaredValueLoss(eqx.Module):
    """`(value - target)**2 / 2`.

    Args:
        value_clip: If given, the critic gains nothing by moving a value further than this in one
            update: the loss is the larger of the plain error and that of the clipped value. It may
            be a schedule.
    """

    value_clip: Schedule | None

    def __init__(self, value_clip: Schedule | None = None):
        self.value_clip = None
        if value_clip is not None:
            self.value_clip = as_schedule(value_clip, "value_clip")

    def __call__(self, sample: PolicySample) -> Scalar:
        error = sample.value - sample.target
        if self.value_clip is None:
            return error**2 / 2
        limit = value_at(self.value_clip, sample.updates)
        clipped = jnp.clip(sample.value, sample.old_value - limit, sample.old_value + limit)
        return jnp.maximum(error**2, (clipped - sample.target) ** 2) / 2
