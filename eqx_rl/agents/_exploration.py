"""How an agent explores: among action values, and for how long it holds its noise."""

import abc
from typing import cast, final

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, Real

from ..backend._random import fused, random_index, split
from ..core._data import Transition, unmask
from ..core._learner import Schedule, as_schedule, value_at
from ..core._masks import sample_legal
from ..losses._td import greedy
from ..support._arguments import as_count
from ..support._tree import copy, describe, replace
from ..support._types import Count, Flag, Key, Number, Obs, Self


def epsilon_greedy(
    q_values: Real[ArrayLike, " actions"],
    epsilon: Number,
    legal: Bool[ArrayLike, " actions"] | None = None,
    *,
    key: Key,
) -> Integer[Array, ""]:
    """With probability `epsilon` any legal action, and otherwise the best legal action."""
    coin_key, action_key = split(key)
    if legal is None:
        random = random_index(action_key, jnp.size(q_values))
    else:
        random = sample_legal(legal, key=action_key)
    return jnp.where(jr.uniform(fused(coin_key)) < epsilon, random, greedy(q_values, legal))


class AbstractExploration(eqx.Module):
    """How an agent with action values chooses while it explores."""

    @abc.abstractmethod
    def __call__(
        self,
        q_values: Float[Array, " actions"],
        legal: Bool[Array, " actions"],
        updates: Integer[Array, ""],
        *,
        key: Key,
    ) -> Integer[Array, ""]:
        """One of the `legal` actions. `updates` is the agent's count so far, for a schedule."""

    def after_update(self, steps: Transition, is_real: Array | None) -> Self:
        """Takes note of the steps that an update learned from. By default it does nothing."""
        return self


@final
class EpsilonGreedy(AbstractExploration):
    """`epsilon_greedy`, as the `exploration` of an agent.

    Args:
        epsilon: The chance of a random action, as a number or a schedule.
        waits: Whether the schedule begins only with the first update whose steps had a termination,
            or unequal rewards. Before that, every policy has the same return as far as the agent
            knows. Its values are noise, and acting on them would end the search for a first reward.

    Attributes:
        informed_updates: If it `waits`, the updates since then.
    """

    epsilon: Schedule
    informed_updates: Integer[Array, "*members"] | None

    def __init__(self, epsilon: Schedule, *, waits: bool = False):
        self.epsilon = as_schedule(epsilon, "epsilon", high=1.0)
        if waits:
            self.informed_updates = jnp.zeros((), jnp.int32)
        else:
            self.informed_updates = None

    def __call__(
        self,
        q_values: Float[Array, " actions"],
        legal: Bool[Array, " actions"] | None,
        updates: Integer[Array, ""],
        *,
        key: Key,
    ) -> Integer[Array, ""]:
        if self.informed_updates is not None:
            updates = self.informed_updates
        return epsilon_greedy(q_values, value_at(self.epsilon, updates), legal, key=key)

    def after_update(self, steps: Transition, is_real: Array | None) -> "EpsilonGreedy":
        count = self.informed_updates
        if count is None:
            return self
        has_terminated = steps.terminated.any(where=is_real)
        is_informed = (count > 0) | _rewards_differ(steps, is_real) | has_terminated
        count = jnp.where(is_informed, optax.safe_increment(count), count)
        return replace(self, informed_updates=count)


def chosen_exploration(
    exploration: object, epsilon: Schedule | None, *, default: EpsilonGreedy
) -> AbstractExploration:
    """A user's `exploration`, or `EpsilonGreedy(epsilon)`, or else the agent's `default`."""
    if exploration is None:
        if epsilon is not None:
            return EpsilonGreedy(epsilon)
        return default
    if epsilon is not None:
        raise TypeError("`epsilon` is a setting of the default `exploration`: give only one.")
    if not isinstance(exploration, AbstractExploration):
        raise TypeError(
            f"`exploration` must be an `rl.AbstractExploration`, got {describe(exploration)}."
        )
    return copy(exploration)


def explored_action(
    exploration: AbstractExploration, q_values: Array, obs: Obs, updates: Array, key: Key
) -> Integer[Array, ""]:
    """The action that `exploration` chooses among those that are legal in `obs`."""
    _, legal = unmask(obs)
    # A user's rule is always given a mask. Ours draws more cheaply where there is none.
    if legal is None and not isinstance(exploration, EpsilonGreedy):
        legal = jnp.ones(len(q_values), bool)
    return exploration(q_values, cast(Array, legal), updates, key=key)


@final
class NoiseHold(eqx.Module):
    """Decides for how long a run holds an agent's noise: only while the rewards are all equal.

    Holding has a price. A multi-step return credits an action with all its repeats, so that every
    action but the usual one looks ruinous. Rewards that differ guide the search without that.

    Args:
        hold_noise: The most steps for which one draw is held; see `HeldNoise`.

    Attributes:
        is_needed: Whether the noise is held now, unless it never is.
    """

    is_needed: Bool[Array, "*members"] | None
    hold_noise: int = eqx.field(static=True)

    def __init__(self, hold_noise: Count):
        self.hold_noise = as_count(hold_noise, "hold_noise")
        if self.hold_noise == 1:
            self.is_needed = None
        else:
            self.is_needed = jnp.array(True)

    def held_steps(self) -> int | Integer[Array, "..."]:
        """What `AbstractAgent.held_steps` should give."""
        if self.is_needed is None:
            return self.hold_noise
        return jnp.where(self.is_needed, self.hold_noise, 1)

    def after_update(self, steps: Transition, is_searching: Flag | bool = False) -> "NoiseHold":
        """Takes note of the steps that an update learned from.

        While the agent `is_searching`, the rewards do not count. They may be only the cost of
        acting, which teaches it to stand still before it has found the prize.
        """
        if self.hold_noise == 1:
            return self
        return replace(self, is_needed=is_searching | ~_rewards_differ(steps, steps.active))


def _rewards_differ(steps: Transition, is_real: Array | None) -> Bool[Array, ""]:
    highest = steps.reward.max(where=is_real, initial=-jnp.inf)
    lowest = steps.reward.min(where=is_real, initial=jnp.inf)
    return highest > lowest
