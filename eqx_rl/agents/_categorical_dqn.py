"""Q-learning of categorical distributions of returns."""

import math
from typing import final

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from ..core._data import Extras
from ..core._learner import Optimizer
from ..core._schedules import Schedule
from ..losses._distributional import categorical_loss
from ..losses._n_step import NStep
from ..losses._td import bootstrapped
from ..networks._roles import ValueFunction
from ..support._arguments import as_coefficient
from ..support._tracing import concrete_values
from ..support._types import Coefficient, Count, Counts, Number, Scalar
from ._learning import AuxLoss
from ._q_learning import AbstractQAgent
from ._sequence_replay import SequenceReplay


@final
class CategoricalDQN(AbstractQAgent):
    """Q-learning of the probabilities of evenly spaced returns (C51; Bellemare et al., 2017).

    With a dueling, noisy network, `n_steps=3` and a prioritized buffer it is Rainbow (Hessel et
    al., 2018). The loss, and the priority, of a sample is `categorical_loss`.

    Args:
        q_network: Any module for which `q_network(obs)` is logits `[actions, atoms]`, such as
            `QNetwork(..., num_atoms=51)`.
        v_min: The lowest discounted return that can be represented.
        v_max: The highest. Returns outside the two are clipped, so let them cover the task's.

    The other arguments are those of `DQN`.
    """

    v_min: Coefficient
    v_max: Coefficient
    _axes = "actions", "atoms"

    def __init__(
        self,
        q_network: ValueFunction,
        *,
        v_min: Number,
        v_max: Number,
        learning_rate: Schedule = 1e-3,
        gamma: Number = 0.99,
        n_steps: Counts | None = None,
        epsilon: Schedule | None = None,
        hold_noise: Count = 64,
        double: bool = True,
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
        self.v_min = as_coefficient(v_min, "v_min", low=-math.inf)
        self.v_max = as_coefficient(v_max, "v_max", low=-math.inf)
        if not all(0 < width < math.inf for width in concrete_values(self.v_max - self.v_min)):
            raise ValueError(
                f"`v_min` must be below `v_max`, both finite, got {v_min} and {v_max}."
            )

    def _atoms(self, logits: Array) -> Array:
        if len(logits) < 2:
            raise ValueError(
                "A categorical distribution needs at least 2 atoms: raise `num_atoms`."
            )
        return jnp.linspace(self.v_min, self.v_max, len(logits))

    def _value(self, output: Array) -> Scalar:
        return jnp.sum(jax.nn.softmax(output) * self._atoms(output))

    def _loss(self, output: Array, ahead: NStep, next_output: Array, extras: Extras) -> Scalar:
        atoms = self._atoms(output)
        # After a termination every atom lands on the reward, whatever the next logits are.
        probs = jax.nn.softmax(jnp.where(ahead.discount == 0, 0, next_output))
        targets = bootstrapped(ahead.reward, ahead.discount, atoms)
        return categorical_loss(output, atoms, probs, targets)
