"""Behaviour cloning."""

from typing import final

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from ..core._calls import check_single, map_batch
from ..core._data import Batch, first_steps, windows_of
from ..core._learner import Learner, Optimizer, Schedule
from ..core._masks import check_mask
from ..core._policy import Decision, Memory
from ..core._spaces import Space, zeros
from ..support._tree import replace
from ..support._types import Key, Network, Number, Obs, Scalar
from ._base import AbstractReplayAgent
from ._imitation import Imitator, check_imitator, imitation_loss, imitator_action
from ._learning import (
    AbstractLearningAgent,
    AuxLoss,
    UpdateMetrics,
    as_aux_loss,
    setting_at,
    try_out,
)


@final
class BCInfo(UpdateMetrics):
    """The report on one update: the mean `loss`, and equal `priorities`."""

    priorities: Float[Array, "*members batch"]
    loss: Float[Array, "*members"]


@final
class BC(AbstractReplayAgent, AbstractLearningAgent):
    """Behaviour cloning: the actor learns to take the recorded actions, whatever their rewards.

    The loss is `-actor.log_prob(obs, action)`. For a `DeterministicActor`, or any other with
    `perturb`, it is the mean squared error.

    Args:
        actor: One of our actors, a module with `log_prob`, or one that returns a distrax
            distribution.
        aux_loss: As for `DQN`. It is given the actor.

    The other arguments are those of `DQN`.
    """

    window = 1
    updates = setting_at("learner.updates")

    def __init__(
        self,
        actor: Imitator,
        *,
        learning_rate: Schedule = 1e-3,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = None,
        aux_loss: AuxLoss | None = None,
    ):
        check_imitator(actor, "BC")
        self.learner = Learner(
            actor, learning_rate=learning_rate, optimizer=optimizer, max_grad_norm=max_grad_norm
        )
        self.aux_loss = as_aux_loss(aux_loss)

    @property
    def actor(self) -> Network:
        """The network that acts, as trained so far."""
        return self.learner.model

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        return imitator_action(self.actor, obs, key, explore), None, None

    def update(self, batch: Batch, *, key: Key) -> tuple["BC", BCInfo]:
        """One gradient step on the weighted mean loss of `batch`."""
        check_single(self, "update")
        steps = first_steps(windows_of(batch, 1)[0])

        def loss(actor: Network) -> tuple[Scalar, BCInfo]:
            losses = map_batch(lambda step, key: imitation_loss(actor, step, key), steps, key=key)
            total = jnp.mean(batch.weights * losses)
            return self.with_aux_loss(
                total, BCInfo(jnp.ones_like(losses), total), actor, steps, key
            )

        learner, info = self.descend(self.learner, loss)
        return replace(self, learner=learner), info

    def check_networks(self, observation_space: Space, action_space: Space) -> None:
        check_mask(obs := zeros(observation_space), action_space)
        try_out(self, obs, action_space, lambda obs: None)
