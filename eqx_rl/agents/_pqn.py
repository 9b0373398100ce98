"""Q-learning without replay or a target network."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Integer

from ..core._arguments import as_coefficient, as_count
from ..core._data import Transition, flatten_steps
from ..core._learner import Learner, Optimizer, as_max_grad_norm
from ..core._policy import check_single
from ..core._schedules import LinearSchedule, Schedule, as_schedule, value_at
from ..core._spaces import unmask
from ..core._tree import replace
from ..core._types import (
    Action,
    Coefficient,
    Count,
    Extras,
    Key,
    Memory,
    Number,
    Obs,
    Scalar,
    Space,
)
from ..losses._lambda_returns import returns_of_envs
from ..losses._td import double_q_value, greedy, take_action
from ._base import AbstractOnPolicyAgent
from ._descent import AbstractDescending, bare_learner, over_minibatches
from ._exploration import epsilon_greedy
from ._q_learning import check_q_values, inputs, network_outputs


@final
class PQNInfo(eqx.Module):
    """The report on one update: the mean `loss`, and the mean value of the actions taken."""

    loss: Float[Array, "*members"]
    q_value: Float[Array, "*members"]


@final
class PQN(AbstractOnPolicyAgent, AbstractDescending):
    """Parallelised Q-learning (Gallici et al., 2025): epsilon-greedy, with Q(lambda) targets.

    It minimises `(Q(s, a) - G)**2 / 2`, where `G` is the lambda-return under `V = max Q`, fixed at
    the start of an update. Many environments stand in for a buffer, and layer norm for a target
    network.

    Args:
        q_network: `QNetwork(..., layer_norm=True)`, or any module for which `q_network(obs)` is
            `[actions]`. It is given no key, so noise and dropout stay off.
        epsilon: The chance of a random action, as a number or a schedule. By default it falls from
            1 to 0.05 over 100 updates.

    The other arguments are those of `PPO`.
    """

    _learner: Learner
    updates: Integer[Array, "*members"]
    learning_rate: Schedule
    max_grad_norm: Coefficient | None
    gamma: Coefficient
    lambda_: Coefficient
    epsilon: Schedule
    num_epochs: int = eqx.field(static=True)
    num_minibatches: int = eqx.field(static=True)

    def __init__(
        self,
        q_network: Callable[..., Any],
        *,
        learning_rate: Schedule = 3e-4,
        gamma: Number = 0.99,
        lambda_: Number = 0.65,
        epsilon: Schedule | None = None,
        num_epochs: Count = 4,
        num_minibatches: Count = 4,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = 10.0,
    ):
        self._learner = bare_learner(q_network, optimizer, learning_rate)
        self.updates = jnp.zeros((), jnp.int32)
        self.learning_rate = as_schedule(learning_rate, "learning_rate")
        self.max_grad_norm = as_max_grad_norm(max_grad_norm)
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        self.lambda_ = as_coefficient(lambda_, "lambda_", high=1.0)
        epsilon = LinearSchedule(1.0, 0.05, 100) if epsilon is None else epsilon
        self.epsilon = as_schedule(epsilon, "epsilon", high=1.0)
        self.num_epochs = as_count(num_epochs, "num_epochs")
        self.num_minibatches = as_count(num_minibatches, "num_minibatches")

    @property
    def q_network(self) -> Any:
        """The network that learns."""
        return self._learner.model

    def q_values(self, obs: Obs) -> Float[Array, " actions"]:
        """The expected return of each action, legal or not, in one observation."""
        check_single(self, "q_values")
        return _q_values(self.q_network, obs)

    def step(
        self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True
    ) -> tuple[Action, Memory, Extras]:
        values, legal = self.q_values(obs), unmask(obs)[1]
        if not explore:
            return greedy(values, legal), None, None
        epsilon = value_at(self.epsilon, self.updates)
        return epsilon_greedy(values, epsilon, legal, key=key), None, None

    def _value(self, obs: Obs) -> Scalar:
        values = self.q_values(obs)
        return double_q_value(values, values, unmask(obs)[1])

    def update(self, transitions: Transition, *, key: Key) -> tuple["PQN", PQNInfo]:
        """Several epochs over steps `[steps, envs]`."""
        check_single(self, "update")
        returns = returns_of_envs(transitions, self._value, self.gamma, self.lambda_)
        learner, info = over_minibatches(
            lambda learner, minibatch: self._descend(learner, _loss, *minibatch),
            self._learner,
            flatten_steps((transitions.obs, transitions.action, returns)),
            num_epochs=self.num_epochs,
            num_minibatches=self.num_minibatches,
            key=key,
        )
        return replace(self, _learner=learner, updates=optax.safe_increment(self.updates)), info

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        check_q_values(self, observation_space, action_space)


def _q_values(network: Any, obs: Obs) -> Float[Array, " actions"]:
    return network_outputs(network, inputs(obs), None, ("actions",))


def _loss(network: Any, obs: Obs, actions: Array, targets: Array) -> tuple[Scalar, PQNInfo]:
    values = jax.vmap(lambda obs, a: take_action(_q_values(network, obs), a))(obs, actions)
    loss = jnp.mean((values - targets) ** 2 / 2)
    return loss, PQNInfo(loss, values.mean())
