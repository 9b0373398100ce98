"""Gradient steps of agents that take several, or have several learners, in one `update`."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Integer

from ..core._learner import Learner, Optimizer
from ..core._random import shuffled, split
from ..core._schedules import Schedule, value_at
from ..core._tree import replace, scan_over, select
from ..core._types import Coefficient, Flag, Key, Scalar, Tree
from ._base import AbstractAgent

T = TypeVar("T")


class AbstractDescending(AbstractAgent):
    """An agent whose one `learning_rate` serves all its learners, and counts calls of `update`."""

    learning_rate: eqx.AbstractVar[Schedule]
    max_grad_norm: eqx.AbstractVar[Coefficient | None]
    updates: eqx.AbstractVar[Integer[Array, "*members"]]

    @property
    def population_shape(self) -> tuple[int, ...]:
        return self.updates.shape

    def _apply(self, learner: Learner, grads: Tree) -> Learner:
        return learner._apply(grads, value_at(self.learning_rate, self.updates), self.max_grad_norm)

    def _descend(
        self, learner: Learner, loss: Callable[..., Any], *args: Any
    ) -> tuple[Learner, Any]:
        """`Learner.step` for a learner from `bare_learner`."""
        grads, aux = eqx.filter_grad(loss, has_aux=True)(learner.model, *args)
        return self._apply(learner, grads), aux

    def _descend_if_finite(
        self, learner: Learner, loss: Callable[..., Any], *args: Any
    ) -> tuple[Learner, Any, Scalar, Flag]:
        """Also gives the gradient's norm, or 0, and whether it was skipped as not finite."""
        grads, aux = eqx.filter_grad(loss, has_aux=True)(learner.model, *args)
        norm = optax.tree.norm(grads)
        finite = jnp.isfinite(norm)
        learner = select(finite, self._apply(learner, grads), learner)
        return learner, aux, jnp.where(finite, norm, 0), ~finite


def bare_learner(model: Any, optimizer: Optimizer, learning_rate: Schedule) -> Learner:
    """A learner that keeps no rate of its own. Some optimisers read it when they start."""
    learner = Learner(model, learning_rate=learning_rate, optimizer=optimizer)
    return replace(learner, learning_rate=None)


def over_minibatches(
    step: Callable[[T, Tree], tuple[T, Tree]],
    carry: T,
    samples: Tree,
    *,
    num_epochs: int,
    num_minibatches: int,
    key: Key,
) -> tuple[T, Tree]:
    """Applies `step(carry, minibatch) -> (carry, out)` over `samples`, shuffled for each epoch.

    Returns the last carry and the mean of `out`.
    """
    count = len(jax.tree.leaves(samples)[0])
    if count % num_minibatches:
        raise ValueError(
            f"Cannot split {count} steps into {num_minibatches} equal minibatches: choose a "
            "`num_minibatches` that divides `num_envs * horizon`."
        )
    orders = jax.vmap(lambda key: shuffled(key, count))(split(key, num_epochs))

    def once(carry: T, order: Array) -> tuple[T, Tree]:
        return step(
            carry, jax.tree.map(lambda x: x.at[order].get(mode="promise_in_bounds"), samples)
        )

    carry, outs = scan_over(once, carry, orders.reshape(num_epochs * num_minibatches, -1))
    return carry, jax.tree.map(jnp.mean, outs)
