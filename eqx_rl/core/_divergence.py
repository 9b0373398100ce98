"""Telling whether an agent's learning state has stopped being finite."""

import collections

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from ..support._types import Flag, Tree
from ._learner import Learner


def count_infinities(agent: Tree) -> Float32[Array, ""]:
    """How many of the agent's numbers are infinite, or NaN if it has certainly diverged.

    An infinity may be a constant, such as an attention mask or a bound, so only a count that rises
    in training shows divergence. A NaN, or an infinite moment in an optimiser, always does.
    """
    moments = {id(x) for learner in learners(agent) for x in _optimizer_moments(learner)}

    groups = collections.defaultdict(list)
    for x in filter(eqx.is_inexact_array, jax.tree.leaves(agent)):
        groups[x.dtype, id(x) in moments].append(x.ravel())

    count = jnp.zeros((), jnp.float32)
    for (_, is_moment), leaves in groups.items():
        # Without the barrier, XLA reduces each leaf apart: a quarter of all that `train` compiles.
        x = jax.lax.optimization_barrier(jax.lax.concatenate(leaves, 0))
        is_certain = ~jnp.isfinite(x) if is_moment else jnp.isnan(x)
        count += jnp.where(is_certain, jnp.nan, jnp.isinf(x).astype(jnp.float32)).sum()
    return count


def has_diverged(policy: Tree) -> Flag:
    """Whether `policy` holds a NaN or an infinite moment. Other infinities may be constants."""
    return jnp.isnan(count_infinities(policy))


def learners(tree: Tree) -> list[Learner]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Learner))
    return [node for node in nodes if isinstance(node, Learner)]


def _optimizer_moments(learner: Learner) -> list[Tree]:
    """The optimiser's arrays but its scalars, which may be settings such as an infinite limit."""
    return [x for x in jax.tree.leaves(learner._state) if x.ndim > learner.updates.ndim]
