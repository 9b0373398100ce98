"""Twin delayed deep deterministic policy gradients."""

from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from jaxtyping import Array, Integer

from ..core._arguments import as_coefficient, as_n_steps, as_period
from ..core._data import Batch
from ..core._learner import Learner, Optimizer, as_max_grad_norm
from ..core._precision import Remainders, zero_remainders
from ..core._random import fused, split
from ..core._schedules import Schedule, as_schedule, value_at
from ..core._target import Target, polyak
from ..core._tree import copy, replace
from ..core._types import (
    SINCE_VERSION_2,
    Action,
    Coefficient,
    Extras,
    Key,
    Memory,
    Number,
    Obs,
    Scalar,
)
from ._actor_critic import AbstractActorCritic, ActorInfo
from ._base import check_method
from ._descent import bare_learner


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
        target_noise: That of the noise on the action in a target.
        noise_clip: The largest size of the latter noise.

    The other arguments are those of `SAC`.
    """

    _actor: Learner
    _critics: Learner
    _target: Target
    _since_actor: Integer[Array, "*members"]
    target_actor: Any
    _target_remainders: Remainders = eqx.field(metadata=SINCE_VERSION_2)
    learning_rate: Schedule
    max_grad_norm: Coefficient | None
    gamma: Coefficient
    actor_period: Integer[Array, "*members"]
    exploration_noise: Schedule
    target_noise: Coefficient
    noise_clip: Coefficient
    n_steps: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        actor: Any,
        critics: Any,
        *,
        learning_rate: Schedule = 3e-4,
        gamma: Number = 0.99,
        n_steps: Any = 1,
        actor_period: Number = 2,
        tau: Number = 0.005,
        exploration_noise: Schedule = 0.1,
        target_noise: Number = 0.2,
        noise_clip: Number = 0.5,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = None,
    ):
        check_method(actor, "perturb", "actor", "rl.DeterministicActor")
        self._actor = bare_learner(actor, optimizer, learning_rate)
        self._critics = bare_learner(critics, optimizer, learning_rate)
        self._target = Target(critics, tau=tau)
        self._since_actor = jnp.zeros((), jnp.int32)
        self.target_actor, self._target_remainders = copy(actor), zero_remainders(actor)
        self.learning_rate = as_schedule(learning_rate, "learning_rate")
        self.max_grad_norm = as_max_grad_norm(max_grad_norm)
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        self.actor_period = as_period(actor_period, "actor_period")
        self.exploration_noise = as_schedule(exploration_noise, "exploration_noise")
        self.target_noise = as_coefficient(target_noise, "target_noise")
        self.noise_clip = as_coefficient(noise_clip, "noise_clip")
        self.n_steps = as_n_steps(n_steps)

    def step(
        self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True
    ) -> tuple[Action, Memory, Extras]:
        action = self.actor(obs)
        if explore:
            scale = value_at(self.exploration_noise, self.updates)
            action = self.actor.perturb(action, scale * jr.normal(fused(key), action.shape))
        return action, None, None

    def _next_value(self, obs: Obs, key: Key, batch_key: Key) -> Scalar:
        noise_key, dropout_key = split(key)
        action = self.target_actor(obs)
        noise = self.target_noise * jr.normal(fused(noise_key), action.shape)
        action = self.actor.perturb(action, jnp.clip(noise, -self.noise_clip, self.noise_clip))
        return self.target_critics(obs, action, key=dropout_key).min()

    def update_actor(self, batch: Batch, *, key: Key) -> tuple["TD3", ActorInfo]:
        """One gradient step of the actor and one move of its target. The report has its `loss`."""
        observations, keys = self._first_obs(batch, key)

        def loss(actor: Any) -> tuple[Scalar, ActorInfo]:
            values = jax.vmap(lambda obs, key: self.critics(obs, actor(obs), key=key)[0])
            total = -values(observations, keys).mean()
            return total, ActorInfo(total)

        actor, info = self._descend(self._actor, loss)
        target, rest = polyak(self.target_actor, self._target_remainders, actor.model, self.tau)
        return replace(self, _actor=actor, target_actor=target, _target_remainders=rest), info

    def _delayed_update(self, batch: Batch, key: Key) -> "TD3":
        return self.update_actor(batch, key=key)[0]
