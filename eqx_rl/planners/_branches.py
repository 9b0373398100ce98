"""The actions that a node of a search tree can branch on."""

import abc
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Float

from ..backend._random import fused
from ..core._masks import Mask, mask_logits
from ..networks._bounds import Bounds
from ..support._tree import default_float
from ..support._types import Action, Key, Tree

_DEFAULT_BINS = 5


class AbstractBranches(eqx.Module):
    """Maps a policy's logits to a fixed number of branches, and branch weights back to a policy."""

    @abc.abstractmethod
    def uniform(self) -> Array:
        """Returns the logits of a uniform policy."""

    @abc.abstractmethod
    def expand(self, logits: Array, legal: Mask, key: Key, explore: bool) -> tuple[Array, Tree]:
        """Returns the prior logits of a node's branches, and a table of their actions."""

    @abc.abstractmethod
    def action(self, table: Action, branch: Array) -> Action:
        """Returns the action of one branch."""

    @abc.abstractmethod
    def policy(self, table: Action, weights: Array, logits: Array) -> Array:
        """Converts the branches' weights to probabilities of the shape of `logits`."""

    @abc.abstractmethod
    def greedy_action(self, logits: Array, legal: Mask) -> Action:
        """Returns the policy's greedy action, without a search."""


@final
class AllActions(AbstractBranches):
    """One branch for each discrete action."""

    n: int = eqx.field(static=True)

    def uniform(self) -> Array:
        return jnp.zeros(self.n, default_float())

    def expand(self, logits: Array, legal: Mask, key: Key, explore: bool) -> tuple[Array, Tree]:
        if logits.shape != (self.n,):
            raise ValueError(
                f"The policy's logits have shape {logits.shape}, but there are {self.n} actions: "
                "give one for each."
            )
        return mask_logits(logits, legal), None

    def action(self, table: Action, branch: Array) -> Action:
        return branch.astype(jnp.int32)

    def policy(self, table: Action, weights: Array, logits: Array) -> Array:
        return weights

    def greedy_action(self, logits: Array, legal: Mask) -> Action:
        return jnp.argmax(mask_logits(logits, legal)).astype(jnp.int32)


@final
class SampledBins(AbstractBranches):
    """Samples actions from a policy with independent bins per dimension (Hubert et al., 2021).

    The samples follow the policy, so their prior is uniform. If there are at most `count`
    combinations of bins, all are enumerated instead. The table is `[branches, dimensions]`, with
    actions in [-1, 1].
    """

    bounds: Bounds
    count: int = eqx.field(static=True)

    def uniform(self) -> Array:
        return jnp.zeros((self.bounds.size, _DEFAULT_BINS), default_float())

    def expand(self, logits: Array, legal: Mask, key: Key, explore: bool) -> tuple[Array, Tree]:
        if logits.ndim != 2 or len(logits) != self.bounds.size or logits.shape[1] < 2:
            raise ValueError(
                f"The policy's logits have shape {logits.shape}, but continuous actions need "
                f"({self.bounds.size}, bins), with at least 2 bins."
            )
        size, bins = logits.shape
        if bins**size <= self.count:
            chosen = np.indices((bins,) * size).reshape(size, -1).T
            return logits[np.arange(size), chosen].sum(1), _bin_values(chosen, bins)
        draws = jr.uniform(fused(key), (self.count, size, 1), logits.dtype)
        chosen = (jax.nn.softmax(logits).cumsum(1)[None, :, :-1] <= draws).sum(2)
        if not explore:
            chosen = chosen.at[0].set(jnp.argmax(logits, 1))
        return jnp.zeros(self.count, logits.dtype), _bin_values(chosen, bins)

    def action(self, table: Action, branch: Array) -> Action:
        return self.bounds.from_unit(table[branch])

    def policy(self, table: Action, weights: Array, logits: Array) -> Array:
        bins = logits.shape[1]
        chosen = jnp.round((table + 1) * (bins - 1) / 2).astype(jnp.int32)
        return (weights[:, None, None] * jax.nn.one_hot(chosen, bins, dtype=weights.dtype)).sum(0)

    def greedy_action(self, logits: Array, legal: Mask) -> Action:
        return self.bounds.from_unit(_bin_values(jnp.argmax(logits, 1), logits.shape[1]))


def _bin_values(chosen: Array | np.ndarray, bins: int) -> Float[Array, "..."]:
    return 2 * jnp.asarray(chosen, default_float()) / (bins - 1) - 1
