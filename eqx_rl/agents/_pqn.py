"""Q-learning without replay or a target network."""

import functools
from typing import final

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Integer

from ..core._calls import extra_key, map_batch
from ..core._data import Transition
from ..core._learner import Optimizer
from ..core._policy import Decision, Memory, check_single
from ..core._schedules import Schedule, as_schedule, value_at
from ..core._spaces import Space, unmask
from ..core._sums import mean_where
from ..losses._lambda_returns import batched_lambda_returns
from ..losses._td import double_q_value, greedy, take_action
from ..networks._layers import shares_noise
from ..networks._parts import inputs
from ..networks._recall import first_memory, recall
from ..networks._roles import ValueFunction
from ..support._arguments import as_count
from ..support._tree import replace
from ..support._types import Count, Key, Number, Obs, Scalar, Tree
from ._base import AbstractOnPolicyAgent
from ._epochs import AbstractEpochAgent
from ._exploration import (
    count_informed,
    default_epsilon,
    epsilon_greedy,
    first_need,
    needs_held_noise,
)
from ._learning import AuxLoss, ValueMetrics, explained_variance, value_limit
from ._q_learning import check_q_values, network_outputs


@final
class PQNInfo(ValueMetrics):
    """The report on one update: means over its minibatches.

    Attributes:
        loss: Half the squared error.
        q_value: The value of the actions taken.
        explained_variance: The share of the returns' variance that those values account for.
    """

    loss: Float[Array, "*members"]
    q_value: Float[Array, "*members"]
    explained_variance: Float[Array, "*members"]


@final
class PQN(AbstractOnPolicyAgent, AbstractEpochAgent):
    """Parallelised Q-learning (Gallici et al., 2025): epsilon-greedy, with Q(lambda) targets.

    It minimises `(Q(s, a) - G)**2 / 2`, where `G` is the lambda-return under `V = max Q`, fixed at
    the start of an update. Many environments stand in for a buffer, and layer norm for a target
    network.

    Args:
        q_network: `QNetwork(..., layer_norm=True)`, or any module for which `q_network(obs)` is
            `[actions]`. If it takes a `key`, it is given one in exploring and in gradient steps.
        epsilon: The chance of a random action, as a number or a schedule. By default it stays at
            1 until a rollout has a termination or unequal rewards, and then falls to 0.1 over 100
            updates.

    The other arguments are those of `PPO`.
    """

    epsilon: Schedule
    hold_noise: int = eqx.field(static=True)
    _informed_updates: Integer[Array, "*members"] | None
    _needs_held_noise: Bool[Array, "*members"] | None
    _value_networks = ("q_network",)

    def __init__(
        self,
        q_network: ValueFunction,
        *,
        learning_rate: Schedule = 1e-3,
        gamma: Number = 0.99,
        lambda_: Number = 0.85,
        epsilon: Schedule | None = None,
        hold_noise: Count = 64,
        num_epochs: Count = 4,
        num_minibatches: Count | None = None,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = 10.0,
        aux_loss: AuxLoss | None = None,
        sequence_length: Count | None = None,
    ):
        self._set_learner(q_network, learning_rate, optimizer, max_grad_norm, aux_loss)
        self._set_epochs(gamma, lambda_, num_epochs, num_minibatches, sequence_length)
        self.hold_noise = as_count(hold_noise, "hold_noise")
        self._needs_held_noise = first_need(self.hold_noise)
        self._informed_updates = None
        if epsilon is None:
            epsilon, self._informed_updates = default_epsilon(0.1, 100)
        self.epsilon = as_schedule(epsilon, "epsilon", high=1.0)

    @property
    def q_network(self) -> Tree:
        """The network that learns."""
        return self._learner.model

    def q_values(self, obs: Obs, memory: Memory = None) -> Float[Array, " actions"]:
        """The expected return of each action, legal or not, in one observation.

        A recurrent agent needs the `memory` that `step` would be given with it.
        """
        check_single(self, "q_values")
        return _q_values(*recall(self.q_network, obs, memory)[:2], None)

    def start(self, *, key: Key) -> Memory:
        return first_memory(self.q_network)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        check_single(self, "step")
        noise_key = extra_key(key) if explore else None
        network, obs, next_memory = recall(self.q_network, obs, memory, noise_key)
        values, legal = _q_values(network, obs, noise_key), unmask(obs)[1]
        if not explore:
            return greedy(values, legal), next_memory, None
        count = self.updates if self._informed_updates is None else self._informed_updates
        action = epsilon_greedy(values, value_at(self.epsilon, count), legal, key=key)
        return action, next_memory, {"memory": memory} if self._is_recurrent else None

    def update(self, transitions: Transition, *, key: Key) -> tuple["PQN", PQNInfo]:
        """Several epochs over steps `[steps, envs]`."""
        check_single(self, "update")
        network, seen = self._replayed(transitions)
        value = functools.partial(_best_value, network)
        returns = batched_lambda_returns(seen, value, self.gamma, self.lambda_)
        learner, info = self._train_on_rollout((transitions, returns), key)
        limit = value_limit(transitions.reward, self.gamma)
        informed = count_informed(self._informed_updates, transitions, transitions.active)
        holds = needs_held_noise(transitions, self.hold_noise)
        agent = self._updated(learner, _informed_updates=informed, _needs_held_noise=holds)
        return agent, replace(info, value_limit=limit)

    def _loss(self, network: Tree, minibatch: Tree, key: Key) -> tuple[Scalar, PQNInfo]:
        def value(step: Transition, key: Key) -> Scalar:
            return take_action(_q_values(network, step.obs, key), step.action)

        steps, targets = minibatch
        values = map_batch(value, steps, key=key, shared_key=shares_noise(network))
        errors = values - targets
        loss = mean_where(errors**2 / 2, steps.active)
        info = PQNInfo(
            loss,
            mean_where(values, steps.active),
            explained_variance(errors, targets, steps.active),
            td_error=mean_where(jnp.abs(errors), steps.active),
        )
        return self._with_aux_loss(loss, info, network, steps, key)

    def _check_networks(self, observation_space: Space, action_space: Space) -> None:
        check_q_values(self, observation_space, action_space)


def _best_value(network: Tree, obs: Obs) -> Scalar:
    values = _q_values(network, obs, None)
    return double_q_value(values, values, unmask(obs)[1])


def _q_values(network: Tree, obs: Obs, key: Key | None) -> Float[Array, " actions"]:
    return network_outputs(network, inputs(obs), key, ("actions",))
