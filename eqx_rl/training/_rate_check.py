"""Refusing a call of `train` that would outlast its learning rate's schedule."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from ..agents._learning import AbstractLearningAgent
from ..backend._processes import to_host
from ..core._learner import Learner, value_at
from ..runs._run import AbstractRun
from ..support._arguments import INT32_MAX
from ..support._tree import map_arrays, nodes_in
from ..support._types import Tree

_NEGLIGIBLE_RATE = 1e-20
_IDLE_SHARE = 0.05  # Of a call's updates. A schedule that was fitted to it may end a little early.
_IDLE_GRADIENT_STEPS = 10  # In replay, where warm-up makes it hard to count the updates exactly.


def check_rate_lasts(run: AbstractRun, iterations: int) -> None:
    """Raises if the rate will be 0 for good before `iterations` more iterations are nearly over."""
    if iterations <= 0:
        return
    for owner in nodes_in(run.agent, AbstractLearningAgent | Learner):
        if not callable(owner.learning_rate):
            continue
        # A bare learner is part of a user's agent, which may step it any number of times.
        if isinstance(owner, Learner):
            planned = 0
        else:
            planned = run._planned_updates(iterations)
        idle = math.ceil(planned * _IDLE_SHARE)
        if not run._is_on_policy:
            idle = max(idle, _IDLE_GRADIENT_STEPS)
        useful = max(planned - idle - 1, 0)
        made = to_host(owner.updates).astype(np.int64)
        last = np.minimum(made + useful, INT32_MAX).astype(np.int32)
        if np.any(_is_spent(map_arrays(to_host, owner.learning_rate), last)):
            raise ValueError(
                f"The learning rate's schedule is at 0 by update {last.max():,}, so the rest of "
                f"this call, which ends at update {made.max() + max(planned, 1):,}, would change "
                "no weight. Train for fewer steps, or make the schedule as long as the training; a "
                "recipe such as `ppo_mujoco` takes `steps=`. To go on with a trained agent, put in "
                "a new `learning_rate` with `eqx.tree_at`: its count goes on from `agent.updates`."
            )


@eqx.filter_jit
def _is_spent(schedule: Tree, count: Tree) -> Bool[Array, "..."]:
    """Whether the rate is 0 from `count` on.

    A warm-up or a cycle is 0 only in passing, and a rate that is always 0 freezes a member on
    purpose.
    """
    if count.ndim:
        return eqx.filter_vmap(_is_spent)(schedule, count)
    offsets = jnp.asarray(np.r_[0, np.geomspace(1, 2**30, 64)].astype(np.int32))

    def is_zero(counts: Array) -> Array:
        rates = jax.vmap(lambda count: value_at(schedule, count))(counts)
        return (jnp.abs(rates) < _NEGLIGIBLE_RATE).all()

    return is_zero(count + jnp.minimum(offsets, INT32_MAX - count)) & ~is_zero(offsets)
