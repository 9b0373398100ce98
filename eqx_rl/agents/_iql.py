"""Implicit Q-learning."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from ..backend._random import split
from ..core._calls import map_batch
from ..core._data import Batch, Transition, first_steps, windows_of
from ..core._learner import Learner, Optimizer
from ..core._policy import Decision, Memory
from ..core._schedules import Schedule
from ..core._spaces import Space, zeros
from ..core._target import Target
from ..networks._parts import shared_parts, with_parts
from ..networks._roles import Critics, ValueFunction
from ..networks._values import raw_value
from ..support._arguments import as_coefficient
from ..support._tree import replace
from ..support._types import Coefficient, Counts, Key, Number, Obs, Scalar, Tree
from ._actor_critic import AbstractActorCritic, ActorInfo, CriticTerms, values_from
from ._bc import Imitator, check_imitator, imitation_loss, imitator_action
from ._learning import AuxLoss


@final
class IQL(AbstractActorCritic):
    """Implicit Q-learning (Kostrikov et al., 2022), which never values an action outside its data.

    With `A = min Q_target(s, a) - V(s)`, the value network minimises `|expectile - [A < 0]| A**2`,
    the critics learn the target `R_n + gamma**n * V(s_n)`, and the actor clones the recorded
    actions with the weights `exp(beta * A)`.

    Args:
        actor: As for `BC`.
        critics: As for `SAC`.
        value_network: A `ValueNetwork`, or a module with the same call.
        expectile: At 0.5, `V` is the value of the policy that made the data. Towards 1, it is that
            of the best actions in the data.
        beta: The inverse temperature, in inverse units of the values. At 0 the actor only clones.
        max_weight: The largest weight of an action.
        actor_period: The actor and the value network learn at every so many updates.

    The other arguments are those of `SAC`.
    """

    _value: Learner
    _shared_with_value: tuple[str, ...] = eqx.field(static=True)
    expectile: Coefficient
    beta: Coefficient
    max_weight: Coefficient

    def __init__(
        self,
        actor: Imitator,
        critics: Critics,
        value_network: ValueFunction,
        *,
        learning_rate: Schedule = 1e-3,
        gamma: Number = 0.99,
        n_steps: Counts | None = None,
        tau: Number = 0.005,
        expectile: Number = 0.7,
        beta: Number = 3.0,
        max_weight: Number = 100.0,
        actor_period: Number = 1,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = None,
        aux_loss: AuxLoss | None = None,
        share_encoder: bool | None = None,
    ):
        check_imitator(actor, "IQL")
        self._set_learner(critics, learning_rate, optimizer, max_grad_norm, aux_loss)
        self._set_actor(actor, shared_parts(critics, actor, share_encoder), actor_period, 1)
        self._set_targets(gamma, n_steps, Target(self.critics, tau=tau))
        self._shared_with_value = shared = shared_parts(critics, value_network, share_encoder)
        self._value = self._learner._follower(with_parts(value_network, shared, None))
        self.expectile = as_coefficient(expectile, "expectile", 1e-6, 1 - 1e-6)
        self.beta = as_coefficient(beta, "beta")
        self.max_weight = as_coefficient(max_weight, "max_weight", low=1e-30)

    @property
    def value_network(self) -> Tree:
        """The network that values observations, as trained so far."""
        return with_parts(self._value.model, self._shared_with_value, self.critics)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        return imitator_action(self.actor, obs, key, explore), None, None

    def _critic_terms(
        self, critics: Tree, windows: Transition, mask: Array, key: Key, batch_key: Key
    ) -> CriticTerms:
        def next_value(obs: Obs, key: Key) -> tuple[Scalar, None]:
            return raw_value(self.value_network, obs), None

        return self._squared_errors(critics, next_value, windows, mask, key)

    def _delayed_update(self, batch: Batch, key: Key) -> "IQL":
        steps, (value_key, actor_key) = first_steps(windows_of(batch, 1)[0]), split(key)

        def value_loss(network: Tree) -> tuple[Scalar, Array]:
            network = with_parts(network, self._shared_with_value, self.critics)

            def advantage(step: Transition, key: Key) -> Scalar:
                critic_key, key = split(key)
                values = values_from(self.target_critics, step.obs, step.action, critic_key)
                return values.min() - raw_value(network, step.obs, key)

            advantages = map_batch(advantage, steps, key=value_key)
            sides = jnp.where(advantages < 0, 1 - self.expectile, self.expectile)
            return jnp.mean(batch.weights * sides * advantages**2), advantages

        def actor_loss(actor: Tree, step: Transition, weight: Scalar, key: Key) -> ActorInfo:
            return ActorInfo(weight * imitation_loss(actor, step, key))

        value, advantages = self._descend(self._value, value_loss)
        weights = batch.weights * jnp.minimum(jnp.exp(self.beta * advantages), self.max_weight)
        agent, _ = self._step_actor(actor_loss, batch, actor_key, weights)
        return replace(agent, _value=value)

    def _check_networks(self, observation_space: Space, action_space: Space) -> None:
        AbstractActorCritic._check_networks(self, observation_space, action_space)
        jax.eval_shape(lambda: raw_value(self.value_network, zeros(observation_space)))
