"""The base of the actor-critics that maximise entropy as well as return."""

import math
from typing import final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from ..backend._random import split
from ..core._calls import call
from ..core._data import Batch, Transition
from ..core._learner import Learner
from ..core._policy import Decision, Memory
from ..losses._critic_terms import ActorSample, ActorTerm
from ..networks._actors import GaussianActor, squared_distance
from ..networks._critics import CriticEnsemble
from ..networks._distribution_actor import with_method
from ..support._arguments import as_coefficient
from ..support._tree import replace
from ..support._types import Coefficient, Key, Network, Number, Obs, Scalar, Self
from ._actor_critic import AbstractActorCritic, ActorInfo, CriticInfo
from ._epochs import Descend
from ._learning import checked_term, setting_at, value_limit


@final
class EntropyTuner(eqx.Module):
    """The temperature of a soft actor-critic, which steers the actor's entropy to a target.

    Args:
        temperature: The weight of the entropy; its first value if it `learns`.
        target_entropy: What to steer to.
        learns: Whether the temperature changes.

    Attributes:
        learner: Adam on the step of `log(temperature)`, or `None` if that is fixed.
    """

    learner: Learner | None
    temperature: Coefficient
    target_entropy: Coefficient

    def __init__(self, temperature: Number, target_entropy: Number, *, learns: bool = True):
        self.learner = None
        if learns:
            # Adam whatever the agent's is: a weight decay would pull the temperature towards 1.
            self.learner = replace(Learner(jnp.zeros(())), learning_rate=None)
        self.temperature = as_coefficient(temperature, "temperature", 1e-30 * learns)
        self.target_entropy = as_coefficient(target_entropy, "target_entropy", low=-math.inf)

    def update(self, entropy: Number, descend: Descend) -> "EntropyTuner":
        """One step on `temperature * (entropy - target_entropy)`, by an agent's `descend`."""
        if self.learner is None:
            return self

        def loss(change: Array) -> tuple[Scalar, None]:
            return self.temperature * jnp.exp(change) * (entropy - self.target_entropy), None

        learner, _ = descend(self.learner, loss)
        # The step goes into `temperature` at once, so that PBT or a callback can change just that.
        temperature = self.temperature * jnp.exp(learner.model)
        learner = replace(learner, model=jnp.zeros_like(learner.model))
        return replace(self, learner=learner, temperature=temperature)


class AbstractSoftActorCritic(AbstractActorCritic):
    """A random actor, whose entropy counts as a reward.

    Attributes:
        entropy_tuner: The temperature, and how it learns.
        policy_loss: `policy_loss(sample)`, the actor's loss for an `ActorSample`.
    """

    entropy_tuner: EntropyTuner
    policy_loss: ActorTerm

    temperature = setting_at("entropy_tuner.temperature")
    target_entropy = setting_at("entropy_tuner.target_entropy")
    pessimistic_actor = setting_at("policy_loss.pessimistic_actor")

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        actor = with_method(self.reading.actor, "sample")
        obs, next_memory, extras = self.recall(obs, memory)
        if not explore:
            return call(actor, obs), next_memory, None
        action, _ = actor.sample(obs, key=key)
        return action, next_memory, extras

    def entropy_bonus(self, log_prob: Scalar | None) -> Scalar:
        return -self.temperature * log_prob

    def update_critics(self, batch: Batch, *, key: Key) -> tuple[Self, CriticInfo]:
        """One gradient step of the critics, and one move of their targets."""
        agent, info = super().update_critics(batch, key=key)
        assert info.entropy is not None and info.value_limit is not None
        # Soft values count the entropy as a reward.
        limit = info.value_limit + value_limit(self.temperature * info.entropy, self.gamma)
        return agent, replace(info, temperature=self.temperature, value_limit=limit)

    def update_actor(self, batch: Batch, *, key: Key) -> tuple[Self, ActorInfo]:
        """One gradient step of the actor. The report has its `loss` and `entropy`."""

        def sample_loss(actor: Network, step: Transition, key: Key) -> ActorInfo:
            action_key, dropout_key = split(key)
            action, log_prob = with_method(actor, "sample").sample(step.obs, key=action_key)
            sample = ActorSample(
                step=step,
                action=action,
                values=call(self.reading.critics, step.obs, action, key=dropout_key),
                log_prob=log_prob,
                temperature=self.temperature,
                distance=squared_distance(actor, action, step.action),
                updates=self.updates,
            )
            return ActorInfo(checked_term(self.policy_loss(sample), (), "policy_loss"), -log_prob)

        return self.step_actor(sample_loss, batch, key)

    def update_temperature(self, entropy: Number) -> Self:
        """One step of `log(temperature)` on `temperature * (entropy - target_entropy)`.

        It does nothing if the temperature is fixed.
        """
        return replace(self, entropy_tuner=self.entropy_tuner.update(entropy, self.descend))

    def delayed_update(self, batch: Batch, key: Key) -> Self:
        agent, info = self.update_actor(batch, key=key)
        assert info.entropy is not None
        return agent.update_temperature(info.entropy)


def default_target_entropy(
    actor: Network, critics: Network, per_action: float, *, is_needed: bool
) -> Number:
    """`per_action` for each dimension of actions in [-1, 1], in the actor's own units.

    If the networks do not tell those, it raises if the target `is_needed`, and gives 0 if not.
    """
    if isinstance(actor, GaussianActor):
        return per_action * actor._bounds.size
    if with_method(actor, "sample") is not actor and isinstance(critics, CriticEnsemble):
        return critics._bounds.log_scale() + per_action * critics._bounds.size
    if not is_needed:
        return 0.0
    raise ValueError(
        "With an actor of your own, give `target_entropy`: usually minus the number of action "
        "dimensions."
    )
