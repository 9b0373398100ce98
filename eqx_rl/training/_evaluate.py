"""Scoring policies."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Float

from ..core._arguments import as_count
from ..core._divergence import has_diverged
from ..core._env import AbstractEnv, agent_axes, check_is_env, may_be_population
from ..core._layout import Layout
from ..core._policy import AbstractPolicy, Policy, as_policy
from ..core._population import check_population
from ..core._processes import to_host, to_local
from ..core._random import fused, split, unfused
from ..core._rollout import begin, take_step
from ..core._structure import describe
from ..core._sums import Counter, compensated_add
from ..core._tracing import concrete_values, is_traced
from ..core._tree import any_member, map_arrays, select
from ..core._types import Count, Flag, Key, Tree, default_float
from ..envs._gymnasium import GymnasiumEnv, adapt
from ..runs._compile import tuned_jit
from ..runs._sources import Env
from ._host_evaluate import play_on_host


def evaluate(
    policy: Policy,
    env: Env,
    *,
    episodes: Count,
    key: Key,
    max_steps: Count = 100_000,
    env_per_member: bool = False,
) -> Float[Array, "..."]:
    """The undiscounted returns of whole episodes without exploration, `[*members, episodes]`.

    Every member gets the same episode keys, so differences between members are their own. A
    `Team` is one member, and its returns have a last axis for its agents. Under `jax.distributed`
    all processes call it, and each gets all the returns. A member that has diverged scores NaN.

    Args:
        policy: A policy or a callable, or a population of agents.
        env: An `AbstractEnv` or a Gymnasium environment. The latter is reset for a lone policy,
            and copied for the members of a population if it can be.
        episodes: How many episodes each member plays.
        key: Split into one key for each episode.
        max_steps: An episode that lasts longer is an error; under `jit`, a return of NaN.
        env_per_member: Whether `env` has the member axes of `policy`, as `runs.env` does, so that
            each member plays in its own.

    Example:
        ```python
        returns = rl.evaluate(lambda obs, key: (obs[3] > 0).astype(int), env, episodes=4, key=key)
        ```
    """
    policy = as_policy(policy, "evaluate")
    env = adapt(env)
    episodes, max_steps = as_count(episodes, "episodes"), as_count(max_steps, "max_steps")
    if isinstance(env, GymnasiumEnv):
        returns, ended = map(jnp.array, play_on_host(policy, env, episodes, key, max_steps))
    else:
        returns, ended = _play_in_jax(policy, env, split(key, episodes), max_steps, env_per_member)
    if not concrete_values(ended).all():
        raise RuntimeError(
            f"An episode had not ended after {max_steps:,} steps. Wrap the environment in "
            "`rl.TimeLimit`, or raise `max_steps`."
        )
    return returns


def mean_scores(scores: Tree, shape: tuple[int, ...], function: str) -> np.ndarray:
    """Each member's mean of the scores that a user's `function` gave."""
    scores = np.asarray(to_host(scores) if eqx.is_array(scores) else scores)
    if scores.dtype.kind in "OUS" or scores.shape[: len(shape)] != shape or not scores.size:
        raise ValueError(
            f"`{function}` must give an array of scores that starts with the member axes {shape}, "
            f"as `rl.evaluate(run.agent, ...)` does. Got {describe(scores)}."
        )
    return np.asarray(scores.astype(np.float64).reshape(*shape, -1).mean(-1))


def _play_in_jax(
    policy: AbstractPolicy, env: Tree, keys: Array, max_steps: int, env_per_member: bool
) -> Tree:
    check_is_env(env)
    shape = policy.population_shape
    if not env_per_member and may_be_population(env, shape):
        raise ValueError(
            f"Every array of `env` starts with the member axes {shape}, so this is a population of "
            "environments, as `runs.env` is: pass `env_per_member=True`. If it is one environment "
            "after all, pass it straight from its constructor, or `rl.stack` a copy per member."
        )
    own, shared = ((policy, env), None) if env_per_member else ((policy, None), env)
    check_population(policy, shape, "policy")
    check_population(own[1], shape, "env")
    if is_traced((policy, env, keys)):
        return _play_all(own, shared, keys, max_steps, shape)
    layout = Layout.of(shape)
    placed, shared = layout.place(own, consume=False), map_arrays(to_local, shared)
    results = tuned_jit(_play_placed)(placed, shared, keys, max_steps, layout)
    return [jnp.array(layout.to_host(x)) for x in results]


def _play_placed(own: Tree, shared: Tree, keys: Array, max_steps: int, layout: Layout) -> Tree:
    play = functools.partial(_play_all, max_steps=max_steps, shape=())
    return layout.map(play, own, shared, keys)


def _play_all(own: Tree, shared: Tree, keys: Array, max_steps: int, shape: tuple[int, ...]) -> Tree:
    if shape:
        return eqx.filter_vmap(lambda own: _play_all(own, shared, keys, max_steps, shape[1:]))(own)
    policy, env = own[0], own[1] if shared is None else shared
    return jax.vmap(lambda key: _play(policy, env, key, max_steps))(keys)


def _play(policy: AbstractPolicy, env: AbstractEnv, key: Key, max_steps: int) -> tuple[Array, Flag]:
    """The return of one episode, and whether it ended or the policy has diverged."""
    key, begin_key = split(key)
    carry = begin(policy, env, begin_key)
    play = functools.partial(take_step, policy, env, explore=False, restart=False)

    def step(loop: tuple[Tree, ...]) -> tuple[Tree, ...]:
        count, carry, total, ended = loop
        carry, made = play(carry, split(unfused(jr.fold_in(fused(key), count.words[0])), 1)[0])
        total = select(ended, total, compensated_add(total[0], total[1], made.reward))
        return count.add(1), carry, total, ended | made.terminated | made.truncated

    zero, diverged = jnp.zeros(agent_axes(env, carry.obs), default_float()), has_diverged(policy)
    *_, (total, _), ended = jax.lax.while_loop(
        lambda loop: (loop[0].words != Counter(max_steps).words).any() & any_member(~loop[3]),
        step,
        (Counter(), carry, (zero, zero), diverged),
    )
    return jnp.where(ended & ~diverged, total, jnp.nan), ended
