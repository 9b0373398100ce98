"""N-step returns."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ..core._data import Transition
from ..support._types import Number, Obs, Tree, default_float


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
