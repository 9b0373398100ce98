"""Implicit Q-learning."""

from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from ..backend._random import split
from ..core._calls import map_batch
from ..core._data import Batch, Transition, first_steps, windows_of
from ..core._learner import Learner, Optimizer, Schedule, Target
from ..core._policy import Decision, Memory
from ..core._spaces import Space, zeros
from ..losses._critic_terms import (
    AdvantageWeightedLoss,
    CriticLoss,
    CriticRegression,
    CriticTarget,
    ExpectileLoss,
    MinimumTarget,
)
from ..networks._network import raw_value
from ..networks._parts import shared_parts, with_parts
from ..networks._recall import has_memory
from ..networks._roles import Critics, ValueFunction
from ..support._arguments import as_coefficient, as_int32_leaf, as_n_steps
from ..support._tree import replace
from ..support._types import Counts, Key, Network, Number, Obs, Scalar
from ._actor_critic import AbstractActorCritic, ActorInfo, CriticTerms
from ._critic_outputs import critic_values
from ._exploration import NoiseHold
from ._imitation import Imitator, check_imitator, imitation_loss, imitator_action
from ._learning import AuxLoss, as_aux_loss, checked_term, chosen_term, setting_at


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
            of the best actions in the data. By default it is 0.7.
        beta: The inverse temperature, in inverse units of the values. At 0 the actor only clones.
            By default it is 3.
        max_weight: The largest weight of an action; by default 100.
        value_loss: `value_loss(A)`, in place of `ExpectileLoss(expectile)`.
        policy_loss: `policy_loss(A, cloning_loss)`, in place of
            `AdvantageWeightedLoss(beta, max_weight)`.
        actor_period: The actor and the value network learn at every so many updates.

    The other arguments are those of `SAC`.
    """

    value_learner: Learner
    value_loss: Callable[[Scalar], Number]
    policy_loss: Callable[[Scalar, Scalar], Number]
    _shared_with_value: tuple[str, ...] = eqx.field(static=True)

    expectile = setting_at("value_loss.expectile")
    beta = setting_at("policy_loss.beta")
    max_weight = setting_at("policy_loss.max_weight")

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
        expectile: Number | None = None,
        beta: Number | None = None,
        max_weight: Number | None = None,
        actor_period: Number = 1,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = None,
        td_target: CriticTarget | None = None,
        td_loss: CriticLoss | None = None,
        value_loss: Callable[[Scalar], Number] | None = None,
        policy_loss: Callable[[Scalar, Scalar], Number] | None = None,
        aux_loss: AuxLoss | None = None,
        share_encoder: bool | None = None,
    ):
        check_imitator(actor, "IQL")
        if has_memory((critics, value_network)):
            raise TypeError(
                "IQL learns from single steps, so none of its networks can have a "
                "`RecurrentEncoder`. Put a history into the observations instead."
            )
        self.learner = Learner(
            critics, learning_rate=learning_rate, optimizer=optimizer, max_grad_norm=max_grad_norm
        )
        self.aux_loss = as_aux_loss(aux_loss)
        self.shared = shared_parts(critics, actor, share_encoder)
        self.actor_learner = self.learner.follower(with_parts(actor, self.shared, None))
        self.actor_period = as_int32_leaf(actor_period, "actor_period")
        self.since_actor = jnp.zeros((), jnp.int32)
        self.noise_hold = NoiseHold(1)
        self.target = Target(self.critics, tau=tau)
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        self.n_steps = as_n_steps(self.default_n_steps if n_steps is None else n_steps)
        self.takes_short_windows = n_steps is None
        self.td_target = chosen_term(td_target, "td_target(sample)", MinimumTarget)
        self.td_loss = chosen_term(td_loss, "td_loss(sample, target)", CriticRegression)
        self._shared_with_value = shared_parts(critics, value_network, share_encoder)
        value_network = with_parts(value_network, self._shared_with_value, None)
        self.value_learner = self.learner.follower(value_network)
        self.value_loss = chosen_term(
            value_loss, "value_loss(advantage)", ExpectileLoss, expectile=expectile
        )
        self.policy_loss = chosen_term(
            policy_loss,
            "policy_loss(advantage, cloning_loss)",
            AdvantageWeightedLoss,
            beta=beta,
            max_weight=max_weight,
        )

    @property
    def value_network(self) -> Network:
        """The network that values observations, as trained so far."""
        return with_parts(self.value_learner.model, self._shared_with_value, self.critics)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        return imitator_action(self.actor, obs, key, explore), None, None

    def critic_terms(
        self, critics: Network, windows: Transition, mask: Array, key: Key, batch_key: Key
    ) -> CriticTerms:
        def next_values(obs: Obs, key: Key) -> tuple[Array, None]:
            return raw_value(self.value_network, obs)[None], None

        return self.window_terms(critics, next_values, windows, mask, key)

    def delayed_update(self, batch: Batch, key: Key) -> "IQL":
        value_key, actor_key = split(key)
        windows, _ = windows_of(batch, 1)
        steps = first_steps(windows)

        def value_loss(network: Network) -> tuple[Scalar, Array]:
            network = with_parts(network, self._shared_with_value, self.critics)

            def advantage(step: Transition, key: Key) -> Scalar:
                critic_key, key = split(key)
                values = critic_values(self.target_critics, step.obs, step.action, critic_key)
                return values.min() - raw_value(network, step.obs, key)

            advantages = map_batch(advantage, steps, key=value_key)
            losses = checked_term(
                jax.vmap(self.value_loss)(advantages), advantages.shape, "value_loss"
            )
            return jnp.mean(batch.weights * losses), advantages

        def actor_loss(
            actor: Network, step: Transition, weight: Scalar, advantage: Scalar, key: Key
        ) -> ActorInfo:
            loss = self.policy_loss(advantage, imitation_loss(actor, step, key))
            return ActorInfo(weight * checked_term(loss, (), "policy_loss"))

        value_learner, advantages = self.descend(self.value_learner, value_loss)
        agent, _ = self.step_actor(actor_loss, batch, actor_key, batch.weights, advantages)
        return replace(agent, value_learner=value_learner)

    def check_networks(self, observation_space: Space, action_space: Space) -> None:
        AbstractActorCritic.check_networks(self, observation_space, action_space)
        jax.eval_shape(lambda: raw_value(self.value_network, zeros(observation_space)))
