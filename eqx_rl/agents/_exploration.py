"""Epsilon-greedy actions, and how long an agent needs to explore for."""

import jax.numpy as jnp
import jax.random as jr
import optax
from jaxtyping import Array, ArrayLike, Bool, Integer, Real

from ..backend._random import fused, random_index, split
from ..core._data import Transition
from ..core._masks import sample_legal
from ..core._schedules import LinearSchedule
from ..losses._td import greedy
from ..support._types import Flag, Key, Number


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


def default_epsilon(end: float, updates: int) -> tuple[LinearSchedule, Integer[Array, ""]]:
    """A schedule, and the count that it reads, for `count_informed`."""
    return LinearSchedule(1.0, end, updates), jnp.zeros((), jnp.int32)


def count_informed(
    count: Integer[Array, ""] | None, steps: Transition, is_real: Array | None
) -> Integer[Array, ""] | None:
    """Counts the updates from the first whose `steps` had a termination, or unequal rewards.

    Before that, every policy has the same return as far as the agent knows. Its values are noise,
    and acting on them would only end the search for a first reward.
    """
    if count is None:
        return None
    has_ended = steps.terminated.any(where=is_real)
    is_informed = (count > 0) | _rewards_differ(steps, is_real) | has_ended
    return jnp.where(is_informed, optax.safe_increment(count), count)


def first_need(hold_noise: int) -> Bool[Array, ""] | None:
    """What `needs_held_noise` is before any update."""
    return None if hold_noise == 1 else jnp.array(True)


def needs_held_noise(
    steps: Transition, hold_noise: int, is_searching: Flag | bool = False
) -> Bool[Array, ""] | None:
    """Whether a run should hold the noise: if the rewards of the latest `steps` are all equal.

    Holding has a price. A multi-step return credits an action with all its repeats, so that every
    action but the usual one looks ruinous. Rewards that differ guide the search without that.

    While the agent `is_searching`, the rewards do not count. They may be only the cost of acting,
    which teaches it to stand still before it has found the prize.
    """
    if hold_noise == 1:
        return None
    return is_searching | ~_rewards_differ(steps, steps.active)


def _rewards_differ(steps: Transition, is_real: Array | None) -> Bool[Array, ""]:
    highest = steps.reward.max(where=is_real, initial=-jnp.inf)
    lowest = steps.reward.min(where=is_real, initial=jnp.inf)
    return highest > lowest
