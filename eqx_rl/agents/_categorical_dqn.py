"""Q-learning of categorical distributions of returns."""

import math
from typing import final

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from ..core._learner import Learner, Optimizer, Schedule, Target
from ..losses._distributional import CategoricalLoss
from ..losses._td import GreedyTarget, QLoss, QTarget
from ..networks._recall import has_memory
from ..networks._roles import ValueFunction
from ..support._arguments import as_coefficient, as_int32_leaf, as_n_steps
from ..support._tracing import concrete_values
from ..support._types import Coefficient, Count, Counts, Number
from ._exploration import AbstractExploration, NoiseHold, chosen_exploration
from ._learning import AuxLoss, as_aux_loss, chosen_term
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
        td_target: As for `DQN`, but it gives a `ReturnDistribution`.

    The other arguments are those of `DQN`.
    """

    v_min: Coefficient
    v_max: Coefficient
    output_axes = "actions", "atoms"
    value_networks = ()  # They give logits, which have no unit.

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
        double: bool | None = None,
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
        self.td_loss = chosen_term(td_loss, "td_loss(sample, target)", CategoricalLoss)
        self.sequences = SequenceReplay.of(
            q_network, sequence_length, burn_in, stride, priority_mix
        )
        self.v_min = as_coefficient(v_min, "v_min", low=-math.inf)
        self.v_max = as_coefficient(v_max, "v_max", low=-math.inf)
        if not all(0 < width < math.inf for width in concrete_values(self.v_max - self.v_min)):
            raise ValueError(
                f"`v_min` must be below `v_max`, both finite, got {v_min} and {v_max}."
            )

    def atoms_of(self, outputs: Float[Array, "actions atoms"]) -> Float[Array, " atoms"]:
        num_atoms = outputs.shape[1]
        if num_atoms < 2:
            raise ValueError(
                "A categorical distribution needs at least 2 atoms: raise `num_atoms`."
            )
        return jnp.linspace(self.v_min, self.v_max, num_atoms)
