"""Soft actor-critic with batch-normalised critics."""

from typing import final

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from ..backend._random import split
from ..core._calls import map_batch
from ..core._data import Transition, first_steps, with_finite_ends
from ..core._learner import Learner, LinearSchedule, Optimizer, Schedule, Target
from ..losses._critic_terms import (
    ActorTerm,
    CriticLoss,
    CriticRegression,
    CriticTarget,
    MixtureTarget,
    SoftPolicyLoss,
)
from ..losses._td import NStep, multi_n_step
from ..networks._distribution_actor import check_actor, with_method
from ..networks._parts import shared_parts, with_parts
from ..networks._roles import Critics, DistributionFunction, ReparameterizedActor
from ..support._arguments import as_coefficient, as_int32_leaf, as_n_steps
from ..support._tree import concatenate
from ..support._types import Action, Count, Counts, Key, Network, Number, Obs, Scalar
from ._actor_critic import CriticTerms
from ._critic_outputs import atoms_of, critic_outputs
from ._exploration import NoiseHold
from ._learning import AuxLoss, as_aux_loss, chosen_term, setting_at
from ._sequence_replay import SequenceReplay
from ._soft_actor_critic import AbstractSoftActorCritic, EntropyTuner, default_target_entropy


@final
class XQC(AbstractSoftActorCritic):
    """XQC (Palenicek et al., 2025), of which CrossQ (Bhatt et al., 2024) is a setting.

    It is `SAC`, except that `(s, a)` and `(s_n, a')` pass through the critics as one batch, and
    through their targets too, so that batch norm treats both alike. Critics with atoms learn the
    targets' distribution, by `categorical_loss`. Put the agent in `ScaledRewards`, with the
    critics' `max_value` as `max_return`, so that returns fit the atoms.

    Args:
        actor: As for `SAC`. XQC's has `batch_norm` and `weight_norm`.
        critics: As for `SAC`. XQC's have `batch_norm`, `weight_norm` and `num_atoms`, and CrossQ's
            only the first. Your own may have `atoms`, and logits from `outputs(obs, action)`.
        learning_rate: By default it falls from 0.002 to 0.0002 over 96,000 updates, and stays.
        n_steps: As for `SAC`, but by default 2.
        tau: As for `SAC`, or `None` for no target critics, as in CrossQ.
        pessimism: At 1 the critics learn from the target with the lowest mean, at 0 from the
            average of the targets, and in between from a mixture of the two. By default it is 0.3.
        td_target: As for `SAC`, in place of `MixtureTarget(pessimism)`. For critics with atoms it
            gives a `ReturnDistribution`.
        target_entropy: By default half of `SAC`'s, for actions scaled to [-1, 1].

    The other arguments are those of `SAC`.

    Example:
        ```python
        spaces, norms = (rl.Box(-1, 1, (3,)), rl.Box(-2, 2, (1,))), {"batch_norm": True}
        critics = rl.CriticEnsemble(*spaces, **norms, num_atoms=101, key=key)
        agent = rl.XQC(rl.GaussianActor(*spaces, **norms, key=key), critics)
        ```
    """

    pessimism = setting_at("td_target.pessimism")
    default_n_steps = 2
    has_cheap_update = True

    def __init__(
        self,
        actor: ReparameterizedActor | DistributionFunction,
        critics: Critics,
        *,
        learning_rate: Schedule | None = None,
        gamma: Number = 0.99,
        n_steps: Counts | None = None,
        actor_period: Number = 3,
        tau: Number | None = 0.01,
        pessimism: Number | None = None,
        temperature: Number = 0.01,
        learn_temperature: bool = True,
        target_entropy: Number | None = None,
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
        if learning_rate is None:
            learning_rate = LinearSchedule(2e-3, 2e-4, 96_000)
        self.learner = Learner(
            critics, learning_rate=learning_rate, optimizer=optimizer, max_grad_norm=max_grad_norm
        )
        self.aux_loss = as_aux_loss(aux_loss)
        self.shared = shared_parts(critics, actor, share_encoder)
        self.actor_learner = self.learner.follower(with_parts(actor, self.shared, None))
        self.actor_period = as_int32_leaf(actor_period, "actor_period")
        self.since_actor = jnp.zeros((), jnp.int32)
        self.noise_hold = NoiseHold(hold_noise)
        if tau is None:
            self.target = None
        else:
            self.target = Target(self.critics, tau=tau)
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        self.n_steps = as_n_steps(self.default_n_steps if n_steps is None else n_steps)
        self.sequences = SequenceReplay.of(critics, sequence_length, burn_in, stride, priority_mix)
        self.takes_short_windows = n_steps is None and self.sequences is None
        self.td_target = chosen_term(
            td_target, "td_target(sample)", MixtureTarget, pessimism=pessimism
        )
        self.td_loss = chosen_term(td_loss, "td_loss(sample, target)", CriticRegression)
        if target_entropy is None:
            target_entropy = default_target_entropy(
                actor, critics, -0.5, is_needed=learn_temperature
            )
        self.entropy_tuner = EntropyTuner(temperature, target_entropy, learns=learn_temperature)
        self.policy_loss = chosen_term(
            policy_loss, "policy_loss(sample)", SoftPolicyLoss, pessimistic_actor=pessimistic_actor
        )

    def critic_terms(
        self, critics: Network, windows: Transition, mask: Array, key: Key, batch_key: Key
    ) -> CriticTerms:
        action_key, target_key = split(batch_key)
        steps = first_steps(windows)
        size = len(mask)
        actor = with_method(self.actor, "sample")

        def look_ahead(window: Transition, mask: Array) -> list[NStep]:
            return multi_n_step(window, self.gamma, mask, self.n_steps)

        def draw(obs: Obs, key: Key) -> tuple[Action, Scalar]:
            return actor.sample(obs, key=key)

        ahead = concatenate(*jax.vmap(look_ahead)(with_finite_ends(windows), mask))
        next_actions, log_probs = map_batch(draw, ahead.next_obs, key=action_key)
        outputs, next_outputs = critic_outputs(
            critics,
            None if self.target is None else self.target_critics,
            (steps.obs, steps.action),
            (ahead.next_obs, next_actions),
            as_one_batch=True,
            key=key,
            target_key=target_key,
        )

        def by_length(x: Array) -> Array:
            return x.reshape(len(self.n_steps), size, *x.shape[1:])

        ahead, next_values, log_probs = jax.tree.map(by_length, (ahead, next_outputs, log_probs))
        each_length = jax.vmap(self.sample_terms, (None, 0, None, 0, 0, None))
        each_sample = jax.vmap(each_length, (0, 1, 0, 1, 1, None))
        atoms = atoms_of(self.critics)
        return each_sample(steps, ahead, outputs, next_values, log_probs, atoms)
