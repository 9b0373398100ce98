"""Several passes over a rollout, in shuffled minibatches."""

import math
from collections.abc import Callable
from typing import TypeAlias, final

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
from ..support._arguments import as_count, as_optional_count
from ..support._tree import replace, select
from ..support._types import Count, Flag, Key, Networks, Scalar, Tree, UpdateReport

MINIBATCHES = 8
Stop: TypeAlias = Callable[[Tree], Flag] | None
"""Whether the report on a minibatch ends the epochs, without that minibatch's step."""
Descend: TypeAlias = Callable[..., tuple[Learner, Tree]]
"""`descend(learner, loss, *args)`, such as `Learner.step` or an agent's own."""


@final
class Epochs(eqx.Module):
    """Trains a learner on a rollout. With a memory, the minibatches are made of whole sequences.

    Args:
        num_epochs: Passes over the steps.
        num_minibatches: Gradient steps in each pass. It must divide the number of steps, or with a
            memory the number of sequences. By default it is 8, or the most of 4, 2 and 1 that does.
        sequence_length: With a memory, the steps in a sequence; by default all of an environment's.
    """

    num_epochs: int = eqx.field(static=True)
    num_minibatches: int = eqx.field(static=True)
    sequence_length: int | None = eqx.field(static=True)
    _may_use_fewer_minibatches: bool = eqx.field(static=True, default=False)

    def __init__(
        self,
        num_epochs: Count,
        num_minibatches: Count | None = None,
        sequence_length: Count | None = None,
    ):
        self.num_epochs = as_count(num_epochs, "num_epochs")
        self._may_use_fewer_minibatches = num_minibatches is None
        if num_minibatches is None:
            num_minibatches = MINIBATCHES
        self.num_minibatches = as_count(num_minibatches, "num_minibatches")
        self.sequence_length = as_optional_count(sequence_length, "sequence_length")

    def minibatch_size(self, networks: Networks, horizon: int, num_envs: int) -> int:
        """In steps, or for `networks` with a memory in sequences. It raises if none fits."""
        rows = self._count_rows(has_memory(networks), horizon, num_envs)
        return rows // self._minibatches_of(rows)

    def train(
        self,
        descend: Descend,
        learner: Learner,
        loss: Callable[[Tree, Tree, Key], tuple[Scalar, Tree]],
        samples: tuple[Tree, ...],
        *,
        key: Key,
        stop: Stop = None,
    ) -> tuple[Learner, UpdateReport]:
        """Returns the trained learner, and the mean of what `loss` reported.

        Args:
            descend: Makes one gradient step, as `descend(learner, loss, minibatch, key)`.
            learner: What to train.
            loss: `loss(model, minibatch, key) -> (scalar, report)`. A minibatch is like `samples`,
                with one leading axis. Any memory has been run along its observations.
            samples: The transitions, and then whatever else `loss` needs of each: `[steps, envs]`.
            key: For the order, and for `loss`.
            stop: `stop(report)` ends the epochs, without that minibatch's step.
        """
        steps, *targets = samples
        is_recurrent = has_memory(learner.model)
        rows = self._count_rows(is_recurrent, *steps.reward.shape)
        if not is_recurrent:
            return self._train_on_rows(descend, learner, loss, flatten_steps(samples), key, stop)

        def as_sequences(x: Array) -> Array:
            return x.swapaxes(0, 1).reshape(rows, -1, *x.shape[2:])

        def sequence_loss(
            networks: Networks, minibatch: Tree, key: Key
        ) -> tuple[Scalar, UpdateReport]:
            memory, sequences = minibatch
            steps, *targets = jax.tree.map(lambda x: x.swapaxes(0, 1), sequences)
            networks, steps = replay(networks, steps, memory, key)
            return loss(networks, spread(flatten_steps((steps, *targets))), key)

        steps, targets = jax.tree.map(as_sequences, (steps, targets))
        extras = dict(steps.extras)
        memory = first_steps(extras.pop("memory"))
        sequences = replace(steps, extras=extras), *targets
        return self._train_on_rows(descend, learner, sequence_loss, (memory, sequences), key, stop)

    def _train_on_rows(
        self,
        descend: Descend,
        learner: Learner,
        loss: Callable[..., Tree],
        samples: Tree,
        key: Key,
        stop: Stop,
    ) -> tuple[Learner, UpdateReport]:
        count = len(jax.tree.leaves(samples)[0])
        steps = self.num_epochs * self._minibatches_of(count)
        samples = replicate(samples)  # Any device may draw any of them.
        orders = jax.vmap(lambda key: shuffled(key, count))(split(key, self.num_epochs))

        def once(learner: Learner, draws: tuple[Array, Key]) -> tuple[Learner, UpdateReport]:
            rows, key = draws
            minibatch = jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), samples)
            return descend(learner, loss, spread(minibatch), key)

        draws = orders.reshape(steps, -1), split(extra_key(key, "minibatches"), steps)
        if stop is not None:
            return _train_until(stop, once, learner, draws)
        learner, reports = scan_over(once, learner, draws, joined=True)
        return learner, jax.tree.map(jnp.mean, reports)

    def _minibatches_of(self, rows: int) -> int:
        if self._may_use_fewer_minibatches:
            return math.gcd(rows, self.num_minibatches)
        return self.num_minibatches

    def _count_rows(self, is_recurrent: bool, horizon: int, num_envs: int) -> int:
        """How many steps, or with a memory how many sequences, the minibatches share."""
        if is_recurrent:
            length = self.sequence_length or horizon
        else:
            refuse_without_memory(sequence_length=self.sequence_length)
            length = 1
        if horizon % length:
            raise ValueError(
                f"Cannot cut {horizon} steps into sequences of {length}: choose a "
                "`sequence_length` that divides `horizon`."
            )
        rows = num_envs * horizon // length
        if rows % self._minibatches_of(rows) == 0:
            return rows
        if is_recurrent:
            raise ValueError(
                f"Cannot split {rows} sequences of {length} steps into {self.num_minibatches} "
                f"equal minibatches: choose a `num_minibatches` that divides {rows}, or make more "
                "sequences with `num_envs` or `sequence_length`."
            )
        raise ValueError(
            f"Cannot split {rows} steps into {self.num_minibatches} equal minibatches: choose a "
            "`num_minibatches` that divides `num_envs * horizon`."
        )


def replayed(networks: Networks, steps: Transition) -> tuple[Networks, Transition]:
    """The networks, and a rollout as they see it from the memory that it began with."""
    check_rollout(steps)
    if not has_memory(networks):
        return networks, steps
    if not isinstance(steps.extras, dict) or "memory" not in steps.extras:
        raise ValueError(
            "An agent with a memory needs the `extras` of its own `step`, whose `'memory'` is the "
            "one that `step` was given. Collect with `rl.rollout(agent, ...)`, with `explore` on."
        )
    memory = jax.tree.map(lambda x: x[0], steps.extras["memory"])
    return replay(networks, steps, memory)


def _train_until(
    stop: Callable[[Tree], Flag], once: Callable[..., Tree], learner: Learner, draws: Tree
) -> tuple[Learner, UpdateReport]:
    """Scans `once` until `stop`, and averages its reports. What no member needs is skipped."""
    once = eqx.filter_jit(once)  # So that finding the shapes of a report costs no second trace.

    def step(carry: Tree, draw: Tree) -> tuple[UpdateReport, None]:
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
