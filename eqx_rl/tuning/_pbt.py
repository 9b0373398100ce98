"""Population-based training."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Float, Integer

from ..backend._layout import Layout
from ..backend._loops import loop
from ..backend._random import as_key
from ..core._env import Spaces
from ..runs._run import AbstractRun
from ..support._arguments import as_count
from ..support._tree import describe, map_arrays, replace, select, to_jax_dtype
from ..support._types import Count, Key, Node, Number, Tree
from ..training._evaluate import mean_scores
from ..training._options import AbstractTuner
from ..training._scores import scores_of_runs

Rule: TypeAlias = Sequence[Number] | Number | Callable[[Array, Key], Number]
"""Bounds `(low, high)`, or a function `explore(value, key)`."""

_EPISODES = 8


@final
class PBT(AbstractTuner):
    """Population-based training (Jaderberg et al., 2017), for `train(..., pbt=...)`.

    In each round the members are scored. Each of the worst `fraction` becomes a copy of a random
    one of the best `fraction`, if that one did better, with its own key and new coefficients.
    A member that has diverged is worst. Members compete along the population's last axis, so any
    axes before it are independent repeats.

    Args:
        coefficients: What to explore, by its path in the run, such as `"agent.learning_rate"`.
            Each has bounds `(low, high)` that it stays within, or its own function
            `explore(value, key) -> value`.
        every_steps: There is a round whenever the run's steps pass a multiple of this.
        fraction: The share of the members that is replaced; at least one, and at most half.
        factors: What a coefficient with bounds may be multiplied by.
        resample: The probability that it is drawn anew between its bounds instead: evenly in the
            logarithm if both are positive. Only that escapes values at which nothing learns.
        score: `score(runs, key) -> [*members, ...]`, of which each member's mean counts, and
            higher is better. By default it is `evaluate` on 8 episodes or, in a two-player game,
            a `match` against random moves.
        key: Seeds all rounds. Each round's key follows from its steps, so resuming is exact.

    Example:
        ```python
        pbt = rl.PBT({"agent.learning_rate": (1e-5, 1e-2)}, every_steps=10_000, key=key)
        ```
    """

    _key: Key
    _coefficients: tuple[tuple[str, Tree], ...] = eqx.field(static=True)
    _score: Callable[..., Tree] | None = eqx.field(static=True)
    every_steps: int = eqx.field(static=True)
    fraction: float = eqx.field(static=True)
    factors: tuple[float, ...] = eqx.field(static=True)
    resample: float = eqx.field(static=True)

    def __init__(
        self,
        coefficients: Mapping[str, Rule],
        *,
        every_steps: Count,
        fraction: float | int = 0.25,
        factors: Sequence[float] | Number = (0.8, 1.25),
        resample: float | int = 0.25,
        score: Callable[..., Tree] | None = None,
        key: Key,
    ):
        if not isinstance(coefficients, Mapping):
            raise TypeError(
                '`coefficients` must be a dict such as `{"agent.learning_rate": (1e-5, 1e-2)}`, '
                f"got {describe(coefficients)}."
            )
        self._coefficients = tuple((name, _as_rule(name, x)) for name, x in coefficients.items())
        self._key = as_key(key)
        self._score = score
        self.every_steps = as_count(every_steps, "every_steps")
        self.fraction = float(fraction)
        self.factors = tuple(map(float, np.ravel(factors)))
        if not 0 < self.fraction <= 0.5:
            raise ValueError(f"`fraction` must be above 0 and at most 0.5, got {fraction}.")
        if not self.factors or not all(0 < factor < np.inf for factor in self.factors):
            raise ValueError(f"`factors` must be positive, such as (0.8, 1.25), got {factors}.")
        self.resample = float(resample)
        if not 0 <= self.resample <= 1:
            raise ValueError(f"`resample` must be a probability, got {resample}.")
        if score is not None and not callable(score):
            raise TypeError(f"`score` must be a function of `(runs, key)`, got {describe(score)}.")

    def _getters(self) -> dict[str, Callable[[Tree], Tree]]:
        return {name: functools.partial(_get_path, name) for name, _ in self._coefficients}

    def _check(self, run: AbstractRun) -> None:
        shape = run.population_shape
        if shape[-1:] < (2,):
            raise ValueError(
                f"PBT needs at least 2 members on the population's last axis, got shape {shape}."
            )
        if np.ptp(run.steps):
            raise ValueError("PBT needs members that have all made the same number of steps.")
        if self._score is None and (run.env is None or isinstance(run.env, Spaces)):
            raise ValueError(
                "This run has no environment to score in: give it an `env`, or PBT a `score`."
            )
        if self._score is None and run.agent.needs.position:
            raise ValueError(
                "The returns of self-play do not rank its players. Give PBT a `score`, such as "
                "`lambda run, key: rl.match(run.agent, opponent, game, games=32, key=key)`."
            )
        leaves = [id(leaf) for leaf in jax.tree.leaves(run)]
        for name, rule in self._coefficients:
            value = _coefficient(run, name)
            if id(value) not in leaves:
                raise ValueError(f"`{name}` is computed from the run's fields: name one of those.")
            if not callable(rule):
                bounds = np.array(rule, int if value.dtype.kind in "iu" else float)
                to_jax_dtype(bounds, f"`{name}`")
            one = jax.ShapeDtypeStruct(value.shape[len(shape) :], value.dtype)
            jax.eval_shape(functools.partial(self._explore, name, rule), one, self._key)

    def _round(
        self, run: AbstractRun, steps: int, diverged: np.ndarray
    ) -> Callable[[Tree, Layout], tuple[Tree, Array]]:
        number = steps // self.every_steps
        score_key, key = jr.split(jr.fold_in(self._key, np.uint32(number % 2**32)))
        if self._score is None:
            scores = scores_of_runs(run, score_key, _EPISODES)
        else:
            scores = self._score(run, score_key)
        scores = mean_scores(scores, run.population_shape, "score")
        scores = jnp.asarray(np.where(diverged | np.isnan(scores), -np.inf, scores))
        return functools.partial(_evolve, (self, scores, key))

    def _choose(
        self, scores: Float[Array, " members"], key: Key
    ) -> tuple[Integer[Array, " replaced"], Integer[Array, " replaced"]]:
        """The worst members, and the parent of each: itself, if it is to stay."""
        count = max(int(self.fraction * len(scores) + 1e-9), 1)
        order = jnp.argsort(scores, descending=True)
        worst = order[-count:]
        best = order[:count]
        best = jnp.where(scores[best] > -jnp.inf, best, best[0])
        parents = jr.choice(key, best, (count,))
        return worst, jnp.where(scores[parents] > scores[worst], parents, worst)

    def _explore(self, name: str, rule: Tree, value: Array, key: Key) -> Array:
        whole = jnp.issubdtype(value.dtype, jnp.integer)
        if callable(rule):
            new = jnp.asarray(rule(value, key))
            if new.shape != value.shape:
                raise ValueError(
                    f"The function for `{name}` must give shape {value.shape}, got {new.shape}."
                )
        else:
            factor = jr.choice(key, jnp.array(self.factors))
            new = value.astype(factor.dtype) * factor
            if whole:  # Rounding to the nearest would leave small numbers stuck.
                new = jnp.where(factor > 1, jnp.ceil(new), jnp.floor(new))
            draw_key, coin_key = jr.split(jr.fold_in(key, 1))
            new = jnp.where(jr.bernoulli(coin_key, self.resample), _draw(rule, draw_key), new)
            new = jnp.clip(new, *rule)
        return (jnp.round(new) if whole else new).astype(value.dtype)


@eqx.filter_jit(donate="all-except-first")
def _evolve(
    given: tuple[PBT, Array, Key], run: AbstractRun, layout: Layout
) -> tuple[AbstractRun, Array]:
    """Exploits and explores in a placed run. Also gives each member's parent, `[*members]`."""
    pbt, scores, key = given
    choice_key, *explore_keys = jr.split(key, 1 + len(pbt._coefficients))
    scores = scores.reshape(-1, layout.shape[-1])
    members = jnp.arange(layout.members, dtype=jnp.int32).reshape(scores.shape)
    chosen = jax.vmap(pbt._choose)(scores, jr.split(choice_key, len(scores)))
    worst, parents = (jnp.take_along_axis(members, x, 1).ravel() for x in chosen)

    new = replace(_copy_members(run, parents, worst), _key=run._key)
    for (name, rule), explore_key in zip(pbt._coefficients, explore_keys):
        values = _get_path(name, new)
        explore = jax.vmap(functools.partial(pbt._explore, name, rule))
        explored = explore(values[worst], jr.split(explore_key, len(worst)))
        values = values.at[worst].set(jax.vmap(select)(parents == worst, values[worst], explored))
        new = eqx.tree_at(functools.partial(_get_path, name), new, values)
    if layout.sharding is not None:
        new = eqx.filter_shard(new, layout.sharding)
    return new, members.ravel().at[worst].set(parents).reshape(layout.shape) % layout.shape[-1]


def _copy_members(run: AbstractRun, sources: Array, targets: Array) -> AbstractRun:
    """Copies one at a time, since every device needs room for all the members in transit."""

    def copy_next(carry: tuple[Array, Tree]) -> tuple[Array, Tree]:
        i, run = carry
        return i + 1, map_arrays(lambda x: x.at[targets[i, None]].set(x[sources[i, None]]), run)

    return loop(len(targets), copy_next, (jnp.int32(0), run))[1]


def _draw(bounds: tuple[float, float], key: Key) -> Array:
    low, high = bounds
    fraction = jr.uniform(key)
    if low > 0:
        return low * (high / low) ** fraction
    return low + (high - low) * fraction


def _as_rule(name: str, rule: Tree) -> Tree:
    if callable(rule):
        return rule
    if np.shape(rule) != (2,) or not -np.inf < rule[0] <= rule[1] < np.inf:
        raise ValueError(
            f"{name!r} needs finite bounds `(low, high)` or `explore(value, key)`, got {rule!r}."
        )
    return float(rule[0]), float(rule[1])


def _get_path(path: str, node: Node) -> Tree:
    for step in path.split("."):
        if isinstance(node, Mapping):
            node = node[step]
        else:
            if step.isdecimal():
                node = node[int(step)]
            else:
                node = getattr(node, step)
    return node


def _coefficient(run: AbstractRun, name: str) -> Tree:
    try:
        value = _get_path(name, run)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(
            f"The run has no `{name}` ({error}). Give the path from the run, such as "
            "`agent.learning_rate`, `buffer.alpha` or `env.params.gravity`."
        ) from error
    if not eqx.is_array(value) or not jnp.issubdtype(value.dtype, jnp.number):
        raise TypeError(
            f"`{name}` is {describe(value)}, but PBT can explore only an array of numbers. Sizes "
            "cannot differ between members; of a schedule, name a part such as its `end`."
        )
    return value
