"""Epochs over the steps of a rollout."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..core._calls import extra_key
from ..core._random import shuffled, split
from ..core._tree import scan_over
from ..core._types import Key, Tree

T = TypeVar("T")


def over_minibatches(
    step: Callable[[T, Tree, Key], tuple[T, Tree]],
    carry: T,
    samples: Tree,
    num_epochs: int,
    num_minibatches: int,
    key: Key,
) -> tuple[T, Tree]:
    """Applies `step(carry, minibatch, key) -> (carry, out)` to `samples`, shuffled for each epoch.

    Returns the last carry and the mean of `out`.
    """
    count, steps = len(jax.tree.leaves(samples)[0]), num_epochs * num_minibatches
    check_minibatches(count, num_minibatches)
    orders = jax.vmap(lambda key: shuffled(key, count))(split(key, num_epochs))

    def once(carry: T, draws: tuple[Array, Key]) -> tuple[T, Tree]:
        order, key = draws
        minibatch = jax.tree.map(lambda x: x.at[order].get(mode="promise_in_bounds"), samples)
        return step(carry, minibatch, key)

    carry, outs = scan_over(once, carry, (orders.reshape(steps, -1), split(extra_key(key), steps)))
    return carry, jax.tree.map(jnp.mean, outs)


def check_minibatches(count: int, num_minibatches: int) -> None:
    if count % num_minibatches:
        raise ValueError(
            f"Cannot split {count} steps into {num_minibatches} equal minibatches: choose a "
            "`num_minibatches` that divides `num_envs * horizon`."
        )
