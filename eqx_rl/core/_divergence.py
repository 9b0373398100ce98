"""Telling whether an agent's learning state has stopped being finite."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from ._learner import Learner
from ._types import Flag, Tree


def count_infinities(agent: Tree) -> Float32[Array, ""]:
    """How many of the agent's numbers are infinite, or NaN if it has certainly diverged.

    An infinity may be a constant, such as an attention mask or a bound, so only a count that rises
    in training shows divergence. A NaN, or an infinite moment in an optimiser, always does.
    """
    moments = {id(x) for learner in learners(agent) for x in _optimizer_moments(learner)}

    def count(x: Tree) -> Array:
        is_certain = ~jnp.isfinite(x) if id(x) in moments else jnp.isnan(x)
        return jnp.where(is_certain, jnp.nan, jnp.isinf(x).astype(jnp.float32)).ravel()

    leaves = filter(eqx.is_inexact_array, jax.tree.leaves(agent))
    # One reduction, since one for each leaf would be a third of the kernels that `train` compiles.
    return jnp.concatenate([jnp.zeros(0, jnp.float32), *map(count, leaves)]).sum()


def has_diverged(policy: Tree) -> Flag:
    """Whether `policy` holds a NaN or an infinite moment. Other infinities may be constants."""
    return jnp.isnan(count_infinities(policy))


def learners(tree: Tree) -> list[Learner]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Learner))
    return [node for node in nodes if isinstance(node, Learner)]


def _optimizer_moments(learner: Learner) -> list[Tree]:
    """The optimiser's arrays but its scalars, which may be settings such as an infinite limit."""
    return [x for x in jax.tree.leaves(learner._state) if x.ndim > learner.updates.ndim]
