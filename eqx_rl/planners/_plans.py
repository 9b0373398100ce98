"""Distributions over sequences of actions.

Candidates have their sample axis last, so that each time step of a score, which is computed for all
candidates at once, reads one contiguous block.
"""

import abc
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Float, Integer

from ..backend._random import fused
from ..core._spaces import Box, Discrete, Space, continuous_actions, is_continuous
from ..support._arguments import as_coefficient
from ..support._tracing import is_traced
from ..support._tree import default_float, replace
from ..support._types import Key, Number, Scalar, Self


class AbstractPlan(eqx.Module):
    """A planner's current distribution over sequences of actions."""

    @property
    @abc.abstractmethod
    def action(self) -> Array:
        """The action to take now."""

    @abc.abstractmethod
    def shift(self) -> Self:
        """Shifts the plan by one step, as a warm start: drops `action`, repeats the last step."""

    @abc.abstractmethod
    def _fits(self, space: Space) -> bool:
        """Whether it is a plan for these actions."""

    @abc.abstractmethod
    def _centred_on(self, actions: Array) -> Self:
        """This plan, moved to the sequence `actions`."""

    @abc.abstractmethod
    def _sample(self, count: int, key: Key) -> Array:
        """Samples candidate action sequences, `[horizon, ..., count]`."""

    @abc.abstractmethod
    def _fit(self, elites: Array, weights: Array, smoothing: Scalar, min_spread: Scalar) -> Self:
        """Moves towards the distribution of `elites`, under `weights` that sum to 1."""

    def _within_bounds(self, candidates: Array) -> Array:
        """Sequences `[horizon, ..., count]`, clipped to any bounds of the actions."""
        return candidates


def _shifted(steps: Array) -> Array:
    return jnp.concatenate([steps[1:], steps[-1:]])


def weighted_mean(candidates: Array, weights: Float[Array, " count"]) -> Array:
    return (candidates * jnp.broadcast_to(weights, candidates.shape)).sum(-1)


@final
class GaussianPlan(AbstractPlan):
    """A diagonal Gaussian whose samples are clipped to the bounds of the actions.

    Attributes:
        mean: `[horizon, *action shape]`.
        std: Likewise. `shift` restores its initial value.
    """

    mean: Float[Array, "..."]
    std: Float[Array, "..."]
    _first_std: Float[Array, "..."]
    _low: Float[Array, "..."]
    _high: Float[Array, "..."]
    _kept: Float[Array, "..."] | None
    """iCEM's best sequences, best first."""

    def __init__(self, space: Space, horizon: int, spread: Number, user: str, kept: int = 0):
        box = continuous_actions(space, user)
        bounds = (jnp.broadcast_to(x, (horizon, *box.shape)) for x in (box.low, box.high))
        self._low, self._high = (jnp.array(x, default_float()) for x in bounds)
        self.mean = (self._low + self._high) / 2
        self.std = as_coefficient(spread, "spread") * (self._high - self._low) / 2
        self._first_std = jnp.copy(self.std)
        if kept:
            self._kept = jnp.repeat(self.mean[..., None], kept, -1)
        else:
            self._kept = None

    @property
    def action(self) -> Array:
        """The first step of `mean`; for iCEM, that of the best sample."""
        if self._kept is None:
            return self.mean[0]
        return self._kept[0, ..., 0]

    def shift(self) -> "GaussianPlan":
        kept = None if self._kept is None else _shifted(self._kept)
        return replace(self, mean=_shifted(self.mean), std=jnp.copy(self._first_std), _kept=kept)

    def _fits(self, space: Space) -> bool:
        is_box = isinstance(space, Box) and is_continuous(space)
        if not is_box or space.shape != self.mean.shape[1:]:
            return False
        if is_traced((self._low, self._high, space)):
            return True
        ends = (self._low, space.low), (self._high, space.high)
        return all(np.allclose(ours, theirs, atol=0) for ours, theirs in ends)

    def _centred_on(self, actions: Array) -> "GaussianPlan":
        plan = self._with_mean(actions)
        if self._kept is None:
            return plan
        return replace(plan, _kept=jnp.broadcast_to(plan.mean[..., None], self._kept.shape))

    def _sample(self, count: int, key: Key) -> Array:
        """Samples antithetic pairs, which halves the cost of generating the noise."""
        half = jr.normal(fused(key), (self.mean.size, -(-count // 2)), self.mean.dtype)
        # XLA cannot remove this division by 1, which stops it recomputing the noise for each use.
        half = half / jnp.where(half < 100, 1, 2).astype(half.dtype)
        noise = jnp.concatenate([half, -half], axis=1)[:, :count]
        return self._perturb(noise.reshape(*self.mean.shape, count))

    def _perturb(self, noise: Array) -> Array:
        return self._within_bounds(self.mean[..., None] + self.std[..., None] * noise)

    def _within_bounds(self, candidates: Array) -> Array:
        return jnp.clip(candidates, self._low[..., None], self._high[..., None])

    def _fit(self, elites: Array, weights: Array, smoothing: Scalar, min_spread: Scalar) -> Self:
        mean = weighted_mean(elites, weights)
        std = jnp.sqrt(weighted_mean((elites - mean[..., None]) ** 2, weights))
        std = smoothing * self.std + (1 - smoothing) * std
        plan = self._with_mean(smoothing * self.mean + (1 - smoothing) * mean)
        return replace(plan, std=jnp.maximum(std, min_spread * (self._high - self._low) / 2))

    def _with_mean(self, mean: Array) -> Self:
        """Sets the mean, clipped because rounding may have taken it just out of bounds."""
        return replace(self, mean=jnp.clip(mean, self._low, self._high))


@final
class CategoricalPlan(AbstractPlan):
    """Independent probabilities of each discrete action at each step.

    Attributes:
        probs: `[horizon, actions]`. `shift` takes them half of the way back to uniform.
    """

    probs: Float[Array, "*members horizon actions"]

    def __init__(self, horizon: int, actions: int):
        self.probs = jnp.full((horizon, actions), 1 / actions, default_float())

    @property
    def action(self) -> Integer[Array, ""]:
        """The likeliest first action."""
        return jnp.argmax(self.probs[0]).astype(jnp.int32)

    def shift(self) -> "CategoricalPlan":
        return self._mix_with_uniform(_shifted(self.probs), 0.5)

    def _fits(self, space: Space) -> bool:
        return isinstance(space, Discrete) and space.n == self.probs.shape[1]

    def _centred_on(self, actions: Array) -> "CategoricalPlan":
        chosen = jax.nn.one_hot(actions, self.probs.shape[1], dtype=self.probs.dtype)
        return self._mix_with_uniform(chosen, 0.5)

    def _sample(self, count: int, key: Key) -> Array:
        draws = jr.uniform(fused(key), (len(self.probs), 1, count), self.probs.dtype)
        return (self.probs.cumsum(1)[:, :-1, None] <= draws).sum(1, dtype=jnp.int32)

    def _fit(self, elites: Array, weights: Array, smoothing: Scalar, min_spread: Scalar) -> Self:
        chosen = jax.nn.one_hot(elites, self.probs.shape[1], axis=1, dtype=weights.dtype)
        probs = smoothing * self.probs + (1 - smoothing) * weighted_mean(chosen, weights)
        return self._mix_with_uniform(probs, min_spread)

    def _mix_with_uniform(self, probs: Array, uniform_share: Number) -> Self:
        return replace(self, probs=(1 - uniform_share) * probs + uniform_share / probs.shape[1])
