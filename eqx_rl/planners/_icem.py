"""The improved cross-entropy method."""

from typing import final

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Float

from ..backend._random import fused
from ..core._spaces import Space
from ..support._arguments import as_coefficient, as_count
from ..support._tree import replace
from ..support._types import Coefficient, Count, Key, Number, Scalar, Tree
from ._base import AbstractPlanner, as_num_elites, select_elites
from ._plans import GaussianPlan


@final
class iCEM(AbstractPlanner):
    """CEM with coloured noise and kept elites, acting on its best sample (Pinneri et al., 2020).

    The kept elites and the mean are among the `num_samples` of every iteration. Unlike in the
    paper, the number of samples does not shrink from one iteration to the next.

    Args:
        num_kept: How many elites go on to the next iteration and, shifted, to the next step.
        noise_exponent: The noise's power falls as `frequency ** -noise_exponent`. 0 is white;
            raise it for systems that need an action to be held for many steps.

    The other arguments are those of `CEM`, but the actions must be continuous.
    """

    _first: GaussianPlan
    noise_exponent: Coefficient
    min_spread: Coefficient
    smoothing: Coefficient
    num_elites: int = eqx.field(static=True)
    num_kept: int = eqx.field(static=True)

    def __init__(
        self,
        action_space: Space,
        *,
        horizon: Count,
        num_samples: Count = 64,
        num_elites: Count = 10,
        num_kept: Count | None = None,
        num_iterations: Count = 3,
        noise_exponent: Number = 2.0,
        spread: Number = 1.0,
        min_spread: Number = 0.01,
        smoothing: Number = 0.1,
    ):
        self._set_sizes(horizon, num_samples, num_iterations)
        self.num_elites = as_num_elites(num_elites, self.num_samples)
        if num_kept is None:
            num_kept = -(-self.num_elites // 4)
        self.num_kept = as_count(num_kept, "num_kept")
        if self.num_kept > min(self.num_elites, self.num_samples - 2):
            raise ValueError(
                f"Cannot keep {self.num_kept} of {self.num_elites} elites, beside the mean and a "
                f"fresh sample, in {self.num_samples} samples: lower `num_kept`."
            )
        self.noise_exponent = as_coefficient(noise_exponent, "noise_exponent")
        self.min_spread = as_coefficient(min_spread, "min_spread", high=1.0)
        self.smoothing = as_coefficient(smoothing, "smoothing", high=1.0)
        self._first = GaussianPlan(action_space, self.horizon, spread, "iCEM", self.num_kept)

    def _propose(self, plan: Tree, key: Key) -> Array:
        shape = *plan.mean.shape, self.num_samples - self.num_kept - 1
        noise = colour(jr.normal(fused(key), shape, plan.mean.dtype), self.noise_exponent)
        return jnp.concatenate([plan._kept, plan.mean[..., None], plan._perturb(noise)], -1)

    def _refit(self, plan: GaussianPlan, candidates: Array, scores: Array) -> GaussianPlan:
        elites, weights = select_elites(candidates, scores, self.num_elites)
        plan = plan._fit(elites, weights, self.smoothing, self.min_spread)
        return replace(plan, _kept=elites[..., : self.num_kept])


def colour(white: Float[Array, "horizon ..."], exponent: Scalar) -> Float[Array, "horizon ..."]:
    """Filters white noise over time to a power of `frequency ** -exponent`, at variance 1.

    The constant component has the power of the lowest frequency.
    """
    steps = np.arange(len(white))
    frequency = np.maximum(np.minimum(steps, len(white) - steps), 1)
    gain = jnp.asarray(frequency, white.dtype) ** (-exponent / 2)
    # The Hartley basis is real and orthogonal, and each of its waves has one frequency.
    angle = 2 * np.pi * np.outer(steps, steps) / len(white)
    waves = jnp.asarray(np.cos(angle) + np.sin(angle), white.dtype) * gain[None, :]
    return jnp.tensordot(waves / jnp.linalg.norm(gain), white, 1)
