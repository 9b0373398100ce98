"""Analytic policy gradients."""

from typing import final

import jax.numpy as jnp
import optax

from ..core._learner import Learner, Optimizer, Schedule
from ..networks._roles import ReparameterizedActor
from ..support._arguments import as_coefficient
from ..support._types import Key, Number, Obs, Scalar, Tree
from ._base import Collect, check_method
from ._learning import AuxLoss, as_aux_loss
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
        aux_loss: `aux_loss(actor, transitions, key)` gives a scalar that is added to the loss.
    """

    def __init__(
        self,
        actor: ReparameterizedActor,
        *,
        learning_rate: Schedule = 1e-3,
        gamma: Number = 0.99,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = 1.0,
        aux_loss: AuxLoss | None = None,
    ):
        check_method(actor, "sample", "actor", "rl.GaussianActor")
        self.learner = Learner(
            actor, learning_rate=learning_rate, optimizer=optimizer, max_grad_norm=max_grad_norm
        )
        self.aux_loss = as_aux_loss(aux_loss)
        self.updates = jnp.zeros((), jnp.int32)
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        self.skipped = jnp.zeros((), jnp.int32)

    def terminal_value(self, obs: Obs) -> Scalar:
        return jnp.zeros(())

    def update(self, collect: Collect, *, key: Key) -> tuple["APG", PathwiseInfo, Tree]:
        agent, info, _, rest = self.update_actor(collect, key)
        return agent, info, rest
