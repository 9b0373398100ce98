"""The terms of the losses of the actor-critics for continuous actions."""

from collections.abc import Callable
from typing import TypeAlias, cast, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Integer

from ..core._calls import BATCH_AXIS
from ..core._data import Transition
from ..core._weights import detach
from ..support._arguments import as_coefficient
from ..support._types import Action, Coefficient, Number, Obs, Scalar, Tree
from ._distributional import categorical_loss
from ._td import Loss, ReturnDistribution, bootstrapped, expected_values, huber


@final
class CriticSample(eqx.Module):
    """One step and its n-step successor, as the terms of the critics' loss see them.

    The values are `[critics]`, or for critics with atoms the logits `[critics, atoms]`.

    Attributes:
        step: The first transition. Its `info` has the entries that a term names in `reads_info`.
        reward: The discounted sum of the rewards up to the successor.
        discount: The weight of the successor: `gamma ** n`, or 0 after a termination.
        next_obs: The successor.
        values: The critics' values of the step. Only these have a gradient.
        next_target_values: The target critics' values of the actor's action in `next_obs`; for
            IQL, the value network's one value. They are 0 after a termination.
        next_entropy_bonus: `-temperature * log pi` of that action, or 0 if there is no temperature.
        atoms: The returns that the logits are of, if the critics have any.
        updates: The agent's count so far, for a schedule.
    """

    step: Transition
    reward: Scalar
    discount: Scalar
    next_obs: Obs
    values: Float[Array, "critics ..."]
    next_target_values: Float[Array, "targets ..."]
    next_entropy_bonus: Scalar
    atoms: Float[Array, " atoms"] | None
    updates: Integer[Array, ""]


CriticTarget: TypeAlias = Callable[[CriticSample], Tree]
CriticLoss: TypeAlias = Callable[[CriticSample, Tree], Loss]


@final
class MinimumTarget(eqx.Module):
    """`reward + discount * (min Q_target(s', a') + entropy bonus)` (Fujimoto et al., 2018)."""

    def __call__(self, sample: CriticSample) -> Scalar:
        next_value = sample.next_target_values.min() + sample.next_entropy_bonus
        return bootstrapped(sample.reward, sample.discount, next_value)


@final
class MixtureTarget(eqx.Module):
    """A target from a mixture of the target critics, which may have atoms.

    Args:
        pessimism: At 1 it is the critic with the lowest mean, and at 0 the average of all.
    """

    pessimism: Coefficient

    def __init__(self, pessimism: Number = 0.3):
        self.pessimism = as_coefficient(pessimism, "pessimism", high=1.0)

    def __call__(self, sample: CriticSample) -> Scalar | ReturnDistribution:
        means = expected_values(sample.next_target_values, sample.atoms)
        lowest = jax.nn.one_hot(jnp.argmin(means), len(means))
        weights = self.pessimism * lowest + (1 - self.pessimism) / len(means)
        if sample.atoms is None:
            next_value = jnp.sum(weights * means) + sample.next_entropy_bonus
            return bootstrapped(sample.reward, sample.discount, next_value)
        probs = jnp.sum(weights[:, None] * jax.nn.softmax(sample.next_target_values), 0)
        next_returns = sample.atoms + sample.next_entropy_bonus
        return ReturnDistribution(bootstrapped(sample.reward, sample.discount, next_returns), probs)


@final
class CriticRegression(eqx.Module):
    """For each critic, half its squared error or, if it has atoms, its `categorical_loss`."""

    def __call__(
        self, sample: CriticSample, target: Scalar | ReturnDistribution
    ) -> Float[Array, " critics"]:
        if not isinstance(target, ReturnDistribution):
            return (sample.values - target) ** 2 / 2
        each_critic = jax.vmap(categorical_loss, (0, None, None, None))
        return each_critic(sample.values, cast(Array, sample.atoms), target.probs, target.returns)


@final
class CriticHuberLoss(eqx.Module):
    """For each critic, the Huber loss of its error.

    Args:
        huber_delta: The error at which the loss turns from quadratic to linear.
    """

    huber_delta: Coefficient

    def __init__(self, huber_delta: Number = 1.0):
        self.huber_delta = as_coefficient(huber_delta, "huber_delta")

    def __call__(
        self, sample: CriticSample, target: Scalar | ReturnDistribution
    ) -> Float[Array, " critics"]:
        if isinstance(target, ReturnDistribution):
            raise TypeError("Critics with atoms have no Huber loss: use `rl.CriticRegression`.")
        return huber(sample.values - target, self.huber_delta)


@final
class ActorSample(eqx.Module):
    """One step, as the actor's loss sees it. Gradients reach the actor through all but `step`.

    Attributes:
        step: The transition, with the action that was taken then.
        action: The actor's action in its observation now.
        values: Each critic's value of that.
        log_prob: Its log-density, or 0 for a deterministic actor.
        temperature: The weight of the entropy, or 0 if there is none.
        distance: The mean squared difference of the two actions, in units of half their range.
        updates: The agent's count so far, for a schedule.
    """

    step: Transition
    action: Action
    values: Float[Array, " critics"]
    log_prob: Scalar
    temperature: Scalar
    distance: Scalar
    updates: Integer[Array, ""]


ActorTerm: TypeAlias = Callable[[ActorSample], ArrayLike]


@final
class SoftPolicyLoss(eqx.Module):
    """`temperature * log pi(a | s) - Q(s, a)`.

    Args:
        pessimistic_actor: Whether `Q` is the critics' minimum, or else their mean.
    """

    pessimistic_actor: bool = eqx.field(static=True, default=True)

    def __call__(self, sample: ActorSample) -> Scalar:
        if self.pessimistic_actor:
            value = sample.values.min()
        else:
            value = sample.values.mean()
        return sample.temperature * sample.log_prob - value


@final
class DeterministicPolicyLoss(eqx.Module):
    """`-Q(s, pi(s))` of the first critic.

    Args:
        bc_alpha: If given, it is the loss of TD3+BC (Fujimoto and Gu, 2021), for recorded data:
            `(pi(s) - a)**2 - bc_alpha * Q(s, pi(s)) / mean |Q|`. The paper has 2.5.
        normalize_bc: Whether the squared error is divided by its mean too, so that the actor keeps
            closer to data whose actions vary less. `bc_alpha` should then be about 50.
    """

    bc_alpha: Coefficient | None
    normalize_bc: bool = eqx.field(static=True)

    def __init__(self, bc_alpha: Number | None = None, normalize_bc: bool = False):
        if normalize_bc and bc_alpha is None:
            raise ValueError("`normalize_bc` is for TD3+BC: give `bc_alpha` too.")
        self.normalize_bc = normalize_bc
        self.bc_alpha = None
        if bc_alpha is not None:
            self.bc_alpha = as_coefficient(bc_alpha, "bc_alpha")

    def __call__(self, sample: ActorSample) -> Scalar:
        value = sample.values[0]
        if self.bc_alpha is None:
            return -value
        distance = sample.distance
        if self.normalize_bc:
            distance = _relative(distance)
        return distance - self.bc_alpha * _relative(value)


def _relative(term: Scalar) -> Scalar:
    """One sample's `term` over its mean size in the batch, which gets no gradient."""
    size = jax.lax.pmean(jnp.abs(detach(term)), BATCH_AXIS)
    return term / jnp.maximum(size, 1e-8)


@final
class ExpectileLoss(eqx.Module):
    """IQL's loss of the value network: `|expectile - [A < 0]| * A**2`, for an advantage `A`.

    Args:
        expectile: At 0.5, the value is that of the policy that made the data. Towards 1, it is that
            of the best actions in the data.
    """

    expectile: Coefficient

    def __init__(self, expectile: Number = 0.7):
        self.expectile = as_coefficient(expectile, "expectile", 1e-6, 1 - 1e-6)

    def __call__(self, advantage: Scalar) -> Scalar:
        return jnp.where(advantage < 0, 1 - self.expectile, self.expectile) * advantage**2


@final
class AdvantageWeightedLoss(eqx.Module):
    """IQL's loss of the actor: the loss of cloning an action, times `exp(beta * A)`.

    Args:
        beta: The inverse temperature, in inverse units of the values. At 0 the actor only clones.
        max_weight: The largest weight of an action.
    """

    beta: Coefficient
    max_weight: Coefficient

    def __init__(self, beta: Number = 3.0, max_weight: Number = 100.0):
        self.beta = as_coefficient(beta, "beta")
        self.max_weight = as_coefficient(max_weight, "max_weight", low=1e-30)

    def __call__(self, advantage: Scalar, cloning_loss: Scalar) -> Scalar:
        return jnp.minimum(jnp.exp(self.beta * advantage), self.max_weight) * cloning_loss
