"""Calling critics of actions, which may have atoms and batch norms."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core._calls import call, map_batch
from ..core._weights import in_training
from ..networks._batch_norm import BatchNorm
from ..support._tree import concatenate, holds
from ..support._types import Action, Key, Network, Obs


def critic_values(critics: Network, obs: Obs, action: Action, key: Key) -> Float[Array, " critics"]:
    """`critics(obs, action)`, checked to be one value for each critic."""
    values = call(critics, obs, action, key=key)
    if jnp.ndim(values) != 1:
        raise ValueError(
            f"`critics(obs, action)` must give an array [critics], got shape {values.shape}."
        )
    return values


def atoms_of(critics: Network) -> Array | None:
    """The returns that the critics' logits are of. It is `None` if they give plain values."""
    return getattr(critics, "atoms", None)  # A user's critics may lack the attribute.


def critic_outputs(
    critics: Network,
    target_critics: Network,
    pairs: tuple[Obs, Action],
    next_pairs: tuple[Obs, Action],
    *,
    as_one_batch: bool = False,
    key: Key,
    target_key: Key,
) -> tuple[Array, Array]:
    """The critics' values or logits for a batch of `pairs`, and the targets' for `next_pairs`.

    An actor's actions are distributed unlike those of a buffer, so a batch norm must not see the
    two apart (Bhatt et al., 2024). If the critics hold a `BatchNorm`, or with `as_one_batch`, both
    batches pass through them as one, and through the targets too. Where `target_critics` is `None`,
    the critics are their own targets.
    """

    def outputs(critics: Network, pairs: tuple[Obs, Action], key: Key) -> Array:
        return map_batch(functools.partial(_outputs, critics), *pairs, key=key)

    if target_critics is not None and not as_one_batch and not holds(critics, BatchNorm):
        return outputs(critics, pairs, key), outputs(target_critics, next_pairs, target_key)
    size = len(jax.tree.leaves(pairs)[0])
    both = concatenate(pairs, next_pairs)
    online = outputs(critics, both, key)
    if target_critics is None:
        return online[:size], online[size:]
    targets = outputs(in_training(target_critics, records=False), both, target_key)
    return online[:size], targets[size:]


def _outputs(critics: Network, obs: Obs, action: Action, key: Key) -> Float[Array, "critics ..."]:
    if atoms_of(critics) is None:
        return critic_values(critics, obs, action, key)
    return call(critics, obs, action, key=key, method="outputs")
