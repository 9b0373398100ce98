"""Noticing that a run's learning rate has decayed to nothing."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..agents._learning import AbstractLearningAgent
from ..core._arguments import INT32_MAX
from ..core._learner import Learner
from ..core._processes import to_host
from ..core._schedules import value_at
from ..core._types import Flag, Tree

_NEGLIGIBLE_RATE = 1e-20


def warn_if_not_learning(agent: Tree) -> None:
    """A rate that is the number 0 freezes a member on purpose, so only schedules count."""
    for owner in jax.tree.leaves(agent, is_leaf=_has_a_rate):
        if not _has_a_rate(owner) or not callable(owner.learning_rate):
            continue
        updates = to_host(owner.updates)
        if not updates.any():
            continue
        schedule = jax.tree.map(lambda x: to_host(x) if eqx.is_array(x) else x, owner.learning_rate)
        if (is_zero := np.asarray(_stays_zero(schedule, updates))).any():
            warnings.warn(
                f"The learning rate's schedule has reached 0, after {updates[is_zero].min():,} "
                "updates, so further training leaves the weights as they are. To fine-tune, put in "
                "a new `learning_rate` with `eqx.tree_at`; its count goes on from `agent.updates`.",
                stacklevel=4,
            )
            return


def _has_a_rate(node: object) -> bool:
    return isinstance(node, AbstractLearningAgent | Learner)


@eqx.filter_jit
def _stays_zero(schedule: Tree, updates: Tree) -> Flag | Array:
    """Whether the rate is 0 now and at later counts. A warm-up or a cycle is 0 only in passing."""
    if updates.ndim:
        return eqx.filter_vmap(_stays_zero)(schedule, updates)
    later = jnp.asarray(np.r_[0, np.geomspace(1, 2**30, 64)].astype(np.int32))
    counts = updates + jnp.minimum(later, INT32_MAX - updates)
    rates = jax.vmap(lambda count: value_at(schedule, count))(counts)
    return (jnp.abs(rates) < _NEGLIGIBLE_RATE).all()
