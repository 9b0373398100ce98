"""Q-learning without replay or a target network."""

import functools
from typing import final

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Integer

from ..core._calls import check_single, extra_key, map_batch
from ..core._data import Transition, unmask
from ..core._learner import Learner, LinearSchedule, Optimizer, Schedule
from ..core._policy import Decision, Memory
from ..core._spaces import Space
from ..core._sums import mean_where
from ..losses._rollout_terms import LambdaReturns, RolloutTarget, ValuedRollout
from ..losses._td import double_q_value, greedy, take_action
from ..networks._encoder import network_inputs
from ..networks._mlp import shares_noise
from ..networks._recall import first_memory, has_memory, recall, refuse_without_memory
from ..networks._roles import ValueFunction
from ..support._arguments import as_coefficient
from ..support._tree import replace
from ..support._types import Coefficient, Count, Key, Network, Number, Obs, Scalar, Tree
from ._base import AbstractOnPolicyAgent
from ._epochs import Epochs, replayed
from ._exploration import (
    AbstractExploration,
    EpsilonGreedy,
    NoiseHold,
    chosen_exploration,
    explored_action,
)
from ._learning import (
    AbstractLearningAgent,
    AuxLoss,
    ValueMetrics,
    as_aux_loss,
    checked_term,
    chosen_term,
    explained_variance,
    setting_at,
    value_limit,
)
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
class PQN(AbstractOnPolicyAgent, AbstractLearningAgent):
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
        lambda_: As for `PPO`, but by default 0.85.
        exploration: As for `DQN`.

    The other arguments are those of `PPO`.
    """

    updates: Integer[Array, "*members"]
    gamma: Coefficient
    epochs: Epochs
    td_target: RolloutTarget
    exploration: AbstractExploration
    noise_hold: NoiseHold
    value_networks = ("q_network",)

    lambda_ = setting_at("td_target.lambda_")
    num_epochs = setting_at("epochs.num_epochs")
    num_minibatches = setting_at("epochs.num_minibatches")
    sequence_length = setting_at("epochs.sequence_length")
    epsilon = setting_at("exploration.epsilon")
    hold_noise = setting_at("noise_hold.hold_noise")

    def __init__(
        self,
        q_network: ValueFunction,
        *,
        learning_rate: Schedule = 1e-3,
        gamma: Number = 0.99,
        lambda_: Number | None = None,
        epsilon: Schedule | None = None,
        hold_noise: Count = 64,
        num_epochs: Count = 4,
        num_minibatches: Count | None = None,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = 10.0,
        exploration: AbstractExploration | None = None,
        td_target: RolloutTarget | None = None,
        aux_loss: AuxLoss | None = None,
        sequence_length: Count | None = None,
    ):
        self.learner = Learner(
            q_network, learning_rate=learning_rate, optimizer=optimizer, max_grad_norm=max_grad_norm
        )
        self.aux_loss = as_aux_loss(aux_loss)
        self.updates = jnp.zeros((), jnp.int32)
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        self.epochs = Epochs(num_epochs, num_minibatches, sequence_length)
        if not has_memory(self.learner.model):
            refuse_without_memory(sequence_length=sequence_length)
        self.td_target = chosen_term(
            td_target,
            "td_target(rollout)",
            functools.partial(LambdaReturns, lambda_=0.85),
            lambda_=lambda_,
        )
        default = EpsilonGreedy(LinearSchedule(1.0, 0.1, 100), waits=True)
        self.exploration = chosen_exploration(exploration, epsilon, default=default)
        self.noise_hold = NoiseHold(hold_noise)

    def held_steps(self) -> int | Integer[Array, "..."]:
        return self.noise_hold.held_steps()

    def minibatch_sizes(self, horizon: int, num_envs: int) -> list[int]:
        return [self.epochs.minibatch_size(self.learner.model, horizon, num_envs)]

    @property
    def q_network(self) -> Network:
        """The network that learns."""
        return self.learner.model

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
        noise_key = extra_key(key, "noise") if explore else None
        network, obs, next_memory = recall(self.q_network, obs, memory, noise_key)
        values = _q_values(network, obs, noise_key)
        if not explore:
            return greedy(values, unmask(obs)[1]), next_memory, None
        action = explored_action(self.exploration, values, obs, self.updates, key)
        if has_memory(self.q_network):
            extras = {"memory": memory}
        else:
            extras = None
        return action, next_memory, extras

    def update(self, transitions: Transition, *, key: Key) -> tuple["PQN", PQNInfo]:
        """Several epochs over steps `[steps, envs]`."""
        check_single(self, "update")
        network, seen = replayed(self.q_network, transitions)
        rollout = ValuedRollout.of(seen, functools.partial(_best_value, network), self.gamma)
        rollout = replace(rollout, steps=transitions)
        returns = checked_term(self.td_target(rollout), rollout.values.shape, "td_target")
        learner, info = self.epochs.train(
            self.descend, self.learner, self._loss, (transitions, returns), key=key
        )
        agent = replace(
            self,
            learner=learner,
            updates=optax.safe_increment(self.updates),
            exploration=self.exploration.after_update(transitions, transitions.active),
            noise_hold=self.noise_hold.after_update(transitions),
        )
        return agent, replace(info, value_limit=value_limit(transitions.reward, self.gamma))

    def _loss(self, network: Network, minibatch: Tree, key: Key) -> tuple[Scalar, PQNInfo]:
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
        return self.with_aux_loss(loss, info, network, steps, key)

    def check_networks(self, observation_space: Space, action_space: Space) -> None:
        check_q_values(self, observation_space, action_space)


def _best_value(network: Network, obs: Obs) -> Scalar:
    values = _q_values(network, obs, None)
    return double_q_value(values, values, unmask(obs)[1])


def _q_values(network: Network, obs: Obs, key: Key | None) -> Float[Array, " actions"]:
    return network_outputs(network, network_inputs(obs), key, ("actions",))
