"""Soft actor-critic."""

import functools
from typing import final

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import optax
from jaxtyping import Array

from ..backend._random import fused, split
from ..core._calls import call
from ..core._data import Transition
from ..core._learner import Learner, Optimizer, Schedule, Target
from ..losses._critic_terms import (
    ActorTerm,
    CriticLoss,
    CriticRegression,
    CriticTarget,
    MinimumTarget,
    SoftPolicyLoss,
)
from ..networks._distribution_actor import check_actor, with_method
from ..networks._parts import shared_parts, with_parts
from ..networks._roles import Critics, DistributionFunction, ReparameterizedActor
from ..support._arguments import as_coefficient, as_count, as_int32_leaf, as_n_steps
from ..support._types import Count, Counts, Key, Network, Number, Obs, Scalar
from ._actor_critic import CriticTerms
from ._exploration import NoiseHold
from ._learning import AuxLoss, as_aux_loss, chosen_term
from ._sequence_replay import SequenceReplay
from ._soft_actor_critic import AbstractSoftActorCritic, EntropyTuner, default_target_entropy


@final
class SAC(AbstractSoftActorCritic):
    """Soft actor-critic (Haarnoja et al., 2018), of which REDQ and DroQ are settings.

    With `a'` drawn from the actor, the critics learn the target
    `R_n + gamma**n * (min Q_target(s_n, a') - temperature * log pi(a' | s_n))`, and the actor
    minimises `temperature * log pi(a | s) - min Q(s, a)`.

    Args:
        actor: A `GaussianActor`; a module with the same call and `sample`; or one whose call
            returns a distrax distribution.
        critics: A `CriticEnsemble`, or a module for which `critics(obs, action, key=key)` is
            `[critics]`.
        learning_rate: For actor, critics and temperature. Schedules count calls of `update`.
        gamma: The discount, from 0 to 1.
        n_steps: The length of the return, or several lengths whose losses are summed. By default
            it is 3, or as many as a batch of shorter windows has.
        actor_period: Actor and temperature learn on every `actor_period`-th update.
        tau: How far the target critics move towards the critics at each update.
        temperature: The weight of the entropy; its first value if it is learned.
        learn_temperature: Whether the temperature steers the entropy to `target_entropy`.
        target_entropy: For actions scaled to [-1, 1]. By default, minus their dimension. For a
            distribution it is in the actions' own units, and the default is converted.
        num_target_critics: If given, the target's minimum is over this many critics, drawn anew
            for each batch. The critics must then take `only=indices`.
        pessimistic_actor: Whether the actor climbs the critics' minimum, as by default, or else
            their mean.
        hold_noise: A run keeps a draw of the actor's noise for up to so many steps; see
            `HeldNoise`.
        optimizer: A function from the learning rate to an optax transformation.
        max_grad_norm: If given, gradients with a larger global norm are scaled down to it.
        td_target: `td_target(sample)` for a `CriticSample`, in place of `MinimumTarget()`.
        td_loss: `td_loss(sample, target)` gives `[critics]`, in place of `CriticRegression()`.
        policy_loss: `policy_loss(sample)` for an `ActorSample`, in place of
            `SoftPolicyLoss(pessimistic_actor)`.
        aux_loss: `aux_loss((actor, critics), transitions, key)` is added to the loss of each.
        share_encoder: As for `PPO`, except that only the critics' loss trains the shared encoder
            (Yarats et al., 2021). It may be a `RecurrentEncoder`, whose features the target critics
            then read too.
        sequence_length: With a memory, as for `DQN`. So are `burn_in`, `stride` and `priority_mix`.

    Example:
        ```python
        spaces = rl.Box(-1, 1, (3,)), rl.Box(-2, 2, (1,))
        agent = rl.SAC(rl.GaussianActor(*spaces, key=key), rl.CriticEnsemble(*spaces, key=key))
        ```
    """

    num_target_critics: int | None = eqx.field(static=True)
    has_cheap_update = True

    def __init__(
        self,
        actor: ReparameterizedActor | DistributionFunction,
        critics: Critics,
        *,
        learning_rate: Schedule = 1e-3,
        gamma: Number = 0.99,
        n_steps: Counts | None = None,
        actor_period: Number = 1,
        tau: Number = 0.01,
        temperature: Number = 1.0,
        learn_temperature: bool = True,
        target_entropy: Number | None = None,
        num_target_critics: Count | None = None,
        pessimistic_actor: bool | None = None,
        hold_noise: Count = 64,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = None,
        td_target: CriticTarget | None = None,
        td_loss: CriticLoss | None = None,
        policy_loss: ActorTerm | None = None,
        aux_loss: AuxLoss | None = None,
        share_encoder: bool | None = None,
        sequence_length: Count | None = None,
        burn_in: Count | None = None,
        stride: Count | None = None,
        priority_mix: Number | None = None,
    ):
        check_actor(actor, ("sample",), "rl.GaussianActor")
        self.learner = Learner(
            critics, learning_rate=learning_rate, optimizer=optimizer, max_grad_norm=max_grad_norm
        )
        self.aux_loss = as_aux_loss(aux_loss)
        self.shared = shared_parts(critics, actor, share_encoder)
        self.actor_learner = self.learner.follower(with_parts(actor, self.shared, None))
        self.actor_period = as_int32_leaf(actor_period, "actor_period")
        self.since_actor = jnp.zeros((), jnp.int32)
        self.noise_hold = NoiseHold(hold_noise)
        self.target = Target(self.critics, tau=tau)
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        self.n_steps = as_n_steps(self.default_n_steps if n_steps is None else n_steps)
        self.sequences = SequenceReplay.of(critics, sequence_length, burn_in, stride, priority_mix)
        self.takes_short_windows = n_steps is None and self.sequences is None
        self.td_target = chosen_term(td_target, "td_target(sample)", MinimumTarget)
        self.td_loss = chosen_term(td_loss, "td_loss(sample, target)", CriticRegression)
        if target_entropy is None:
            target_entropy = default_target_entropy(
                actor, critics, -1.0, is_needed=learn_temperature
            )
        self.entropy_tuner = EntropyTuner(temperature, target_entropy, learns=learn_temperature)
        self.num_target_critics = _as_subset_size(num_target_critics, critics)
        self.policy_loss = chosen_term(
            policy_loss, "policy_loss(sample)", SoftPolicyLoss, pessimistic_actor=pessimistic_actor
        )

    def critic_terms(
        self, critics: Network, windows: Transition, mask: Array, key: Key, batch_key: Key
    ) -> CriticTerms:
        next_values = functools.partial(self._next_values, batch_key=batch_key)
        return self.window_terms(critics, next_values, windows, mask, key)

    def _next_values(self, obs: Obs, key: Key, batch_key: Key) -> tuple[Array, Scalar]:
        action_key, dropout_key = split(key)
        action, log_prob = with_method(self.actor, "sample").sample(obs, key=action_key)
        subset = {}
        if self.num_target_critics is not None:
            order = jnp.argsort(jr.uniform(fused(batch_key), (self.critics.num_critics,)))
            subset["only"] = order[: self.num_target_critics]
        values = call(self.target_critics, obs, action, key=dropout_key, **subset)
        return values, log_prob


def _as_subset_size(value: Count | None, critics: Network) -> int | None:
    if value is None:
        return None
    size = as_count(value, "num_target_critics")
    if size > critics.num_critics:
        raise ValueError(
            f"Cannot take the minimum over {size} of {critics.num_critics} critics: lower "
            "`num_target_critics` or raise `num_critics`."
        )
    return size
