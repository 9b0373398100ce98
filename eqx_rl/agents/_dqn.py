"""Deep Q-learning."""

from typing import final

import optax

from ..core._learner import Learner, Optimizer, Schedule, Target
from ..losses._td import GreedyTarget, HuberLoss, QLoss, QTarget
from ..networks._recall import has_memory
from ..networks._roles import ValueFunction
from ..support._arguments import as_coefficient, as_int32_leaf, as_n_steps
from ..support._types import Count, Counts, Number
from ._exploration import AbstractExploration, NoiseHold, chosen_exploration
from ._learning import AuxLoss, as_aux_loss, chosen_term, setting_at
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
        double: Whether the online network chooses the next action, as by default, or the target.
        huber_delta: The error at which the loss turns from quadratic to linear; by default none.
        tau: How far the target network moves towards the online one; 1 copies it.
        target_period: The number of updates between those moves.
        optimizer: A function from the learning rate to an optax transformation.
        max_grad_norm: If given, gradients with a larger global norm are scaled down to it.
        exploration: An `AbstractExploration`, in place of `EpsilonGreedy(epsilon)`.
        td_target: `td_target(sample)` for a `QSample`, in place of `GreedyTarget(double)`.
        td_loss: `td_loss(sample, target)`, in place of `HuberLoss(huber_delta)`.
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

    huber_delta = setting_at("td_loss.huber_delta")

    def __init__(
        self,
        q_network: ValueFunction,
        *,
        learning_rate: Schedule = 5e-4,
        gamma: Number = 0.99,
        n_steps: Counts | None = None,
        epsilon: Schedule | None = None,
        hold_noise: Count = 64,
        double: bool | None = None,
        huber_delta: Number | None = None,
        tau: Number = 1.0,
        target_period: Number = 50,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = None,
        exploration: AbstractExploration | None = None,
        td_target: QTarget | None = None,
        td_loss: QLoss | None = None,
        aux_loss: AuxLoss | None = None,
        sequence_length: Count | None = None,
        burn_in: Count | None = None,
        stride: Count | None = None,
        priority_mix: Number | None = None,
    ):
        self.learner = Learner(
            q_network, learning_rate=learning_rate, optimizer=optimizer, max_grad_norm=max_grad_norm
        )
        self.aux_loss = as_aux_loss(aux_loss)
        self.target = Target(
            self.learner.model, tau=tau, period=as_int32_leaf(target_period, "target_period")
        )
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        self.n_steps = as_n_steps(self.default_n_steps if n_steps is None else n_steps)
        self.takes_short_windows = n_steps is None and not has_memory(q_network)
        self.exploration = chosen_exploration(
            exploration, epsilon, default=self.default_exploration()
        )
        self.noise_hold = NoiseHold(hold_noise)
        self.td_target = chosen_term(td_target, "td_target(sample)", GreedyTarget, double=double)
        self.td_loss = chosen_term(
            td_loss, "td_loss(sample, target)", HuberLoss, huber_delta=huber_delta
        )
        self.sequences = SequenceReplay.of(
            q_network, sequence_length, burn_in, stride, priority_mix
        )
