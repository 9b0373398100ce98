"""Rendering an episode of a policy."""

import os
from pathlib import Path

import equinox as eqx
import jax
import numpy as np

from ..backend._loops import scan
from ..backend._random import split
from ..core._divergence import has_diverged
from ..core._env import AbstractEnv
from ..core._policy import AbstractPolicy, Policy, as_policy
from ..core._population import member as member_of
from ..core._rollout import Carry, begin, rollout
from ..files._saved_tree import Member
from ..runs._environments import Env, as_env
from ..runs._source import AbstractHostEnv
from ..support._arguments import as_count
from ..support._types import Count, Key, Tree


def render(
    policy: Policy,
    env: Env,
    path: str | os.PathLike,
    *,
    key: Key,
    member: Member = None,
    max_steps: Count = 1_000,
) -> None:
    """Plays one episode without exploration, and writes a video of it.

    It has a frame for the state before each action. A GIF or an mp4 needs the extra `render`.

    Args:
        policy: A policy or a callable, or a population of agents.
        env: An environment whose suite can draw it, or your own with a `draw` method.
        path: A `.gif` or an `.mp4` file. brax draws into an `.html` file, and Pgx into an `.svg`.
        key: Randomness for the episode.
        member: Which member of a population plays: an index, or a tuple of them for several axes.
        max_steps: The most steps that are drawn.
    """
    policy = _one_member(as_policy(policy, "render"), member)
    if has_diverged(policy):
        raise ValueError("This policy has diverged, so it cannot play: see `history.diverged`.")
    env = as_env(env)
    path = Path(path).expanduser()
    max_steps = as_count(max_steps, "max_steps")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} for {path.name}: create it.")
    if isinstance(env, AbstractHostEnv):
        env._film(policy, path, key, max_steps)
        return
    states, done = jax.device_get(_play(policy, env, max_steps, key))
    length = np.argmax(done) + 1 if done.any() else len(done)
    env.draw([jax.tree.map(lambda x, i=i: x[i], states) for i in range(length)], path)


def _one_member(policy: AbstractPolicy, member: Member) -> AbstractPolicy:
    shape = policy.population_shape
    if isinstance(member, tuple):
        axes = len(member)
    else:
        axes = int(member is not None)
    if axes != len(shape):
        if not shape:
            raise ValueError("`member` is for a population, but this is one policy: leave it out.")
        example = 0 if len(shape) == 1 else (0,) * len(shape)
        raise ValueError(
            f"This is a population of shape {shape}. Say which one plays, as `member={example}`."
        )
    return member_of(policy, member) if shape else policy


@eqx.filter_jit
def _play(policy: AbstractPolicy, env: AbstractEnv, steps: int, key: Key) -> Tree:
    """Returns the state before each action, and whether that step ended an episode."""

    def step(carry: Carry, key: Key) -> tuple[Carry, Tree]:
        taken, after = rollout(policy, env, carry, steps=1, key=key, explore=False)
        return after, (carry.state, taken.terminated[0] | taken.truncated[0])

    key, begin_key = split(key)
    return scan(step, begin(policy, env, begin_key), steps, key=key)[1]
