"""Exploration among discrete actions."""

import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, ArrayLike, Bool, Integer, Real

from ..core._masks import sample_legal
from ..core._random import fused, random_index, split
from ..core._types import Key, Number
from ..losses._td import greedy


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
