"""Q-learning of quantiles of returns."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import optax
from jaxtyping import Array, Float

from ..core._arguments import as_coefficient, as_n_steps, as_period
from ..core._learner import Learner, Optimizer
from ..core._schedules import Schedule
from ..core._target import Target
from ..core._types import Coefficient, Extras, Key, Number, Obs, Scalar
from ..losses._distributional import quantile_loss
from ..losses._n_step import NStep
from ..losses._td import td_target
from ._q_learning import AbstractQAgent, as_epsilon, network_outputs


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

    _learner: Learner
    _target: Target
    gamma: Coefficient
    epsilon: Schedule
    huber_delta: Coefficient
    n_steps: tuple[int, ...] = eqx.field(static=True)
    double: bool = eqx.field(static=True)

    def __init__(
        self,
        q_network: Callable[..., Any],
        *,
        learning_rate: Schedule = 1e-3,
        gamma: Number = 0.99,
        n_steps: Any = 1,
        epsilon: Schedule | None = None,
        double: bool = True,
        huber_delta: Number = 1.0,
        tau: Number = 1.0,
        target_period: Number = 50,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = None,
    ):
        self._learner = Learner(
            q_network, learning_rate=learning_rate, optimizer=optimizer, max_grad_norm=max_grad_norm
        )
        self._target = Target(q_network, tau=tau, period=as_period(target_period, "target_period"))
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        self.epsilon = as_epsilon(epsilon)
        self.n_steps = as_n_steps(n_steps)
        self.double = double
        self.huber_delta = as_coefficient(huber_delta, "huber_delta", high=1e30)

    def _outputs(self, network: Any, obs: Obs, key: Key | None) -> Float[Array, "actions atoms"]:
        return network_outputs(network, obs, key, ("actions", "atoms"))

    def _value(self, output: Array) -> Scalar:
        return output.mean()

    def _loss(self, output: Array, ahead: NStep, next_output: Array, extras: Extras) -> Scalar:
        targets = td_target(ahead.reward, ahead.discount, next_output)
        return quantile_loss(output, targets, self.huber_delta)
