"""Twin delayed deep deterministic policy gradients."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from jaxtyping import Array

from ..backend._random import fused, split
from ..core._calls import call, extra_key
from ..core._data import Batch, Transition
from ..core._learner import (
    Learner,
    LinearSchedule,
    Optimizer,
    Schedule,
    Target,
    as_schedule,
    polyak,
    value_at,
)
from ..core._policy import Decision, Memory
from ..core._weights import Remainders, zero_remainders
from ..losses._critic_terms import (
    ActorSample,
    ActorTerm,
    CriticLoss,
    CriticRegression,
    CriticTarget,
    DeterministicPolicyLoss,
    MinimumTarget,
)
from ..networks._actors import squared_distance
from ..networks._parts import shared_parts, with_parts
from ..networks._roles import Critics, PerturbableActor
from ..support._arguments import as_coefficient, as_int32_leaf, as_n_steps
from ..support._tree import copy, replace
from ..support._types import Action, Coefficient, Count, Counts, Key, Network, Number, Obs
from ._actor_critic import AbstractActorCritic, ActorInfo, CriticTerms
from ._base import check_method
from ._exploration import NoiseHold
from ._learning import AuxLoss, as_aux_loss, checked_term, chosen_term, setting_at
from ._sequence_replay import SequenceReplay


@final
class TD3(AbstractActorCritic):
    """TD3 (Fujimoto et al., 2018).

    With `a'` the target actor's action plus clipped noise, the critics learn the target
    `R_n + gamma**n * min Q_target(s_n, a')`, and the actor climbs the first critic. The target
    actor moves whenever the actor does. Unlike in the paper, the target critics move at every
    update. All noise is in units of half the range of the actions.

    Args:
        actor: A `DeterministicActor`, or a module with the same call and `perturb`.
        exploration_noise: The standard deviation of the noise in acting; a number or a schedule.
            By default it falls from 1 to 0.1 over 10,000 updates.
        target_noise: That of the noise on the action in a target.
        noise_clip: The largest size of the latter noise.
        bc_alpha: If given, it is TD3+BC, for recorded data; see `DeterministicPolicyLoss`.
        normalize_bc: Likewise.
        policy_loss: As for `SAC`, in place of that.

    The other arguments are those of `SAC`.
    """

    _target_actor: Network
    _target_remainders: Remainders
    exploration_noise: Schedule
    target_noise: Coefficient
    noise_clip: Coefficient
    policy_loss: ActorTerm

    bc_alpha = setting_at("policy_loss.bc_alpha")
    normalize_bc = setting_at("policy_loss.normalize_bc")

    def __init__(
        self,
        actor: PerturbableActor,
        critics: Critics,
        *,
        learning_rate: Schedule = 1e-3,
        gamma: Number = 0.99,
        n_steps: Counts | None = None,
        actor_period: Number = 2,
        tau: Number = 0.01,
        exploration_noise: Schedule | None = None,
        target_noise: Number = 0.2,
        noise_clip: Number = 0.5,
        bc_alpha: Number | None = None,
        normalize_bc: bool | None = None,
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
        check_method(actor, "perturb", "actor", "rl.DeterministicActor")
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
        self._target_actor = copy(self.actor_learner.model)
        self._target_remainders = zero_remainders(self._target_actor)
        if exploration_noise is None:
            exploration_noise = LinearSchedule(1.0, 0.1, 10_000)
        self.exploration_noise = as_schedule(exploration_noise, "exploration_noise")
        self.target_noise = as_coefficient(target_noise, "target_noise")
        self.noise_clip = as_coefficient(noise_clip, "noise_clip")
        self.policy_loss = chosen_term(
            policy_loss,
            "policy_loss(sample)",
            DeterministicPolicyLoss,
            bc_alpha=bc_alpha,
            normalize_bc=normalize_bc,
        )

    @property
    def target_actor(self) -> Network:
        """The copy of `actor` that targets come from."""
        return with_parts(self._target_actor, self.shared, self.target_critics)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        obs, next_memory, extras = self.recall(obs, memory)
        action = call(self.reading.actor, obs)
        if not explore:
            return action, next_memory, None
        scale = value_at(self.exploration_noise, self.updates)
        return self.actor.perturb(action, scale * _noise(action, key)), next_memory, extras

    def critic_terms(
        self, critics: Network, windows: Transition, mask: Array, key: Key, batch_key: Key
    ) -> CriticTerms:
        return self.window_terms(critics, self._next_values, windows, mask, key)

    def _next_values(self, obs: Obs, key: Key) -> tuple[Array, None]:
        noise_key, dropout_key = split(key)
        action = call(self.target_actor, obs)
        noise = self.target_noise * _noise(action, noise_key)
        action = self.actor.perturb(action, jnp.clip(noise, -self.noise_clip, self.noise_clip))
        return call(self.target_critics, obs, action, key=dropout_key), None

    def update_actor(self, batch: Batch, *, key: Key) -> tuple["TD3", ActorInfo]:
        """One gradient step of the actor and one move of its target. The report has its `loss`."""

        def sample_loss(actor: Network, step: Transition, key: Key) -> ActorInfo:
            action = call(actor, step.obs, key=extra_key(key, "actor"))
            sample = ActorSample(
                step=step,
                action=action,
                values=call(self.reading.critics, step.obs, action, key=key),
                log_prob=jnp.zeros(()),
                temperature=jnp.zeros(()),
                distance=squared_distance(actor, action, step.action),
                updates=self.updates,
            )
            return ActorInfo(checked_term(self.policy_loss(sample), (), "policy_loss"))

        agent, info = self.step_actor(sample_loss, batch, key)
        target, rest = polyak(
            self._target_actor, self._target_remainders, agent.actor_learner.model, self.tau
        )
        return replace(agent, _target_actor=target, _target_remainders=rest), info

    def delayed_update(self, batch: Batch, key: Key) -> "TD3":
        return self.update_actor(batch, key=key)[0]


def _noise(action: Action, key: Key) -> Array:
    """Standard normal noise in the shape of `action`, or one vector for a dict or tuple."""
    size = sum(x.size for x in jax.tree.leaves(action))
    return jr.normal(fused(key), action.shape if eqx.is_array(action) else (size,))
