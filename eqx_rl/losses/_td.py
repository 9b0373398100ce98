"""Temporal-difference learning for one sample: returns, targets, losses, and the terms of DQN."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, Real

from ..backend._kernels import argmax, total
from ..core._data import Transition
from ..core._info import Info
from ..core._weights import detach
from ..support._arguments import as_coefficient
from ..support._tree import default_float
from ..support._types import Coefficient, Number, Obs, Scalar, Tree

Metrics: TypeAlias = dict[str, Array]
Loss: TypeAlias = ArrayLike | tuple[ArrayLike, Metrics]
"""What a loss returns: its value, or that with numbers to record, by name."""


@final
class ReturnDistribution(NamedTuple):
    """The target of an agent that learns categorical distributions.

    Attributes:
        returns: Its support, which need not be the network's atoms.
        probs: The probability of each.
    """

    returns: Float[Array, " atoms"]
    probs: Float[Array, " atoms"]


def expected_return(target: Array | ReturnDistribution) -> Scalar:
    if isinstance(target, ReturnDistribution):
        return jnp.sum(target.probs * target.returns)
    return target.mean()


@final
class NStep(eqx.Module):
    """An n-step transition, whose target is `reward + discount * V(next_obs)`."""

    reward: Float[Array, "*batch"]
    discount: Float[Array, "*batch"]
    next_obs: Obs


def n_step(transitions: Transition, gamma: Number, mask: ArrayLike | None = None) -> NStep:
    """Sums the discounted rewards of one window, up to the end of its episode or of `mask`.

    Args:
        transitions: Consecutive steps, with a leading axis `[n]`.
        gamma: The discount of one step.
        mask: Booleans `[n]`, false where the window holds no real step. The first step must be
            real, as it is in every window that a buffer gives.

    Returns:
        An object with the `reward` of the `k` steps summed, the `next_obs` of the last of them,
        and the `discount`: `gamma ** k`, or 0 after a termination.
    """
    rewards = jnp.asarray(transitions.reward, default_float())
    terminated = jnp.asarray(transitions.terminated, bool)
    truncated = jnp.asarray(transitions.truncated, bool)
    if mask is None:
        mask = jnp.ones(rewards.shape, bool)
    else:
        mask = jnp.asarray(mask, bool)
    shapes = [x.shape for x in (rewards, terminated, truncated, mask)]
    if rewards.ndim != 1 or rewards.size == 0 or len(set(shapes)) > 1:
        raise ValueError(
            "`n_step` takes one window, whose reward, terminated, truncated and mask all have "
            f"shape (n,), but got {shapes}. Map it over a batch with `jax.vmap`."
        )
    gamma = jnp.asarray(gamma, rewards.dtype)
    discounts = jnp.where(terminated, 0, gamma)
    continues = ~(terminated | truncated)[:-1] & mask[1:]

    def backup(later: Tree, step: Tree) -> tuple[Tree, None]:
        later_reward, later_discount, later_steps = later
        reward, discount, continues = step
        return (
            reward + jnp.where(continues, gamma * later_reward, 0),
            jnp.where(continues, gamma * later_discount, discount),
            jnp.where(continues, later_steps + 1, 0),
        ), None

    final_step = rewards[-1], discounts[-1], jnp.int32(0)
    earlier = rewards[:-1], discounts[:-1], continues
    (reward, discount, last), _ = jax.lax.scan(backup, final_step, earlier, reverse=True, unroll=8)
    index = last if len(rewards) > 1 else 0
    next_obs = jax.tree.map(lambda x: jnp.asarray(x)[index], transitions.next_obs)
    return NStep(reward, discount, next_obs)


def multi_n_step(
    window: Transition, gamma: Number, mask: Array, lengths: tuple[int, ...]
) -> list[NStep]:
    """`n_step` over the first `n` steps of one window, for each `n` of `lengths`."""
    return [n_step(jax.tree.map(lambda x, n=n: x[:n], window), gamma, mask[:n]) for n in lengths]


def greedy(
    q_values: Real[ArrayLike, " actions"], legal: Bool[ArrayLike, " actions"] | None = None
) -> Integer[Array, ""]:
    """Returns the legal action of the highest value; the first of them in a tie."""
    scores = jnp.asarray(q_values)
    if legal is not None:
        # The floor keeps a legal action of value -inf ahead of the illegal ones.
        floored = jnp.maximum(scores, jnp.finfo(jnp.float32).min)
        scores = jnp.where(legal, floored, -jnp.inf)
    return argmax(scores)


def take_action(values: Real[Array, "actions ..."], action: Integer[Array, ""]) -> Array:
    """`values[action]` as a masked sum, whose gradient needs no scatter."""
    chosen = jax.lax.broadcasted_iota(action.dtype, values.shape, 0) == action
    return total(jnp.where(chosen, values, 0))


def double_q_value(
    online: Real[ArrayLike, " actions"],
    target: Real[ArrayLike, " actions"],
    legal: Bool[ArrayLike, " actions"] | None = None,
) -> Real[Array, ""]:
    """The target network's value of the online network's legal choice (van Hasselt et al., 2016).

    With the target's values in both places, it is the maximum of ordinary Q-learning.
    """
    return take_action(jnp.asarray(target), greedy(online, legal))


def td_target(reward: Number, discount: Number, next_value: ArrayLike) -> Array:
    """`reward + discount * next_value`, as a constant: no gradient flows through it.

    With a discount of 0 the next value is ignored, even if it is not finite.
    """
    return jax.lax.stop_gradient(bootstrapped(reward, discount, next_value))


def bootstrapped(reward: Number, discount: Number, next_value: ArrayLike) -> Array:
    """`td_target` with its gradient, for a loss that detaches it."""
    return jnp.multiply(discount, jnp.where(discount == 0, 0, next_value)) + reward


def td_loss(prediction: Number, target: Number, huber_delta: Number = 1.0) -> Scalar:
    """The Huber loss of one prediction: `error**2 / 2` up to `huber_delta`, then linear.

    No gradient flows into `target`. An infinite `huber_delta` gives half the squared error.
    """
    if jnp.shape(prediction) != () or jnp.shape(target) != ():
        raise ValueError(
            f"`td_loss` takes two scalars, got shapes {jnp.shape(prediction)} and "
            f"{jnp.shape(target)}. Map it over a batch with `jax.vmap`."
        )
    prediction = jnp.asarray(prediction, default_float())
    return huber(prediction - detach(target, beside=prediction), huber_delta)


def huber(error: Array, delta: Number) -> Array:
    """The Huber loss. The gradient of `optax.huber_loss` rounds to 0 when `delta` is large."""
    clipped = jnp.clip(error, -delta, delta)  # pyright: ignore[reportOperatorIssue]
    return clipped * (error - clipped / 2)


@final
class QSample(eqx.Module):
    """One step and its n-step successor, as the terms of a Q-learning loss see them.

    The four kinds of values are `[actions]`, or `[actions, atoms]` for a distributional agent. Any
    memory has been taken into account, and what a term does not read is never computed.

    Attributes:
        obs: The step's observation.
        action: Its action.
        info: Its info. A buffer has the entries that a term names in `reads_info`.
        reward: The discounted sum of the rewards up to the successor.
        discount: The weight of the successor: `gamma ** n`, or 0 after a termination.
        next_obs: The successor.
        values: The online network's, in `obs`. Only these have a gradient.
        target_values: The target network's.
        next_values: The online network's, in `next_obs`. They are 0 after a termination.
        next_target_values: The target network's, likewise.
        legal: Booleans `[actions]`, which are all true if the task has no mask.
        next_legal: Likewise in `next_obs`. At least one is true, also after a termination.
        atoms: For `CategoricalDQN`, the returns that the values are the logits of.
        updates: The agent's count so far, for a schedule.
    """

    obs: Obs
    action: Integer[Array, ""]
    info: Info | None
    reward: Scalar
    discount: Scalar
    next_obs: Obs
    values: Float[Array, "actions ..."]
    target_values: Float[Array, "actions ..."]
    next_values: Float[Array, "actions ..."]
    next_target_values: Float[Array, "actions ..."]
    legal: Bool[Array, " actions"]
    next_legal: Bool[Array, " actions"]
    atoms: Float[Array, " atoms"] | None
    updates: Integer[Array, ""]

    @property
    def value(self) -> Array:
        """`values[action]`."""
        return take_action(self.values, self.action)


QTarget: TypeAlias = Callable[[QSample], Tree]
QLoss: TypeAlias = Callable[[QSample, Tree], Loss]


def expected_values(outputs: Float[Array, "actions ..."], atoms: Array | None) -> Array:
    """The mean return of each action, from its value, its quantiles, or its logits over `atoms`."""
    if atoms is not None:
        return jax.vmap(lambda logits: jnp.sum(jax.nn.softmax(logits) * atoms))(outputs)
    if outputs.ndim == 1:
        return outputs
    return outputs.mean(1)


@final
class GreedyTarget(eqx.Module):
    """`reward + discount * Q_target(s', a')`, where `a'` is the legal action of the highest value.

    For a distributional agent it is that action's whole distribution, shifted and scaled.

    Args:
        double: Whether the online network chooses `a'` (van Hasselt et al., 2016), or the target.
    """

    double: bool = eqx.field(static=True, default=True)

    def __call__(self, sample: QSample) -> Array | ReturnDistribution:
        if self.double:
            chooser = sample.next_values
        else:
            chooser = sample.next_target_values
        next_action = greedy(expected_values(chooser, sample.atoms), sample.next_legal)
        next_value = take_action(sample.next_target_values, next_action)
        if sample.atoms is None:
            return bootstrapped(sample.reward, sample.discount, next_value)
        returns = bootstrapped(sample.reward, sample.discount, sample.atoms)
        return ReturnDistribution(returns, jax.nn.softmax(next_value))


@final
class HuberLoss(eqx.Module):
    """`td_loss` of the action taken.

    Args:
        huber_delta: The error at which the loss turns from quadratic to linear. By default it
            never does. A linear loss discounts rare, large errors, such as those at a termination,
            which are all that keeps the values from growing without end.
    """

    huber_delta: Coefficient

    def __init__(self, huber_delta: Number = math.inf):
        self.huber_delta = as_coefficient(huber_delta, "huber_delta")

    def __call__(self, sample: QSample, target: Scalar) -> Scalar:
        return td_loss(sample.value, target, self.huber_delta)
