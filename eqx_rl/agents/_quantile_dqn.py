"""Q-learning of quantiles of returns."""

from typing import final

import optax

from ..core._learner import Learner, Optimizer, Schedule, Target
from ..losses._distributional import QuantileLoss
from ..losses._td import GreedyTarget, QLoss, QTarget
from ..networks._recall import has_memory
from ..networks._roles import ValueFunction
from ..support._arguments import as_coefficient, as_int32_leaf, as_n_steps
from ..support._types import Count, Counts, Number
from ._exploration import AbstractExploration, NoiseHold, chosen_exploration
from ._learning import AuxLoss, as_aux_loss, chosen_term, setting_at
from ._q_learning import AbstractQAgent
from ._sequence_replay import SequenceReplay


@final
class QuantileDQN(AbstractQAgent):
    """Q-learning of evenly spaced quantiles of the return (QR-DQN; Dabney et al., 2018).

    Unlike `CategoricalDQN` it needs no range of returns. The loss, and the priority, of a sample
    is `quantile_loss`.

    Args:
        q_network: Any module for which `q_network(obs)` is `[actions, quantiles]`, such as
            `QNetwork(..., num_atoms=32)`.
        huber_delta: Errors below it are smoothed; by default 1, and 0 gives plain quantile
            regression.
        td_target: As for `DQN`, but it gives `[quantiles]`.

    The other arguments are those of `DQN`.
    """

    huber_delta = setting_at("td_loss.huber_delta")
    output_axes = "actions", "atoms"

    def __init__(
        self,
        q_network: ValueFunction,
        *,
        learning_rate: Schedule = 1e-3,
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
            td_loss, "td_loss(sample, target)", QuantileLoss, huber_delta=huber_delta
        )
        self.sequences = SequenceReplay.of(
            q_network, sequence_length, burn_in, stride, priority_mix
        )
