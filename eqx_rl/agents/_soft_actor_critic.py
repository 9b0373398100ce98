"""The base of the actor-critics that maximise entropy as well as return."""

import math

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array

from ..backend._random import split
from ..core._calls import call
from ..core._data import Batch, Transition
from ..core._learner import Learner
from ..core._policy import Decision, Memory
from ..networks._actors import GaussianActor
from ..networks._critics import CriticEnsemble
from ..networks._distribution_actor import with_method
from ..support._arguments import as_coefficient
from ..support._tree import replace
from ..support._types import Coefficient, Key, Number, Obs, Scalar, Self, Tree
from ._actor_critic import AbstractActorCritic, ActorInfo, CriticInfo
from ._learning import value_limit


class AbstractSoftActorCritic(AbstractActorCritic):
    """An actor that minimises `temperature * log pi(a | s) - Q(s, a)`, and its temperature."""

    _temperature: Learner | None
    temperature: Coefficient
    target_entropy: Coefficient
    pessimistic_actor: bool = eqx.field(static=True)

    def _set_temperature(
        self, first: Number, learns: bool, entropy: Number | None, per_action: float = -1.0
    ) -> None:
        """The networks must have been set."""
        # Adam whatever `optimizer` is: a weight decay would pull the temperature towards 1.
        self._temperature = self._learner._follower(jnp.zeros(()), optax.adam) if learns else None
        self.temperature = as_coefficient(first, "temperature", 1e-30 * learns)
        if entropy is None:
            entropy = _usual_entropy(self.actor, self.critics, per_action, needed=learns)
        self.target_entropy = as_coefficient(entropy, "target_entropy", low=-math.inf)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        actor = with_method(self.actor, "sample")
        return actor.sample(obs, key=key)[0] if explore else call(actor, obs), None, None

    def update_critics(self, batch: Batch, *, key: Key) -> tuple[Self, CriticInfo]:
        """One gradient step of the critics, and one move of their targets."""
        agent, info = super().update_critics(batch, key=key)
        assert info.entropy is not None and info.value_limit is not None
        # Soft values count the entropy as a reward.
        limit = info.value_limit + value_limit(self.temperature * info.entropy, self.gamma)
        return agent, replace(info, temperature=self.temperature, value_limit=limit)

    def update_actor(self, batch: Batch, *, key: Key) -> tuple[Self, ActorInfo]:
        """One gradient step of the actor. The report has its `loss` and `entropy`."""

        def sample_loss(actor: Tree, step: Transition, key: Key) -> ActorInfo:
            obs, (action_key, dropout_key) = step.obs, split(key)
            action, log_prob = with_method(actor, "sample").sample(obs, key=action_key)
            values = call(self.critics, obs, action, key=dropout_key)
            value = values.min() if self.pessimistic_actor else values.mean()
            return ActorInfo(self.temperature * log_prob - value, -log_prob)

        return self._step_actor(sample_loss, batch, key)

    def update_temperature(self, entropy: Number) -> Self:
        """One step of `log(temperature)` on `temperature * (entropy - target_entropy)`.

        It does nothing if the temperature is fixed.
        """
        if self._temperature is None:
            return self

        def loss(change: Array) -> tuple[Scalar, None]:
            return self.temperature * jnp.exp(change) * (entropy - self.target_entropy), None

        learner, _ = self._descend(self._temperature, loss)
        change, learner = learner.model, replace(learner, model=jnp.zeros_like(learner.model))
        return replace(self, temperature=self.temperature * jnp.exp(change), _temperature=learner)

    def _delayed_update(self, batch: Batch, key: Key) -> Self:
        agent, info = self.update_actor(batch, key=key)
        assert info.entropy is not None
        return agent.update_temperature(info.entropy)


def _usual_entropy(actor: Tree, critics: Tree, per_action: float, needed: bool) -> Number:
    if isinstance(actor, GaussianActor):
        return per_action * actor._bounds.size
    if with_method(actor, "sample") is not actor and isinstance(critics, CriticEnsemble):
        return critics._bounds.log_scale() + per_action * critics._bounds.size
    if not needed:
        return 0.0
    raise ValueError(
        "With an actor of your own, give `target_entropy`: usually minus the number of action "
        "dimensions."
    )
