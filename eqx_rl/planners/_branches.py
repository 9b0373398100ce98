"""Which actions branch off a node of a search tree."""

import abc
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Float

from ..core._random import fused
from ..core._spaces import mask_logits
from ..core._types import Action, Key, default_float
from ..networks._bounds import Bounds

_DEFAULT_BINS = 5


class AbstractBranches(eqx.Module):
    """Turns a policy's logits into a fixed number of branches, and their weights back."""

    @abc.abstractmethod
    def uniform(self) -> Array:
        """The logits of a policy that knows nothing."""

    @abc.abstractmethod
    def open(self, logits: Array, legal: Any, key: Key, explore: bool) -> tuple[Array, Any]:
        """The prior logits of a node's branches, and a table of what they stand for."""

    @abc.abstractmethod
    def action(self, table: Any, branch: Array) -> Action:
        """The action along one branch."""

    @abc.abstractmethod
    def policy(self, table: Any, weights: Array, logits: Array) -> Array:
        """Weights of the branches as probabilities of the shape of `logits`."""

    @abc.abstractmethod
    def likeliest(self, logits: Array, legal: Any) -> Action:
        """The policy's own choice, without a search."""


@final
class AllActions(AbstractBranches):
    """One branch for each discrete action."""

    n: int = eqx.field(static=True)

    def uniform(self) -> Array:
        return jnp.zeros(self.n, default_float())

    def open(self, logits: Array, legal: Any, key: Key, explore: bool) -> tuple[Array, Any]:
        if logits.shape != (self.n,):
            raise ValueError(
                f"The policy's logits have shape {logits.shape}, but there are {self.n} actions: "
                "give one for each."
            )
        return mask_logits(logits, legal), None

    def action(self, table: Any, branch: Array) -> Action:
        return branch.astype(jnp.int32)

    def policy(self, table: Any, weights: Array, logits: Array) -> Array:
        return weights

    def likeliest(self, logits: Array, legal: Any) -> Action:
        return jnp.argmax(mask_logits(logits, legal)).astype(jnp.int32)


@final
class SampledBins(AbstractBranches):
    """Draws from a policy with independent bins for each dimension (Hubert et al., 2021).

    The draws follow the policy, so their prior is uniform. Where all combinations of bins are no
    more than the draws would be, they are listed instead. The table is `[branches, dimensions]`,
    with actions in [-1, 1].
    """

    bounds: Bounds
    count: int = eqx.field(static=True)

    def uniform(self) -> Array:
        return jnp.zeros((self.bounds.size, _DEFAULT_BINS), default_float())

    def open(self, logits: Array, legal: Any, key: Key, explore: bool) -> tuple[Array, Any]:
        if logits.ndim != 2 or len(logits) != self.bounds.size or logits.shape[1] < 2:
            raise ValueError(
                f"The policy's logits have shape {logits.shape}, but continuous actions need "
                f"({self.bounds.size}, bins), with at least 2 bins."
            )
        size, bins = logits.shape
        if bins**size <= self.count:
            chosen = np.indices((bins,) * size).reshape(size, -1).T
            return logits[np.arange(size), chosen].sum(1), _unit(jnp.asarray(chosen), bins)
        draws = jr.uniform(fused(key), (self.count, size, 1), logits.dtype)
        chosen = (jax.nn.softmax(logits).cumsum(1)[None, :, :-1] <= draws).sum(2)
        chosen = chosen if explore else chosen.at[0].set(jnp.argmax(logits, 1))
        return jnp.zeros(self.count, logits.dtype), _unit(chosen, bins)

    def action(self, table: Any, branch: Array) -> Action:
        return self.bounds.from_unit(table[branch])

    def policy(self, table: Any, weights: Array, logits: Array) -> Array:
        bins = logits.shape[1]
        chosen = jnp.round((table + 1) * (bins - 1) / 2).astype(jnp.int32)
        return (weights[:, None, None] * jax.nn.one_hot(chosen, bins, dtype=weights.dtype)).sum(0)

    def likeliest(self, logits: Array, legal: Any) -> Action:
        return self.bounds.from_unit(_unit(jnp.argmax(logits, 1), logits.shape[1]))


def _unit(chosen: Array, bins: int) -> Float[Array, "..."]:
    return 2 * chosen.astype(default_float()) / (bins - 1) - 1
