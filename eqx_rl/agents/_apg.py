"""Analytic policy gradients."""

from typing import Any, final

import jax.numpy as jnp
import optax
from jaxtyping import Array, Integer

from ..core._arguments import as_coefficient
from ..core._learner import Learner, Optimizer, as_max_grad_norm
from ..core._schedules import Schedule, as_schedule
from ..core._types import Coefficient, Key, Number, Obs, Scalar
from ._base import Collect, check_method
from ._descent import bare_learner
from ._pathwise import AbstractPathwiseActor, PathwiseInfo


@final
class APG(AbstractPathwiseActor):
    """Analytic policy gradients: ascent on the discounted rewards of a differentiable rollout.

    It sees nothing beyond the run's `horizon`. A gradient that is not finite is skipped, and
    counted in `agent.skipped`.

    Args:
        actor: A `GaussianActor`, or a module with the same call and a reparameterised `sample`.
        learning_rate: A number or a schedule. Schedules count calls of `update`.
        gamma: The discount, from 0 to 1.
        optimizer: A function from the learning rate to an optax transformation.
        max_grad_norm: If given, gradients with a larger global norm are scaled down to it.
    """

    _actor: Learner
    updates: Integer[Array, "*members"]
    skipped: Integer[Array, "*members"]
    learning_rate: Schedule
    max_grad_norm: Coefficient | None
    gamma: Coefficient

    def __init__(
        self,
        actor: Any,
        *,
        learning_rate: Schedule = 2e-3,
        gamma: Number = 0.99,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = 1.0,
    ):
        check_method(actor, "sample", "actor", "rl.GaussianActor")
        self._actor = bare_learner(actor, optimizer, learning_rate)
        self.updates, self.skipped = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        self.learning_rate = as_schedule(learning_rate, "learning_rate")
        self.max_grad_norm = as_max_grad_norm(max_grad_norm)
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)

    def _terminal_value(self, obs: Obs) -> Scalar:
        return jnp.zeros(())

    def update(self, collect: Collect, *, key: Key) -> tuple["APG", PathwiseInfo, Any]:
        agent, info, _, rest = self._update_actor(collect)
        return agent, info, rest
