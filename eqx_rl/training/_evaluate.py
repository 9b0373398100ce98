"""Scoring policies."""

import functools
from collections.abc import Mapping
from typing import Literal, TypeAlias, final, overload

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Float

from ..agents._base import AbstractAgent
from ..backend._compile import tuned_jit
from ..backend._layout import Layout
from ..backend._loops import any_member
from ..backend._processes import to_host, to_local
from ..backend._random import fused, split, unfused
from ..core._divergence import has_diverged
from ..core._env import AbstractEnv, check_is_env, refuse_turns
from ..core._info import Info, check_same_keys
from ..core._policy import AbstractPolicy, Policy, as_policy, random_action
from ..core._population import check_population, member
from ..core._rollout import begin, example_info, take_step
from ..core._sums import Counter, compensated_add
from ..core._world import agent_axes
from ..runs._environments import Env, adapt
from ..runs._source import AbstractHostEnv
from ..support._arguments import as_count
from ..support._tracing import concrete_values, is_traced
from ..support._tree import default_float, describe, map_arrays, select
from ..support._types import Count, Flag, Key, Tree

Returns: TypeAlias = Float[Array, "..."]
_How: TypeAlias = tuple[int, bool, bool]  # `max_steps`, `info` and `explore`.


class EndlessEpisodeError(RuntimeError):
    """An episode of `evaluate` has outlasted `max_steps`."""


@final
class MatchResult(eqx.Module):
    """The shares of the games that ended each way, `[*members, 2]`: moving first, and second."""

    wins: Float[Array, "*members 2"]
    draws: Float[Array, "*members 2"]
    losses: Float[Array, "*members 2"]

    @property
    def score(self) -> Float[Array, "*members"]:
        """The mean over both sides, with 1 for a win and 0.5 for a draw."""
        return (self.wins + self.draws / 2).mean(-1)


@overload
def evaluate(
    policy: Policy,
    env: Env,
    *,
    episodes: Count,
    key: Key,
    max_steps: Count = ...,
    env_per_member: bool | None = ...,
    explore: bool = ...,
    info: Literal[False] = ...,
) -> Returns: ...
@overload
def evaluate(
    policy: Policy,
    env: Env,
    *,
    episodes: Count,
    key: Key,
    max_steps: Count = ...,
    env_per_member: bool | None = ...,
    explore: bool = ...,
    info: Literal[True],
) -> tuple[Returns, Info]: ...
def evaluate(
    policy: Policy,
    env: Env,
    *,
    episodes: Count,
    key: Key,
    max_steps: Count = 100_000,
    env_per_member: bool | None = None,
    explore: bool = False,
    info: bool = False,
) -> Returns | tuple[Returns, Info]:
    """The undiscounted returns of whole episodes, `[*members, episodes]`.

    Every member gets the same episode keys, so differences between members are their own. A
    team is one member, and its returns have a last axis for its agents. Under `jax.distributed`
    all processes call it, and each gets all the returns. A member that has diverged scores NaN.

    Args:
        policy: A policy or a callable, or a population of agents.
        env: An `AbstractEnv`, or one on the host. The latter is copied, if it can be,
            for the members of a population and while a run has episodes under way in it.
        episodes: How many episodes each member plays.
        key: Split into one key for each episode.
        max_steps: An episode that lasts longer is an error; under `jit`, a return of NaN.
        env_per_member: Whether `env` has the member axes of `policy`, as `runs.env` does, so that
            each member plays in its own. By default they share it, but one that could be a
            population is refused.
        explore: Passed to the policy. By default an agent plays greedily; with `True` it draws
            its actions as it does in training, but afresh at each step.
        info: Whether to give `(returns, info)`, where `info` has each entry of the environment's
            info at the last step of each episode, as floats with the shape of `returns`.

    Example:
        ```python
        returns = rl.evaluate(lambda obs, key: (obs[3] > 0).astype(int), env, episodes=4, key=key)
        ```
    """
    policy = as_policy(policy, "evaluate")
    env = adapt(env)
    if isinstance(policy, AbstractAgent) and not policy.needs.position:
        refuse_turns(env, type(policy.unwrapped).__name__)
    episodes = as_count(episodes, "episodes")
    max_steps = as_count(max_steps, "max_steps")
    how = max_steps, info, explore
    if isinstance(env, AbstractHostEnv):
        played = jax.tree.map(jnp.array, env._play(policy, episodes, key, *how))
    else:
        played = _play_in_jax(policy, env, split(key, episodes), how, env_per_member)
    returns, ended, last_info = played
    if not concrete_values(ended).all():
        raise EndlessEpisodeError(
            f"An episode had not ended after {max_steps:,} steps. Wrap the environment in "
            "`rl.TimeLimit`, or raise `max_steps`."
        )
    return (returns, last_info) if info else returns


def evaluation_columns(column: str, result: Tree, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """What the history records of a function of `train`'s `evaluate`, which has this `column`."""
    if isinstance(result, MatchResult):
        result = result.score, vars(result)
    has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    scores, info = result if has_info else (result, {})
    prefix = column.replace(column.split(".")[0], "evaluation_info", 1)
    named = {column: scores} | {f"{prefix}.{name}": x for name, x in info.items()}
    return {name: mean_scores(x, shape, "evaluate") for name, x in named.items()}


def mean_scores(scores: Tree, shape: tuple[int, ...], function: str) -> np.ndarray:
    """Each member's mean of the scores that a user's `function` gave."""
    if isinstance(scores, MatchResult):
        scores = scores.score
    scores = np.asarray(to_host(scores) if eqx.is_array(scores) else scores)
    if scores.dtype.kind in "OUS" or scores.shape[: len(shape)] != shape or not scores.size:
        raise ValueError(
            f"`{function}` must give an array of scores that starts with the member axes {shape}, "
            f"as `rl.evaluate(run.agent, ...)` does. Got {describe(scores)}."
        )
    return np.asarray(scores.astype(np.float64).reshape(*shape, -1).mean(-1))


def _play_in_jax(
    policy: AbstractPolicy, env: Tree, keys: Array, how: _How, env_per_member: bool | None
) -> Tree:
    check_is_env(env)
    shape = policy.population_shape
    if env_per_member is None and _may_be_population(env, shape):
        raise ValueError(
            f"Every array of `env` starts with the member axes {shape}, so this is a population of "
            "environments, as `runs.env` is: pass `env_per_member=True`. If it is one environment "
            "after all, pass `env_per_member=False`."
        )
    if env_per_member:
        own = (policy, env)
        shared = None
    else:
        own = (policy, None)
        shared = env
    check_population(policy, shape, "policy")
    check_population(own[1], shape, "env")
    if is_traced((policy, env, keys)):
        return _play_all(own, shared, keys, how, shape)
    layout = Layout.of(shape)
    placed = layout.place(own, consume=False)
    shared = map_arrays(to_local, shared)
    results = tuned_jit(_play_placed)(placed, shared, keys, how, layout)
    return jax.tree.map(lambda x: jnp.array(layout.to_host(x)), results)


def _may_be_population(env: AbstractEnv, shape: tuple[int, ...]) -> bool:
    """Whether `env` works as one environment for each member of a population of `shape`.

    Shapes alone cannot tell three members with a number each from one environment with a vector.
    """
    leaves = filter(eqx.is_array, jax.tree.leaves(env))
    if not shape or {leaf.shape[: len(shape)] for leaf in leaves} != {shape}:
        return False

    def step_first_member(env: AbstractEnv, key: Key) -> Tree:
        env = member(env, (0,) * len(shape))
        policy = as_policy(functools.partial(random_action, env), "evaluate")
        return take_step(policy, env, begin(policy, env, key), key, explore=False, restart=False)

    try:
        eqx.filter_eval_shape(step_first_member, env, jr.key(0))
    except Exception:  # A user's environment may raise anything for arrays of other shapes.
        return False
    return True


def _play_placed(own: Tree, shared: Tree, keys: Array, how: _How, layout: Layout) -> Tree:
    return layout.map(functools.partial(_play_all, how=how, shape=()), own, shared, keys)


def _play_all(own: Tree, shared: Tree, keys: Array, how: _How, shape: tuple[int, ...]) -> Tree:
    if shape:
        return eqx.filter_vmap(lambda own: _play_all(own, shared, keys, how, shape[1:]))(own)
    policy = own[0]
    env = own[1] if shared is None else shared
    return jax.vmap(lambda key: _play(policy, env, key, *how))(keys)


def _play(
    policy: AbstractPolicy,
    env: AbstractEnv,
    key: Key,
    max_steps: int,
    with_info: bool,
    explore: bool,
) -> tuple[Array, Flag, Info]:
    """The return of one episode, whether it ended or the policy has diverged, and its last info."""
    key, begin_key = split(key)
    carry = begin(policy, env, begin_key)
    play = functools.partial(take_step, policy, env, explore=explore, restart=False)

    def step(loop: tuple[Tree, ...]) -> tuple[Tree, ...]:
        count, carry, total, info, ended = loop
        carry, made = play(carry, split(unfused(jr.fold_in(fused(key), count.words[0])), 1)[0])
        total = select(ended, total, compensated_add(total[0], total[1], made.reward))
        if with_info:
            check_same_keys(info, made.info)
            info = select(ended, info, {x: made.info[x].astype(zero.dtype) for x in info})
        return count.add(1), carry, total, info, ended | made.terminated | made.truncated

    zero = jnp.zeros(agent_axes(env, carry.obs), default_float())
    diverged = has_diverged(policy)
    if with_info:
        info = dict.fromkeys(example_info(env) or (), zero)
    else:
        info = {}
    *_, (total, _), info, ended = jax.lax.while_loop(
        lambda loop: (loop[0].words != Counter(max_steps).words).any() & any_member(~loop[-1]),
        step,
        (Counter(), carry, (zero, zero), info, diverged),
    )
    total, info = jax.tree.map(lambda x: jnp.where(ended & ~diverged, x, jnp.nan), (total, info))
    return total, ended, info
