"""The base of the agents that climb the gradient of the return through the environment."""

import abc
from typing import final

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Integer

from ..core._calls import call, check_single, map_batch, map_steps
from ..core._data import Transition, flatten_steps
from ..core._policy import Decision, Memory
from ..core._spaces import Space, continuous_actions, zeros
from ..core._weights import detach, has_statistics
from ..losses._lambda_returns import check_rollout, lambda_returns
from ..support._tree import replace
from ..support._types import Coefficient, Key, Network, Obs, Scalar, Self, Tree
from ._base import AbstractPathwiseAgent, Collect
from ._learning import AbstractLearningAgent, UpdateMetrics, try_out


@final
class PathwiseInfo(UpdateMetrics):
    """The report on one update of the actor.

    Attributes:
        grad_norm: The norm of the gradient before clipping; 0 if it was not finite.
        skipped: 1 if the gradient was not finite, and so was not applied; else 0.
    """

    skipped: Float[Array, "*members"]


class AbstractPathwiseActor(AbstractPathwiseAgent, AbstractLearningAgent):
    """A reparameterised actor that maximises the discounted return of each stretch of steps.

    A stretch ends with its episode or with the rollout. A subclass says what is left to gain there.

    Attributes:
        skipped: How many updates of the actor were skipped, because the gradient was not finite.
    """

    updates: Integer[Array, "*members"]
    gamma: Coefficient
    skipped: Integer[Array, "*members"]

    @abc.abstractmethod
    def terminal_value(self, obs: Obs) -> Scalar:
        """The value of an observation at which a stretch is cut short."""

    @property
    def actor(self) -> Network:
        """The network that acts, as trained so far."""
        return self.learner.model

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        if not explore:
            return call(self.actor, obs), None, None
        action, _ = self.actor.sample(obs, key=key)
        return action, None, None

    def update_actor(
        self, collect: Collect, key: Key
    ) -> tuple[Self, PathwiseInfo, Transition, Tree]:
        """One step up the gradient of a rollout. Also gives what `collect` returned."""
        check_single(self, "update")

        def loss(actor: Network) -> tuple[Scalar, Tree]:
            agent = replace(self, learner=replace(self.learner, model=actor))
            transitions, rest = collect(agent)
            check_rollout(transitions)
            next_values = map_steps(self.terminal_value, transitions.next_obs)
            each_env = jax.vmap(lambda_returns, (1, 1, None, None), 1)
            returns = each_env(transitions, next_values, self.gamma, 1.0)
            done = transitions.terminated | transitions.truncated
            starts = jnp.concatenate([jnp.ones_like(done[:1]), done[:-1]])
            total = -jnp.where(starts, returns, 0).mean()
            steps = flatten_steps(transitions)
            if has_statistics(actor):  # Acting records none, so add a pass of weight 0 that does.
                obs = detach(steps.obs)
                total += 0 * map_batch(lambda obs, _: call(actor, obs), obs, key=key).sum()
            total, info = self.with_aux_loss(total, UpdateMetrics(), agent.networks, steps, key)
            return total, (transitions, rest, info.aux_loss)

        actor, results, norm, is_finite = self.descend_if_finite(self.learner, loss)
        skipped = ~is_finite
        transitions, rest, aux = results
        info = PathwiseInfo(skipped.astype(norm.dtype), aux_loss=aux, grad_norm=norm)
        agent = replace(
            self,
            learner=actor,
            updates=optax.safe_increment(self.updates),
            skipped=self.skipped + skipped.astype(jnp.int32),
        )
        return agent, info, transitions, rest

    def check_networks(self, observation_space: Space, action_space: Space) -> None:
        continuous_actions(action_space, type(self).__name__)
        try_out(self, zeros(observation_space), action_space, self.terminal_value)
