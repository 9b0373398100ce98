"""Planning on a learned ensemble."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from ..core._calls import check_single
from ..core._data import Batch, Transition, first_steps, windows_of
from ..core._learner import Learner, Optimizer, Schedule
from ..core._policy import Decision, Memory
from ..core._spaces import Space, zeros
from ..planners._base import AbstractPlanner
from ..planners._mpc import MPC, check_is_planner
from ..support._arguments import as_coefficient, as_count
from ..support._tree import conform, copy, describe, replace
from ..support._types import Coefficient, Count, Key, Networks, Number, Obs, Scalar
from ._base import AbstractReplayAgent
from ._learned_model import DynamicsEnsemble
from ._learning import AbstractLearningAgent, AuxLoss, UpdateMetrics, as_aux_loss, setting_at

_BOUND_PENALTY = 0.01


@final
class PETSInfo(UpdateMetrics):
    """The report on one update.

    Attributes:
        priorities: Each sample's squared error in normalised units, averaged over the models.
        loss: The weighted mean negative log-likelihood, less a constant.
        error: The mean of `priorities`.
    """

    priorities: Float[Array, "*members batch"]
    loss: Float[Array, "*members"]
    error: Float[Array, "*members"]


@final
class PETS(AbstractReplayAgent, AbstractLearningAgent):
    """Probabilistic ensembles with trajectory sampling (Chua et al., 2018).

    It acts by `MPC` on its model, so its memory is a plan. An update is one gradient step of every
    model on the negative log-likelihood of the batch.

    Args:
        model: A `DynamicsEnsemble`.
        planner: A `CEM`, `iCEM` or `MPPI`.
        num_particles: How many plays in the model each sequence's score is the mean of.
        gamma: The discount in planning.
        learning_rate: A number or a schedule. Schedules count calls of `update`.
        optimizer: A function from the learning rate to an optax transformation.
        max_grad_norm: If given, gradients with a larger global norm are scaled down to it.
        aux_loss: `aux_loss(model, transitions, key)` gives a scalar that is added to the loss.
    """

    planner: AbstractPlanner
    gamma: Coefficient
    _rest: DynamicsEnsemble
    """The model without its networks. Only those learn, and they are in `learner`."""
    num_particles: int = eqx.field(static=True)
    updates = setting_at("learner.updates")

    def __init__(
        self,
        model: DynamicsEnsemble,
        planner: AbstractPlanner,
        *,
        num_particles: Count = 4,
        gamma: Number = 1.0,
        learning_rate: Schedule = 3e-3,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = None,
        aux_loss: AuxLoss | None = None,
    ):
        if not isinstance(model, DynamicsEnsemble):
            raise TypeError(f"`model` must be an `rl.DynamicsEnsemble`, got {describe(model)}.")
        check_is_planner(planner)
        self.learner = Learner(
            model.networks,
            learning_rate=learning_rate,
            optimizer=optimizer,
            max_grad_norm=max_grad_norm,
        )
        self.aux_loss = as_aux_loss(aux_loss)
        self.planner, self._rest = copy((planner, replace(model, networks=None)))
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        self.num_particles = as_count(num_particles, "num_particles")

    @property
    def model(self) -> DynamicsEnsemble:
        """The `DynamicsEnsemble` as learned so far."""
        return replace(self._rest, networks=self.learner.model)

    @property
    def networks(self) -> Networks:
        return self.model

    @property
    def window(self) -> int:
        return 1

    def start(self, *, key: Key) -> Memory:
        return self.planner.init()

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        control = MPC(self.planner, self.model, gamma=self.gamma, num_particles=self.num_particles)
        return control.step(obs, memory, key=key)

    def observe(self, transitions: Transition) -> "PETS":
        return replace(self, _rest=self._rest.observe(transitions))

    def update(self, batch: Batch, *, key: Key) -> tuple["PETS", PETSInfo]:
        check_single(self, "update")
        steps = first_steps(windows_of(batch, 1)[0])

        def loss(networks: Networks) -> tuple[Scalar, PETSInfo]:
            over_batch = jax.vmap(self._rest.loss_of, (None, 0))
            losses, errors = jax.vmap(over_batch, (0, None))(networks, steps)
            total = jnp.mean(batch.weights * losses.mean(0))
            width = jnp.mean(networks.max_log_variance - networks.min_log_variance)
            info = PETSInfo(errors.mean(0), total, errors.mean())
            model = replace(self._rest, networks=networks)
            return self.with_aux_loss(total + _BOUND_PENALTY * width, info, model, steps, key)

        learner, info = self.descend(self.learner, loss)
        return replace(self, learner=learner), info

    def check_networks(self, observation_space: Space, action_space: Space) -> None:
        self._rest.inputs_of(zeros(observation_space), zeros(action_space))
        conform(self.planner.init().action, zeros(action_space), "planner.init().action")
