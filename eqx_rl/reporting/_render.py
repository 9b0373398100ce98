"""Rendering an episode of a policy."""

import os
from pathlib import Path

import equinox as eqx
import jax
import numpy as np

from ..backend._loops import scan
from ..backend._random import split
from ..core._calls import check_single
from ..core._env import AbstractEnv, check_is_env
from ..core._policy import AbstractPolicy, Policy, as_policy
from ..core._rollout import Carry, begin, rollout
from ..support._arguments import as_count
from ..support._types import Count, Key, Tree


def render(
    policy: Policy, env: AbstractEnv, path: str | os.PathLike, *, key: Key, max_steps: Count = 1_000
) -> None:
    """Plays one episode without exploration, and has the environment draw it into a file.

    Args:
        policy: One policy, or a callable.
        env: A `BraxEnv`, a `GymnaxEnv` that gymnax can draw, or your own with a `draw` method.
        path: An `.html` file for brax, and a `.gif` for gymnax.
        key: Randomness for the episode.
        max_steps: The most steps that are drawn.
    """
    policy = as_policy(policy, "render")
    path = Path(path)
    check_single(policy, "render")
    check_is_env(env)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} for {path.name}: create it.")
    states, done = jax.device_get(_play(policy, env, as_count(max_steps, "max_steps"), key))
    length = np.argmax(done) + 1 if done.any() else len(done)
    env.draw([jax.tree.map(lambda x, i=i: x[i], states) for i in range(length)], path)


@eqx.filter_jit
def _play(policy: AbstractPolicy, env: AbstractEnv, steps: int, key: Key) -> Tree:
    """Returns the state before each action, and whether that step ended an episode."""

    def step(carry: Carry, key: Key) -> tuple[Carry, Tree]:
        taken, after = rollout(policy, env, carry, steps=1, key=key, explore=False)
        return after, (carry.state, taken.terminated[0] | taken.truncated[0])

    key, begin_key = split(key)
    return scan(step, begin(policy, env, begin_key), steps, key=key)[1]
