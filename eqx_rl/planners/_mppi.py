"""Model-predictive path integral control."""

from typing import final

import jax
from jaxtyping import Array

from ..core._spaces import Space
from ..support._arguments import as_coefficient
from ..support._types import Coefficient, Count, Number
from ._base import AbstractPlanner
from ._plans import GaussianPlan, weighted_mean


@final
class MPPI(AbstractPlanner):
    """Model-predictive path integral control: weights samples by `softmax(score / temperature)`.

    The plan's mean moves to their weighted mean, and its spread stays fixed. Unlike in Williams et
    al. (2017), no control cost is added: put one in the score if you want it.

    Args:
        temperature: In the units of the score. The lower it is, the fewer samples count.

    The other arguments are those of `CEM`, but the actions must be continuous.
    """

    _first: GaussianPlan
    temperature: Coefficient

    def __init__(
        self,
        action_space: Space,
        *,
        horizon: Count,
        num_samples: Count = 512,
        num_iterations: Count = 5,
        temperature: Number = 1.0,
        spread: Number = 1.0,
    ):
        self._set_sizes(horizon, num_samples, num_iterations)
        self.temperature = as_coefficient(temperature, "temperature", low=1e-30, high=1e30)
        self._first = GaussianPlan(action_space, self.horizon, spread, "MPPI")

    def _refit(self, plan: GaussianPlan, candidates: Array, scores: Array) -> GaussianPlan:
        weights = jax.nn.softmax((scores - scores.max()) / self.temperature)
        return plan._with_mean(weighted_mean(candidates, weights))
