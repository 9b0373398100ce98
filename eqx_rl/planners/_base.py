"""The loop that all sampling planners share."""

import abc
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int32

from ..backend._loops import scan
from ..backend._random import split
from ..core._spaces import Space
from ..support._arguments import as_count
from ..support._tree import conform, copy, default_float, describe, first_difference, select
from ..support._types import Count, Key, Tree
from ._plans import AbstractPlan


@final
class PlanInfo(eqx.Module):
    """Diagnostics from one call of `optimize`.

    Attributes:
        best_scores: The best finite score of each iteration; `-inf` where there was none.
        num_nonfinite: How many scores were NaN or infinite, over all iterations.
    """

    best_scores: Float[Array, "*members iterations"]
    num_nonfinite: Int32[Array, "*members"]


class AbstractPlanner(eqx.Module):
    """Improves a plan by scoring samples of it, a fixed number of times."""

    _first: eqx.AbstractVar[AbstractPlan]
    horizon: int = eqx.field(static=True)
    num_samples: int = eqx.field(static=True)
    num_iterations: int = eqx.field(static=True)

    def _set_sizes(self, horizon: Count, num_samples: Count, num_iterations: Count) -> None:
        self.horizon = as_count(horizon, "horizon")
        self.num_samples = as_count(num_samples, "num_samples")
        self.num_iterations = as_count(num_iterations, "num_iterations")

    def _propose(self, plan: AbstractPlan, key: Key) -> Array:
        """Samples candidate action sequences, `[horizon, ..., num_samples]`."""
        return plan._sample(self.num_samples, key)

    @abc.abstractmethod
    def _refit(self, plan: AbstractPlan, candidates: Array, scores: Array) -> AbstractPlan:
        """Returns the plan fitted to `scores`, `[samples]`, in which non-finite ones are `-inf`."""

    def init(self, actions: ArrayLike | None = None) -> Tree:
        """Returns a plan with the initial spread.

        It is centred between the bounds, or on `actions`, a sequence `[horizon, ...]`. A discrete
        plan gives each of those half of its probability, and spreads the rest evenly.
        """
        if actions is None:
            return copy(self._first)
        return copy(self._first._centred_on(self._as_sequences(actions, "actions", ())))

    def check_actions(self, action_space: Space) -> None:
        """Raises unless it was built for these actions. Traced bounds are not compared."""
        if not self._first._fits(action_space):
            raise ValueError(
                f"The `planner` was built for other actions than the task's, {action_space}. Build "
                "it on `env.action_space`, which must be one `Discrete` or one `Box` of floats."
            )

    def _as_sequences(self, actions: ArrayLike, name: str, count: tuple[int, ...]) -> Array:
        like = jax.eval_shape(lambda: self._first.action)
        return conform(actions, like, name, (*count, self.horizon))

    def optimize(
        self,
        score: Callable[[Array, Key], ArrayLike],
        plan: AbstractPlan,
        *,
        proposals: ArrayLike | None = None,
        key: Key,
    ) -> tuple[Tree, PlanInfo]:
        """Improves `plan`.

        Args:
            score: `score(actions, key)` is a scalar for one sequence `[horizon, ...]`, and higher
                is better. The candidates of one iteration share a key, so that they are compared
                with the same noise. A score that is not finite ranks last, and an iteration with
                no finite score leaves the plan unchanged.
            plan: From `init`, or an earlier result after `shift`.
            proposals: Sequences `[count, horizon, ...]`, such as a policy's, which join the samples
                of every iteration.
            key: For the samples and the score.

        Returns:
            The new plan, and a report with `best_scores` and `num_nonfinite`.
        """
        if difference := first_difference(plan, self._first):
            path, given, expected = difference
            raise ValueError(
                f"`plan{path}` is {given}, but this planner's is {expected}: use its `init()`."
            )
        proposed = None
        if proposals is not None:
            proposed = self._as_sequences(proposals, "proposals", jnp.shape(proposals)[:1])
            proposed = plan._within_bounds(jnp.moveaxis(proposed, 0, -1))

        def iterate(plan: AbstractPlan, key: Key) -> tuple[AbstractPlan, tuple[Array, Array]]:
            sample_key, score_key = split(key)
            candidates = self._propose(plan, sample_key)
            if proposed is not None:
                # Of equal scores the first wins, so a flat score leaves the proposals in charge.
                candidates = jnp.concatenate([proposed, candidates], axis=-1)
            scores = jax.vmap(lambda x: _as_score(score(x, score_key)), in_axes=-1)(candidates)
            finite = jnp.isfinite(scores)
            scores = jnp.where(finite, scores, -jnp.inf)
            plan = select(finite.any(), self._refit(plan, candidates, scores), plan)
            return plan, (scores.max(), jnp.sum(~finite, dtype=jnp.int32))

        plan, (best_scores, nonfinite) = scan(iterate, plan, self.num_iterations, key=key)
        return plan, PlanInfo(best_scores, nonfinite.sum(dtype=jnp.int32))


def _as_score(value: Any) -> Array:
    if not eqx.is_array_like(value) or jnp.shape(value) != ():
        raise ValueError(
            f"`score(actions, key)` must give one scalar for one sequence, got {describe(value)}. "
            "Sum it over the horizon; the planner does the mapping over samples."
        )
    return jnp.asarray(value, default_float())


def as_num_elites(num_elites: Count, num_samples: int) -> int:
    if (count := as_count(num_elites, "num_elites")) > num_samples:
        raise ValueError(
            f"Cannot keep {count} elites of {num_samples} samples: raise `num_samples` or lower "
            "`num_elites`."
        )
    return count


def select_elites(candidates: Array, scores: Array, count: int) -> tuple[Array, Array]:
    """Returns the top `count` candidates, best first, and equal weights for the finite scores."""
    best, indices = jax.lax.top_k(scores, count)
    usable = (best > -jnp.inf).astype(scores.dtype)
    return candidates.at[..., indices].get(mode="promise_in_bounds"), usable / usable.sum()
