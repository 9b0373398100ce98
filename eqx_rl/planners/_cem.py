"""The cross-entropy method."""

from typing import final

import equinox as eqx
from jaxtyping import Array

from ..core._spaces import Discrete, Space
from ..support._arguments import as_coefficient
from ..support._types import Coefficient, Count, Number
from ._base import AbstractPlanner, as_num_elites, select_elites
from ._plans import AbstractPlan, CategoricalPlan, GaussianPlan


@final
class CEM(AbstractPlanner):
    """The cross-entropy method: sample, keep the best, refit the distribution to them.

    The plan is a diagonal Gaussian over a `Box`, or categorical over a `Discrete` space.

    Args:
        action_space: A bounded `Box` of floats, or a `Discrete` space.
        horizon: The number of steps planned.
        num_samples: Sequences scored in each iteration.
        num_elites: How many of them the plan is refitted to.
        num_iterations: Iterations in one call of `optimize`.
        spread: The initial standard deviation, in units of half the range of the actions.
        min_spread: Its floor, in the same units. For discrete actions, the share of the uniform
            distribution that is mixed into each refit.
        smoothing: The share of the old plan that a refit keeps.

    Example:
        ```python
        cem = rl.CEM(rl.Box(-1, 1, (2,)), horizon=5)
        plan, info = cem.optimize(lambda actions, key: -jnp.sum(actions**2), cem.init(), key=key)
        ```
    """

    _first: AbstractPlan
    min_spread: Coefficient
    smoothing: Coefficient
    num_elites: int = eqx.field(static=True)

    def __init__(
        self,
        action_space: Space,
        *,
        horizon: Count,
        num_samples: Count = 512,
        num_elites: Count = 50,
        num_iterations: Count = 5,
        spread: Number = 1.0,
        min_spread: Number = 0.01,
        smoothing: Number = 0.0,
    ):
        self._set_sizes(horizon, num_samples, num_iterations)
        self.num_elites = as_num_elites(num_elites, self.num_samples)
        self.min_spread = as_coefficient(min_spread, "min_spread", high=1.0)
        self.smoothing = as_coefficient(smoothing, "smoothing", high=1.0)
        if isinstance(action_space, Discrete):
            self._first = CategoricalPlan(self.horizon, action_space.n)
        else:
            self._first = GaussianPlan(action_space, self.horizon, spread, "CEM")

    def _refit(self, plan: AbstractPlan, candidates: Array, scores: Array) -> AbstractPlan:
        elites, weights = select_elites(candidates, scores, self.num_elites)
        return plan._fit(elites, weights, self.smoothing, self.min_spread)
