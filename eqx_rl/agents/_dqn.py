"""Deep Q-learning."""

import math
from typing import final

import optax
from jaxtyping import Array

from ..core._data import Extras
from ..core._learner import Optimizer
from ..core._schedules import Schedule
from ..losses._n_step import NStep
from ..losses._td import bootstrapped, td_loss
from ..networks._roles import ValueFunction
from ..support._arguments import as_coefficient
from ..support._types import Coefficient, Count, Counts, Number, Scalar
from ._learning import AuxLoss
from ._q_learning import AbstractQAgent
from ._sequence_replay import SequenceReplay


@final
class DQN(AbstractQAgent):
    """Deep Q-learning (Mnih et al., 2015), by default with double targets.

    The loss of a sample is the sum over `n` in `n_steps` of
    `huber(Q(s, a) - (R_n + gamma**n * Q_target(s_n, argmax Q(s_n))))`, without the last
    term if the episode terminates.

    Args:
        q_network: Any module for which `q_network(obs)` is `[actions]`. If it takes a `key`, it is
            given one whenever the agent explores or learns.
        learning_rate: A number or a schedule. Schedules count calls of `update`.
        gamma: The discount, from 0 to 1.
        n_steps: The length of the return, or several lengths whose losses are summed. Longer ones
            spread rewards faster, and are not corrected for being off-policy. By default it is 6,
            or as many as a batch of shorter windows has.
        epsilon: The chance of a random action, as a number or a schedule. By default it stays
            at 1 until a batch has a termination or unequal rewards, and then falls to 0.01 over
            2,500 updates.
        hold_noise: A run repeats a random action for up to so many steps; see `HeldNoise`.
        double: Whether the online network, rather than the target, chooses the next action.
        huber_delta: The error at which the loss turns from quadratic to linear. By default it
            never does. A linear loss discounts rare, large errors, such as those at a termination,
            which are all that keeps the values from growing without end.
        tau: How far the target network moves towards the online one; 1 copies it.
        target_period: The number of updates between those moves.
        optimizer: A function from the learning rate to an optax transformation.
        max_grad_norm: If given, gradients with a larger global norm are scaled down to it.
        aux_loss: `aux_loss(q_network, transitions, key)` gives a scalar that is added to the loss.
        sequence_length: With a `RecurrentEncoder`, a sample is a sequence of this many steps, which
            is as far back as a gradient goes; by default 32. The next three also need a memory.
        burn_in: The steps before a sequence that only bring its stored memory up to date; by
            default 8.
        stride: Sequences begin, and the buffer keeps the memory, only every so many steps; by
            default half of `sequence_length`.
        priority_mix: A sequence's priority is this share of its largest loss, and the rest of its
            mean loss; by default 0.9.

    Example:
        ```python
        agent = rl.DQN(rl.QNetwork(env.observation_space, env.action_space, key=key), n_steps=3)
        action = agent.act(jnp.zeros(4), key=key, explore=False)
        ```
    """

    huber_delta: Coefficient
    _value_networks = "q_network", "target_network"

    def __init__(
        self,
        q_network: ValueFunction,
        *,
        learning_rate: Schedule = 5e-4,
        gamma: Number = 0.99,
        n_steps: Counts | None = None,
        epsilon: Schedule | None = None,
        hold_noise: Count = 64,
        double: bool = True,
        huber_delta: Number = math.inf,
        tau: Number = 1.0,
        target_period: Number = 50,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = None,
        aux_loss: AuxLoss | None = None,
        sequence_length: Count | None = None,
        burn_in: Count | None = None,
        stride: Count | None = None,
        priority_mix: Number | None = None,
    ):
        self._set_learner(q_network, learning_rate, optimizer, max_grad_norm, aux_loss)
        self._set_targets(gamma, n_steps, tau, target_period)
        self._set_choices(epsilon, double, hold_noise)
        self._sequences = SequenceReplay.of(
            q_network, sequence_length, burn_in, stride, priority_mix
        )
        self.huber_delta = as_coefficient(huber_delta, "huber_delta")

    def _value(self, output: Array) -> Scalar:
        return output

    def _loss(self, output: Array, ahead: NStep, next_output: Array, extras: Extras) -> Scalar:
        target = bootstrapped(ahead.reward, ahead.discount, next_output)
        return td_loss(output, target, self.huber_delta)
