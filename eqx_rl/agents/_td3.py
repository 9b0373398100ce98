"""Twin delayed deep deterministic policy gradients."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from jaxtyping import Array

from ..backend._precision import Remainders, zero_remainders
from ..backend._random import fused, split
from ..core._calls import BATCH_AXIS, call, extra_key
from ..core._data import Batch, Transition
from ..core._learner import Optimizer
from ..core._policy import Decision, Memory
from ..core._schedules import LinearSchedule, Schedule, as_schedule, value_at
from ..core._target import Target, polyak
from ..networks._actors import squared_distance
from ..networks._parts import shared_parts, with_parts
from ..networks._roles import Critics, PerturbableActor
from ..support._arguments import as_coefficient
from ..support._gradients import detach
from ..support._tree import copy, replace
from ..support._types import Action, Coefficient, Count, Counts, Key, Number, Obs, Scalar, Tree
from ._actor_critic import AbstractActorCritic, ActorInfo, CriticTerms
from ._base import check_method
from ._learning import AuxLoss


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
        bc_alpha: If given, it is TD3+BC (Fujimoto and Gu, 2021), for recorded data: the actor
            minimises `(pi(s) - a)**2 - bc_alpha * Q(s, pi(s)) / mean |Q|`. The paper has 2.5.
        normalize_bc: Whether the squared error is divided by its mean too, so that the actor keeps
            closer to data whose actions vary less. `bc_alpha` should then be about 50.

    The other arguments are those of `SAC`.
    """

    _target_actor: Tree
    _target_remainders: Remainders
    exploration_noise: Schedule
    target_noise: Coefficient
    noise_clip: Coefficient
    bc_alpha: Coefficient | None
    normalize_bc: bool = eqx.field(static=True)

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
        normalize_bc: bool = False,
        hold_noise: Count = 64,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = None,
        aux_loss: AuxLoss | None = None,
        share_encoder: bool | None = None,
    ):
        check_method(actor, "perturb", "actor", "rl.DeterministicActor")
        self._set_learner(critics, learning_rate, optimizer, max_grad_norm, aux_loss)
        self._set_actor(
            actor, shared_parts(critics, actor, share_encoder), actor_period, hold_noise
        )
        self._set_targets(gamma, n_steps, Target(self.critics, tau=tau))
        self._target_actor = copy(self._actor.model)
        self._target_remainders = zero_remainders(self._target_actor)
        if exploration_noise is None:
            exploration_noise = LinearSchedule(1.0, 0.1, 10_000)
        self.exploration_noise = as_schedule(exploration_noise, "exploration_noise")
        self.target_noise = as_coefficient(target_noise, "target_noise")
        self.noise_clip = as_coefficient(noise_clip, "noise_clip")
        self.bc_alpha = None if bc_alpha is None else as_coefficient(bc_alpha, "bc_alpha")
        if normalize_bc and bc_alpha is None:
            raise ValueError("`normalize_bc` is for TD3+BC: give `bc_alpha` too.")
        self.normalize_bc = normalize_bc

    @property
    def target_actor(self) -> Tree:
        """The copy of `actor` that targets come from."""
        return with_parts(self._target_actor, self._shared, self.target_critics)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        action = call(self.actor, obs)
        if explore:
            scale = value_at(self.exploration_noise, self.updates)
            action = self.actor.perturb(action, scale * _noise(action, key))
        return action, None, None

    def _critic_terms(
        self, critics: Tree, windows: Transition, mask: Array, key: Key, batch_key: Key
    ) -> CriticTerms:
        return self._squared_errors(critics, self._next_value, windows, mask, key)

    def _next_value(self, obs: Obs, key: Key) -> tuple[Scalar, None]:
        noise_key, dropout_key = split(key)
        action = call(self.target_actor, obs)
        noise = self.target_noise * _noise(action, noise_key)
        action = self.actor.perturb(action, jnp.clip(noise, -self.noise_clip, self.noise_clip))
        return call(self.target_critics, obs, action, key=dropout_key).min(), None

    def update_actor(self, batch: Batch, *, key: Key) -> tuple["TD3", ActorInfo]:
        """One gradient step of the actor and one move of its target. The report has its `loss`."""

        def sample_loss(actor: Tree, step: Transition, key: Key) -> ActorInfo:
            action = call(actor, step.obs, key=extra_key(key, 3))
            value = call(self.critics, step.obs, action, key=key)[0]
            if self.bc_alpha is None:
                return ActorInfo(-value)
            distance = squared_distance(actor, action, step.action)
            distance = _relative(distance) if self.normalize_bc else distance
            return ActorInfo(distance - self.bc_alpha * _relative(value))

        agent, info = self._step_actor(sample_loss, batch, key)
        old = self._target_actor, self._target_remainders
        target, rest = polyak(*old, agent._actor.model, self.tau)
        return replace(agent, _target_actor=target, _target_remainders=rest), info

    def _delayed_update(self, batch: Batch, key: Key) -> "TD3":
        return self.update_actor(batch, key=key)[0]


def _relative(term: Scalar) -> Scalar:
    """One sample's `term` over its mean size in the batch, which gets no gradient."""
    size = jax.lax.pmean(jnp.abs(detach(term)), BATCH_AXIS)
    return term / jnp.maximum(size, 1e-8)


def _noise(action: Action, key: Key) -> Array:
    """Standard normal noise in the shape of `action`, or one vector for a dict or tuple."""
    size = sum(x.size for x in jax.tree.leaves(action))
    return jr.normal(fused(key), action.shape if eqx.is_array(action) else (size,))
