"""The base of the agents that learn an actor through critics of continuous actions."""

import abc
import functools
from collections.abc import Callable
from typing import ClassVar, TypeAlias, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Bool, Float, Integer

from ..backend._loops import repeat_if
from ..backend._random import split
from ..core._calls import call, map_batch
from ..core._data import Batch, Transition, first_steps, windows_of
from ..core._learner import Learner
from ..core._policy import check_single
from ..core._spaces import Space, continuous_parts, zeros
from ..core._target import Target
from ..losses._n_step import multi_n_step
from ..losses._td import bootstrapped
from ..networks._parts import with_parts
from ..support._arguments import as_coefficient, as_count, as_int32_leaf, as_n_steps
from ..support._gradients import detach
from ..support._tree import replace, select
from ..support._types import (
    Action,
    Coefficient,
    Count,
    Counts,
    Key,
    Leaf,
    Number,
    Obs,
    Scalar,
    Self,
    Tree,
)
from ._base import AbstractReplayAgent
from ._exploration import first_need, needs_held_noise
from ._learning import AbstractLearningAgent, UpdateMetrics, ValueMetrics, value_limit

_SEARCHING_UPDATES = 4_000

NextValue: TypeAlias = Callable[[Obs, Key], tuple[Scalar, Scalar | None]]
"""The value of a successor and, for a random actor, minus the log-density of its action there."""
_PerTarget: TypeAlias = Float[Array, "batch lengths critics"]
CriticTerms: TypeAlias = tuple[_PerTarget, _PerTarget, Float[Array, "batch critics"], Array | None]
"""The losses and TD errors for each of `n_steps`, the values of the actions, and any entropies."""


@final
class CriticInfo(ValueMetrics):
    """The report on one update of the critics.

    Attributes:
        priorities: Each sample's absolute TD error, averaged over the critics.
        loss: The weighted mean of half the squared TD errors or, with atoms, of KL divergences.
        q_value: The mean value of the actions taken.
        entropy: That of a random actor in the batch's successors.
        temperature: The weight of that entropy.
    """

    priorities: Float[Array, "*members batch"]
    loss: Float[Array, "*members"]
    q_value: Float[Array, "*members"]
    entropy: Float[Array, "*members"] | None = None
    temperature: Float[Array, "*members"] | None = None


@final
class ActorInfo(UpdateMetrics):
    """The report on one update of the actor: its loss and, if it is random, its entropy."""

    loss: Float[Array, "*members"]
    entropy: Float[Array, "*members"] | None = None


class AbstractActorCritic(AbstractReplayAgent, AbstractLearningAgent):
    """Critics that learn n-step targets at every update, and an actor that learns less often.

    A subclass says what the critics learn, and how its actor does.
    """

    _actor: Learner
    _target: Target | None
    _since_actor: Integer[Array, "*members"]
    gamma: Coefficient
    actor_period: Integer[Array, "*members"]
    n_steps: tuple[int, ...] = eqx.field(static=True)
    _shared: tuple[str, ...] = eqx.field(static=True)
    hold_noise: int = eqx.field(static=True)
    _needs_held_noise: Bool[Array, "*members"] | None
    _takes_short_windows: bool = eqx.field(static=True, default=False, kw_only=True)
    _default_n_steps: ClassVar[int] = 3
    _value_networks = "critics", "target_critics", "value_network"

    def _set_actor(
        self, actor: Tree, shared: tuple[str, ...], period: Number, hold_noise: Count
    ) -> None:
        """`_learner` must have been set, to the critics'. They own the `shared` parts."""
        self._actor, self._shared = self._learner._follower(with_parts(actor, shared, None)), shared
        self.actor_period = as_int32_leaf(period, "actor_period")
        self._since_actor = jnp.zeros((), jnp.int32)
        self.hold_noise = as_count(hold_noise, "hold_noise")
        self._needs_held_noise = first_need(self.hold_noise)

    def _set_targets(self, gamma: Number, n_steps: Counts | None, target: Target | None) -> None:
        self._target = target
        self.n_steps = as_n_steps(self._default_n_steps if n_steps is None else n_steps)
        self._takes_short_windows = n_steps is None
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)

    @abc.abstractmethod
    def _critic_terms(
        self, critics: Tree, windows: Transition, mask: Array, key: Key, batch_key: Key
    ) -> CriticTerms:
        """`key` is to be split among the samples, and `batch_key` is for all of them."""

    @abc.abstractmethod
    def _delayed_update(self, batch: Batch, key: Key) -> Self:
        """What happens on every `actor_period`-th update."""

    @property
    def actor(self) -> Tree:
        """The network that acts, as trained so far."""
        return with_parts(self._actor.model, self._shared, self.critics)

    @property
    def critics(self) -> Tree:
        """The networks that value actions, as trained so far."""
        return self._learner.model

    @property
    def target_critics(self) -> Tree:
        """The copy of `critics` that targets come from."""
        return self.critics if self._target is None else self._target.model

    @property
    def tau(self) -> Leaf:
        return None if self._target is None else self._target.tau

    @property
    def _networks(self) -> Tree:
        return self.actor, self.critics

    @property
    def window(self) -> int:
        return max(self.n_steps)

    def update(self, batch: Batch, *, key: Key) -> tuple[Self, CriticInfo]:
        """Updates the critics and, on every `actor_period`-th call, the actor on the same batch."""
        critic_key, actor_key = split(key)
        agent, info = self.update_critics(batch, key=critic_key)
        due = self._since_actor + 1 >= self.actor_period
        agent = replace(agent, _since_actor=jnp.where(due, 0, self._since_actor + 1))

        def delayed(agent: Self) -> Self:
            return select(due, agent._delayed_update(batch, actor_key), agent)

        return repeat_if(due, 1, delayed, agent), info

    def update_critics(self, batch: Batch, *, key: Key) -> tuple[Self, CriticInfo]:
        """One gradient step of the critics, and one move of their targets."""
        check_single(self, "update")
        windows, mask = windows_of(batch, self.window, self._takes_short_windows)
        key, batch_key = split(key)
        limit = value_limit(jnp.where(mask, windows.reward, 0), self.gamma)

        def loss(critics: Tree) -> tuple[Scalar, CriticInfo]:
            terms = self._critic_terms(critics, windows, mask, key, batch_key)
            losses, errors, values, entropies = terms
            total = jnp.mean(batch.weights * losses.mean(2).sum(1))
            priorities = jnp.abs(errors).mean((1, 2))
            entropy = None if entropies is None else entropies.mean()
            info = CriticInfo(
                priorities,
                total,
                values.mean(),
                entropy,
                td_error=priorities.mean(),
                value_limit=limit,
            )
            networks = with_parts(self._actor.model, self._shared, critics), critics
            return self._with_aux_loss(total, info, networks, first_steps(windows), key)

        critics, info = self._descend(self._learner, loss)
        target = None if self._target is None else self._target.track(critics.model)
        is_searching = self.updates < _SEARCHING_UPDATES
        holds = needs_held_noise(first_steps(windows), self.hold_noise, is_searching)
        return replace(self, _learner=critics, _target=target, _needs_held_noise=holds), info

    def _squared_errors(
        self, critics: Tree, next_value: NextValue, windows: Transition, mask: Array, key: Key
    ) -> CriticTerms:
        errors_of = functools.partial(self._errors, critics, next_value)
        errors, values, entropies = map_batch(errors_of, windows, mask, key=key)
        return errors**2 / 2, errors, values, entropies

    def _errors(
        self, critics: Tree, next_value: NextValue, window: Transition, mask: Array, key: Key
    ) -> tuple[Float[Array, "lengths critics"], Float[Array, " critics"], Scalar | None]:
        """One window's TD errors for each of `n_steps`, its first values, and any entropy."""
        key, *next_keys = split(key, 1 + len(self.n_steps))
        first = jax.tree.map(lambda x: x[0], window)
        values = values_from(critics, first.obs, first.action, key)
        targets, entropy = [], None
        for ahead, next_key in zip(multi_n_step(window, self.gamma, mask, self.n_steps), next_keys):
            value, entropy = next_value(ahead.next_obs, next_key)
            targets.append(bootstrapped(ahead.reward, ahead.discount, value))
        errors = jnp.stack([values - target for target in detach(targets, beside=values)])
        return errors, values, entropy

    def _step_actor(
        self, sample_loss: Callable[..., ActorInfo], batch: Batch, key: Key, *more: Array
    ) -> tuple[Self, ActorInfo]:
        """One gradient step on the mean of `sample_loss(actor, step, *more, key).loss`."""
        check_single(self, "update_actor")
        steps = first_steps(windows_of(batch, 1)[0])

        def loss(actor: Tree) -> tuple[Scalar, ActorInfo]:
            actor = with_parts(actor, self._shared, self.critics)
            each = map_batch(functools.partial(sample_loss, actor), steps, *more, key=key)
            info = jax.tree.map(jnp.mean, each)
            return self._with_aux_loss(info.loss, info, (actor, self.critics), steps, key)

        actor, info = self._descend(self._actor, loss)
        return replace(self, _actor=actor), info

    def _check_networks(self, observation_space: Space, action_space: Space) -> None:
        continuous_parts(action_space, type(self).__name__)
        obs, action, key = zeros(observation_space), zeros(action_space), jr.key(0)
        self._try_out(obs, action_space, lambda obs: call(self.critics, obs, action, key=key))


def values_from(critics: Tree, obs: Obs, action: Action, key: Key) -> Float[Array, " critics"]:
    values = call(critics, obs, action, key=key)
    if jnp.ndim(values) != 1:
        raise ValueError(
            f"`critics(obs, action)` must give an array [critics], got shape {values.shape}."
        )
    return values
