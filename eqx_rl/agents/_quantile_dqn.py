"""Q-learning of quantiles of returns."""

from typing import final

import optax
from jaxtyping import Array

from ..core._data import Extras
from ..core._learner import Optimizer
from ..core._schedules import Schedule
from ..losses._distributional import quantile_loss
from ..losses._n_step import NStep
from ..losses._td import bootstrapped
from ..networks._roles import ValueFunction
from ..support._arguments import as_coefficient
from ..support._types import Coefficient, Count, Counts, Number, Scalar
from ._learning import AuxLoss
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
        huber_delta: Errors below it are smoothed; 0 gives plain quantile regression.

    The other arguments are those of `DQN`.
    """

    huber_delta: Coefficient
    _value_networks = "q_network", "target_network"
    _axes = "actions", "atoms"

    def __init__(
        self,
        q_network: ValueFunction,
        *,
        learning_rate: Schedule = 1e-3,
        gamma: Number = 0.99,
        n_steps: Counts | None = None,
        epsilon: Schedule | None = None,
        hold_noise: Count = 64,
        double: bool = True,
        huber_delta: Number = 1.0,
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
        self.huber_delta = as_coefficient(huber_delta, "huber_delta", high=1e30)

    def _value(self, output: Array) -> Scalar:
        return output.mean()

    def _loss(self, output: Array, ahead: NStep, next_output: Array, extras: Extras) -> Scalar:
        targets = bootstrapped(ahead.reward, ahead.discount, next_output)
        return quantile_loss(output, targets, self.huber_delta)
