"""The base of the agents that make several epochs over the lambda-returns of a rollout."""

import abc
import math
from collections.abc import Callable
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..backend._data_axis import replicate, spread
from ..backend._loops import repeat_if, scan_over
from ..backend._random import shuffled, split
from ..core._calls import extra_key
from ..core._data import Transition, first_steps, flatten_steps
from ..core._learner import Learner
from ..losses._lambda_returns import check_rollout
from ..networks._recall import has_memory, refuse_without_memory, replay
from ..support._arguments import as_coefficient, as_count, as_optional_count
from ..support._tree import replace, select
from ..support._types import Coefficient, Count, Flag, Key, Number, Scalar, Tree
from ._learning import AbstractRolloutAgent

MINIBATCHES = 8
Stop: TypeAlias = Callable[[Tree], Flag] | None
"""Whether the report on a minibatch ends the epochs, without that minibatch's step."""


class AbstractEpochAgent(AbstractRolloutAgent):
    lambda_: Coefficient
    num_epochs: int = eqx.field(static=True)
    num_minibatches: int = eqx.field(static=True)
    sequence_length: int | None = eqx.field(static=True)
    _may_use_fewer_minibatches: bool = eqx.field(static=True, default=False, kw_only=True)

    def _set_epochs(
        self,
        gamma: Number,
        lambda_: Number,
        epochs: Count,
        parts: Count | None,
        length: Count | None = None,
    ) -> None:
        self._set_rollouts(gamma)
        self.lambda_ = as_coefficient(lambda_, "lambda_", high=1.0)
        self.num_epochs = as_count(epochs, "num_epochs")
        self.num_minibatches = as_count(MINIBATCHES if parts is None else parts, "num_minibatches")
        self._may_use_fewer_minibatches = parts is None
        self.sequence_length = as_optional_count(length, "sequence_length")
        if not self._is_recurrent:
            refuse_without_memory(sequence_length=length)

    @property
    def _is_recurrent(self) -> bool:
        return has_memory(self._learner.model)

    def _replayed(self, transitions: Transition) -> tuple[Tree, Transition]:
        """The networks, and a rollout as they see it from the memory that it began with."""
        check_rollout(transitions)
        if not self._is_recurrent:
            return self._learner.model, transitions
        if not isinstance(transitions.extras, dict) or "memory" not in transitions.extras:
            raise ValueError(
                "An agent with a memory needs the `extras` of its own `step`: collect with "
                "`rl.rollout(agent, ...)`, leaving `explore` on."
            )
        memory = jax.tree.map(lambda x: x[0], transitions.extras["memory"])
        return replay(self._learner.model, transitions, memory)

    def _train_on_rollout(self, samples: Tree, key: Key, stop: Stop = None) -> tuple[Learner, Tree]:
        """`samples` are the transitions, and then what `_loss` needs of each: `[steps, envs]`."""
        steps, *targets = samples
        rows = self._count_rows(*steps.reward.shape)
        if not self._is_recurrent:
            return self._train_epochs(self._learner, flatten_steps(samples), key, stop)

        def as_sequences(x: Array) -> Array:
            return x.swapaxes(0, 1).reshape(rows, -1, *x.shape[2:])

        steps, targets = jax.tree.map(as_sequences, (steps, targets))
        extras = dict(steps.extras)
        memory = first_steps(extras.pop("memory"))
        samples = memory, (replace(steps, extras=extras), *targets)
        return self._train_epochs(self._learner, samples, key, stop)

    @abc.abstractmethod
    def _loss(self, networks: Tree, minibatch: Tree, key: Key) -> tuple[Scalar, Tree]: ...

    def _train_on(self, learner: Learner, minibatch: Tree, key: Key) -> tuple[Learner, Tree]:
        loss = self._sequence_loss if self._is_recurrent else self._loss
        return self._descend(learner, loss, minibatch, key)

    def _sequence_loss(self, networks: Tree, minibatch: Tree, key: Key) -> tuple[Scalar, Tree]:
        steps, *targets = jax.tree.map(lambda x: x.swapaxes(0, 1), minibatch[1])
        networks, steps = replay(networks, steps, minibatch[0], key)
        return self._loss(networks, spread(flatten_steps((steps, *targets))), key)

    def _train_epochs(
        self, learner: Learner, samples: Tree, key: Key, stop: Stop = None
    ) -> tuple[Learner, Tree]:
        """Shuffles `samples` for each epoch. Also returns the mean of what `_loss` reports."""
        count = len(jax.tree.leaves(samples)[0])
        steps = self.num_epochs * self._minibatches_of(count)
        samples = replicate(samples)  # Any device may draw any of them.
        orders = jax.vmap(lambda key: shuffled(key, count))(split(key, self.num_epochs))

        def once(learner: Learner, draws: tuple[Array, Key]) -> tuple[Learner, Tree]:
            rows, key = draws
            minibatch = jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), samples)
            return self._train_on(learner, spread(minibatch), key)

        draws = orders.reshape(steps, -1), split(extra_key(key), steps)
        if stop is not None:
            return _train_until(stop, once, learner, draws)
        learner, infos = scan_over(once, learner, draws, joined=True)
        return learner, jax.tree.map(jnp.mean, infos)

    def _minibatches_of(self, rows: int) -> int:
        if self._may_use_fewer_minibatches:
            return math.gcd(rows, self.num_minibatches)
        return self.num_minibatches

    def _count_rows(self, horizon: int, num_envs: int) -> int:
        """How many steps, or with a memory how many sequences, the minibatches share."""
        length = (self.sequence_length or horizon) if self._is_recurrent else 1
        if horizon % length:
            raise ValueError(
                f"Cannot cut {horizon} steps into sequences of {length}: choose a "
                "`sequence_length` that divides `horizon`."
            )
        rows = num_envs * horizon // length
        if rows % self._minibatches_of(rows) == 0:
            return rows
        if self._is_recurrent:
            raise ValueError(
                f"Cannot split {rows} sequences of {length} steps into {self.num_minibatches} "
                f"equal minibatches: choose a `num_minibatches` that divides {rows}, or make more "
                "sequences with `num_envs` or `sequence_length`."
            )
        raise ValueError(
            f"Cannot split {rows} steps into {self.num_minibatches} equal minibatches: choose a "
            "`num_minibatches` that divides `num_envs * horizon`."
        )


def _train_until(
    stop: Callable[[Tree], Flag], once: Callable[..., Tree], learner: Learner, draws: Tree
) -> tuple[Learner, Tree]:
    """Scans `once` until `stop`, and averages its reports. What no member needs is skipped."""
    once = eqx.filter_jit(once)  # So that finding the shapes of a report costs no second trace.

    def step(carry: Tree, draw: Tree) -> tuple[Tree, None]:
        def attempt(carry: Tree) -> Tree:
            learner, sums, count, is_going = carry
            new, info = once(learner, draw)
            totals = jax.tree.map(jnp.add, (sums, count), (info, 1))
            goes_on = is_going & ~stop(info)
            return select(goes_on, new, learner), *select(is_going, totals, (sums, count)), goes_on

        return repeat_if(carry[-1], 1, attempt, carry), None

    shapes = eqx.filter_eval_shape(once, learner, jax.tree.map(lambda x: x[0], draws))[1]
    first = learner, jax.tree.map(jnp.zeros_like, shapes), jnp.zeros(()), jnp.array(True)
    (learner, sums, count, _), _ = scan_over(step, first, draws)
    return learner, jax.tree.map(lambda x: x / count, sums)
