"""The base of the agents that learn an actor through critics of continuous actions."""

import abc
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, TypeAlias, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, Integer

from ..backend._loops import repeat_if
from ..backend._random import split
from ..core._calls import call, check_single, extra_key, map_batch
from ..core._data import Batch, Extras, Transition, first_steps, windows_of
from ..core._learner import Learner, Target
from ..core._policy import Memory
from ..core._spaces import Space, continuous_parts, zeros
from ..core._weights import detach
from ..losses._critic_terms import CriticLoss, CriticSample, CriticTarget
from ..losses._td import Metrics, NStep, expected_return, expected_values, multi_n_step
from ..networks._parts import with_parts
from ..networks._recall import count_memories, first_memory, has_memory, recall, with_readers
from ..support._tree import replace, select
from ..support._types import (
    Coefficient,
    Key,
    Leaf,
    Network,
    Networks,
    Obs,
    Scalar,
    Self,
)
from ._base import AbstractReplayAgent
from ._critic_outputs import critic_values
from ._exploration import NoiseHold
from ._learning import (
    AbstractLearningAgent,
    UpdateMetrics,
    ValueMetrics,
    checked_loss,
    checked_target,
    setting_at,
    try_out,
    value_limit,
)
from ._sequence_replay import SequenceReplay

_SEARCHING_UPDATES = 4_000

NextValues: TypeAlias = Callable[[Obs, Key], tuple[Array, Scalar | None]]
"""The target critics' values of a successor and, for a random actor, the action's log-density."""


class CriticTerms(NamedTuple):
    """The critics' losses, and what is recorded of them. All lead with the axes `[batch, n_steps]`.

    Attributes:
        losses: Each critic's, along a last axis.
        errors: Likewise their TD errors.
        values: Likewise their values of the action taken.
        entropies: Minus the log-density of a random actor's action in the successor.
        metrics: Those of `td_loss`.
    """

    losses: Array
    errors: Array
    values: Array
    entropies: Array | None
    metrics: Metrics


@final
class CriticInfo(ValueMetrics):
    """The report on one update of the critics.

    Attributes:
        priorities: Each sample's absolute TD error, averaged over the critics. For a sequence it is
            a mix of the largest and the mean of its steps'.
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

    A subclass says how successors are valued, and how its actor learns. Its constructor sets
    `aux_loss`, `gamma` and the fields below.

    Attributes:
        n_steps: The lengths of the returns, as a tuple.
        takes_short_windows: Whether a batch's windows may be shorter than the longest of those.
        actor_period: The actor learns at every so many updates.
        since_actor: The updates since it last did; at first 0.
        shared: The parts that the actor shares with the critics, from `toolkit.shared_parts`.
        learner: That of the critics, which own any part that the actor shares with them.
        actor_learner: That of the actor.
        target: The target critics, if there are any.
        noise_hold: For how long a run holds the actor's noise.
        td_target: `td_target(sample)`, the target of a `CriticSample`.
        td_loss: `td_loss(sample, target)`, each critic's loss.
        sequences: How it reads the buffer if it has a memory, and otherwise `None`.
            `SequenceReplay.of(critics)` gives either.
    """

    actor_learner: Learner
    target: Target | None
    gamma: Coefficient
    actor_period: Integer[Array, "*members"]
    noise_hold: NoiseHold
    td_target: CriticTarget
    td_loss: CriticLoss
    since_actor: Integer[Array, "*members"]
    n_steps: tuple[int, ...] = eqx.field(static=True)
    shared: tuple[str, ...] = eqx.field(static=True)
    takes_short_windows: bool = eqx.field(static=True, default=False, kw_only=True)
    # Equinox stores a default only if it has a converter, and a subclass need not set this.
    sequences: SequenceReplay | None = eqx.field(default=None, kw_only=True, converter=lambda x: x)
    default_n_steps: ClassVar[int] = 3
    value_networks = "critics", "target_critics", "value_network"

    updates = setting_at("learner.updates")
    hold_noise = setting_at("noise_hold.hold_noise")

    @abc.abstractmethod
    def critic_terms(
        self, critics: Network, windows: Transition, mask: Array, key: Key, batch_key: Key
    ) -> CriticTerms:
        """`key` is to be split among the samples, and `batch_key` is for all of them."""

    @abc.abstractmethod
    def delayed_update(self, batch: Batch, key: Key) -> Self:
        """What happens on every `actor_period`-th update."""

    @property
    def actor(self) -> Network:
        """The network that acts, as trained so far."""
        return with_parts(self.actor_learner.model, self.shared, self.critics)

    @property
    def critics(self) -> Network:
        """The networks that value actions, as trained so far."""
        return self.learner.model

    @property
    def target_critics(self) -> Network:
        """The copy of `critics` that targets come from."""
        return self.critics if self.target is None else self.target.model

    @property
    def tau(self) -> Leaf:
        return None if self.target is None else self.target.tau

    @property
    def priority_mix(self) -> Leaf:
        if self.sequences is None:
            return None
        return self.sequences.priority_mix

    @property
    def reading(self) -> Self:
        """This agent, with networks that read the features of an observation that is recalled.

        Such observations come from `recall`, and are those that `step_actor` gives its loss.
        """
        if self.sequences is None:
            return self
        learner = replace(self.learner, model=with_readers(self.critics))
        if self.target is None:
            return replace(self, learner=learner)
        target = replace(self.target, model=with_readers(self.target.model))
        return replace(self, learner=learner, target=target)

    @property
    def networks(self) -> Networks:
        return self.actor, self.critics

    @property
    def window(self) -> int:
        if self.sequences is None:
            return max(self.n_steps)
        return self.sequences.window(max(self.n_steps))

    def held_steps(self) -> int | Integer[Array, "..."]:
        return self.noise_hold.held_steps()

    def start(self, *, key: Key) -> Memory:
        return first_memory(self.critics)

    def recall(self, obs: Obs, memory: Memory) -> tuple[Obs, Memory, Extras]:
        """For `step`: `obs` as `reading.actor` takes it, the next memory, and the extras."""
        self._check_memory()
        if self.sequences is None:
            return obs, None, None
        _, obs, next_memory = recall(self.critics, obs, memory)
        return obs, next_memory, self.sequences.store(memory)

    def update(self, batch: Batch, *, key: Key) -> tuple[Self, CriticInfo]:
        """Updates the critics and, on every `actor_period`-th call, the actor on the same batch."""
        critic_key, actor_key = split(key)
        agent, info = self.update_critics(batch, key=critic_key)
        is_due = self.since_actor + 1 >= self.actor_period
        agent = replace(agent, since_actor=jnp.where(is_due, 0, self.since_actor + 1))

        def delayed(agent: Self) -> Self:
            return select(is_due, agent.delayed_update(batch, actor_key), agent)

        return repeat_if(is_due, 1, delayed, agent), info

    def update_critics(self, batch: Batch, *, key: Key) -> tuple[Self, CriticInfo]:
        """One gradient step of the critics, and one move of their targets."""
        check_single(self, "update")
        self._check_memory()
        windows, mask = windows_of(batch, self.window, self.takes_short_windows)
        key, batch_key = split(key)
        limit = value_limit(jnp.where(mask, windows.reward, 0), self.gamma)

        def loss(critics: Network) -> tuple[Scalar, CriticInfo]:
            if self.sequences is None:
                steps = first_steps(windows)
                terms = self.critic_terms(critics, windows, mask, key, batch_key)
                losses, priorities = _sample_losses(terms)
            else:
                recalled = self.sequences.recalled_windows(
                    critics, self.critics, windows, mask, extra_key(key, "sequences")
                )
                steps = first_steps(recalled.windows)
                critics = with_readers(critics)
                terms = self.reading.critic_terms(
                    critics, recalled.windows, recalled.mask, key, batch_key
                )
                losses, errors = map(recalled.by_sequence, _sample_losses(terms))
                losses = losses.mean(0)
                priorities = self.sequences.priorities(errors, mask[:, -1])
            total = jnp.mean(batch.weights * losses)
            means = jax.tree.map(jnp.mean, terms)
            info = CriticInfo(
                priorities,
                total,
                means.values,
                means.entropies,
                td_error=jnp.abs(terms.errors).mean(),
                value_limit=limit,
            )
            actor = with_parts(self.actor_learner.model, self.shared, critics)
            info = info.with_metrics(**means.metrics)
            return self.with_aux_loss(total, info, (actor, critics), steps, key)

        learner, info = self.descend(self.learner, loss)
        if self.target is None:
            target = None
        else:
            target = self.target.track(learner.model)
        is_searching = self.updates < _SEARCHING_UPDATES
        noise_hold = self.noise_hold.after_update(first_steps(windows), is_searching)
        return replace(self, learner=learner, target=target, noise_hold=noise_hold), info

    def window_terms(
        self, critics: Network, next_values: NextValues, windows: Transition, mask: Array, key: Key
    ) -> CriticTerms:
        """`critic_terms` for critics that can take each window apart from the others."""

        def one(window: Transition, mask: Array, key: Key) -> CriticTerms:
            key, *next_keys = split(key, 1 + len(self.n_steps))
            step = jax.tree.map(lambda x: x[0], window)
            values = critic_values(critics, step.obs, step.action, key)
            aheads = multi_n_step(window, self.gamma, mask, self.n_steps)
            each = []
            for ahead, next_key in zip(aheads, next_keys):
                later, log_prob = next_values(ahead.next_obs, next_key)
                each.append(self.sample_terms(step, ahead, values, later, log_prob, None))
            return jax.tree.map(lambda *terms: jnp.stack(terms), *each)

        return map_batch(one, windows, mask, key=key)

    def entropy_bonus(self, log_prob: Scalar | None) -> Scalar:
        """What a successor gains in value if its action has this log-density."""
        return jnp.zeros(())

    def sample_terms(
        self,
        step: Transition,
        ahead: NStep,
        values: Array,
        next_values: Array,
        next_log_prob: Scalar | None,
        atoms: Array | None,
    ) -> CriticTerms:
        """Applies `td_target` and `td_loss` to one step, for one length of return."""
        sample = CriticSample(
            step=step,
            reward=ahead.reward,
            discount=ahead.discount,
            next_obs=ahead.next_obs,
            values=values,
            next_target_values=next_values,
            next_entropy_bonus=self.entropy_bonus(next_log_prob),
            atoms=atoms,
            updates=self.updates,
        )
        terms = td_terms(sample, self.td_target, self.td_loss)
        if next_log_prob is None:
            return terms
        return terms._replace(entropies=-next_log_prob)

    def step_actor(
        self, sample_loss: Callable[..., ActorInfo], batch: Batch, key: Key, *more: Array
    ) -> tuple[Self, ActorInfo]:
        """One gradient step on the mean of `sample_loss(actor, step, *more, key).loss`."""
        check_single(self, "update_actor")
        if self.sequences is None:
            windows, _ = windows_of(batch, 1)
        else:
            windows, _, _ = self.sequences.recalled_windows(
                self.critics,
                self.critics,
                *windows_of(batch, self.window),
                extra_key(key, "sequences"),
            )
        steps = first_steps(windows)
        critics = self.reading.critics

        def loss(actor: Network) -> tuple[Scalar, ActorInfo]:
            actor = with_parts(actor, self.shared, critics)
            each = map_batch(functools.partial(sample_loss, actor), steps, *more, key=key)
            info = jax.tree.map(jnp.mean, each)
            return self.with_aux_loss(info.loss, info, (actor, critics), steps, key)

        actor_learner, info = self.descend(self.actor_learner, loss)
        return replace(self, actor_learner=actor_learner), info

    def check_networks(self, observation_space: Space, action_space: Space) -> None:
        continuous_parts(action_space, type(self).__name__)
        action = zeros(action_space)

        def values(obs: Obs) -> Array:
            obs, _, _ = self.recall(obs, first_memory(self.critics))
            return call(self.reading.critics, obs, action, key=jr.key(0))

        try_out(self, zeros(observation_space), action_space, values)

    def _check_memory(self) -> None:
        if not has_memory(self.networks):
            return
        name = type(self).__name__
        is_shared = has_memory(self.actor) and not has_memory(self.actor_learner.model)
        if not is_shared or count_memories(self.critics) != 1:
            raise TypeError(
                f"The actor and the critics of {name} can have only one memory, which they share: "
                "give the same `RecurrentEncoder` to both as `encoder=`. Networks of your own need "
                "it as their attribute `encoder`, and `share_encoder=True`."
            )
        if self.sequences is None:
            raise ValueError(
                f"The networks have a memory, but {name} replays single steps. In its constructor, "
                "set `self.sequences = rl.SequenceReplay.of(critics)`."
            )


def _sample_losses(terms: CriticTerms) -> tuple[Float[Array, " batch"], Float[Array, " batch"]]:
    """Each sample's loss, summed over `n_steps`, and its mean absolute TD error."""
    return terms.losses.mean(2).sum(1), jnp.abs(terms.errors).mean((1, 2))


def td_terms(sample: CriticSample, td_target: CriticTarget, td_loss: CriticLoss) -> CriticTerms:
    """Applies the two terms to one sample, and checks what they give."""
    # What follows a termination may be anything, even NaN, and `0 * NaN` is NaN.
    has_ended = sample.discount == 0
    sample = replace(
        sample,
        next_target_values=jnp.where(has_ended, 0, sample.next_target_values),
        next_entropy_bonus=jnp.where(has_ended, 0, sample.next_entropy_bonus),
    )
    target = detach(checked_target(td_target(sample), (), sample.atoms), beside=sample.values)
    losses, metrics = checked_loss(td_loss(sample, target), sample.values.shape[:1], "td_loss")
    means = expected_values(sample.values, sample.atoms)
    return CriticTerms(losses, means - expected_return(target), means, None, metrics)
