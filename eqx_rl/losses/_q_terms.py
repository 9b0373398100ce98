"""The terms of the losses of DQN and its relatives: a target, and a loss against it."""

import math
from collections.abc import Callable
from typing import TypeAlias, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from ..core._info import Info
from ..support._arguments import as_coefficient
from ..support._types import Coefficient, Number, Obs, Scalar, Tree
from ._distributional import categorical_loss, quantile_loss
from ._td import bootstrapped, greedy, take_action, td_loss
from ._terms import Loss, ReturnDistribution


@final
class QSample(eqx.Module):
    """One step and its n-step successor, as the terms of a Q-learning loss see them.

    The four kinds of values are `[actions]`, or `[actions, atoms]` for a distributional agent. Any
    memory has been taken into account, and what a term does not read is never computed.

    Attributes:
        obs: The step's observation.
        action: Its action.
        info: Its info. A buffer has the entries that a term names in `reads_info`.
        reward: The discounted sum of the rewards up to the successor.
        discount: The weight of the successor: `gamma ** n`, or 0 after a termination.
        next_obs: The successor.
        values: The online network's, in `obs`. Only these have a gradient.
        target_values: The target network's.
        next_values: The online network's, in `next_obs`. They are 0 after a termination.
        next_target_values: The target network's, likewise.
        legal: Booleans `[actions]`, which are all true if the task has no mask.
        next_legal: Likewise in `next_obs`. At least one is true, also after a termination.
        atoms: For `CategoricalDQN`, the returns that the values are the logits of.
        updates: The agent's count so far, for a schedule.
    """

    obs: Obs
    action: Integer[Array, ""]
    info: Info | None
    reward: Scalar
    discount: Scalar
    next_obs: Obs
    values: Float[Array, "actions ..."]
    target_values: Float[Array, "actions ..."]
    next_values: Float[Array, "actions ..."]
    next_target_values: Float[Array, "actions ..."]
    legal: Bool[Array, " actions"]
    next_legal: Bool[Array, " actions"]
    atoms: Float[Array, " atoms"] | None
    updates: Integer[Array, ""]

    @property
    def value(self) -> Array:
        """`values[action]`."""
        return take_action(self.values, self.action)


QTarget: TypeAlias = Callable[[QSample], Tree]
QLoss: TypeAlias = Callable[[QSample, Tree], Loss]


def expected_values(outputs: Float[Array, "actions ..."], atoms: Array | None) -> Array:
    """The mean return of each action, from its value, its quantiles, or its logits over `atoms`."""
    if atoms is not None:
        return jax.vmap(lambda logits: jnp.sum(jax.nn.softmax(logits) * atoms))(outputs)
    if outputs.ndim == 1:
        return outputs
    return outputs.mean(1)


@final
class GreedyTarget(eqx.Module):
    """`reward + discount * Q_target(s', a')`, where `a'` is the legal action of the highest value.

    For a distributional agent it is that action's whole distribution, shifted and scaled.

    Args:
        double: Whether the online network chooses `a'` (van Hasselt et al., 2016), or the target.
    """

    double: bool = eqx.field(static=True, default=True)

    def __call__(self, sample: QSample) -> Array | ReturnDistribution:
        if self.double:
            chooser = sample.next_values
        else:
            chooser = sample.next_target_values
        next_action = greedy(expected_values(chooser, sample.atoms), sample.next_legal)
        next_value = take_action(sample.next_target_values, next_action)
        if sample.atoms is None:
            return bootstrapped(sample.reward, sample.discount, next_value)
        returns = bootstrapped(sample.reward, sample.discount, sample.atoms)
        return ReturnDistribution(returns, jax.nn.softmax(next_value))


@final
class HuberLoss(eqx.Module):
    """`td_loss` of the action taken.

    Args:
        huber_delta: The error at which the loss turns from quadratic to linear. By default it
            never does. A linear loss discounts rare, large errors, such as those at a termination,
            which are all that keeps the values from growing without end.
    """

    huber_delta: Coefficient

    def __init__(self, huber_delta: Number = math.inf):
        self.huber_delta = as_coefficient(huber_delta, "huber_delta")

    def __call__(self, sample: QSample, target: Scalar) -> Scalar:
        return td_loss(sample.value, target, self.huber_delta)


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
