"""Collecting from environments on the host, where `rollout` cannot go."""

import collections
import functools
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array

from ..core._data import Transition
from ..core._policy import AbstractPolicy
from ..core._random import split
from ..core._spaces import zeros
from ..core._structure import conform
from ..core._tree import as_arrays, select
from ..core._types import Key, Memory, Obs, Space, Tree
from ..envs._gymnasium import GymnasiumEnv
from ._packed import Packed

Act = Callable[[Obs, Memory, np.ndarray, np.uint32], tuple[Any, Memory, Any]]
"""`act(obs, memory, starting, count) -> (actions, memory, extras)`, for all environments."""


@final
class Spaces(eqx.Module):
    """As much of a host environment as compiled code may see."""

    observation_space: Space
    action_space: Space


def act_in_all(
    policy: AbstractPolicy, spaces: Spaces, key: Key, explore: bool, *args: Any
) -> tuple[Any, Memory, Any]:
    """An `Act`, once given its first four arguments. The memory is `None` before the first call."""
    obs, memory, starting, count = args

    def one(obs: Obs, memory: Memory, starting: Array, key: Key) -> Tree:
        start_key, step_key = split(key)
        fresh = as_arrays(policy.start(key=start_key))
        memory = fresh if memory is None else select(starting, fresh, memory)
        action, *rest = policy.step(obs, memory, key=step_key, explore=explore)
        return conform(action, zeros(spaces.action_space), "action"), *as_arrays(rest)

    return jax.vmap(one)(obs, memory, starting, split(jr.fold_in(key, count), len(starting)))


@final
class Episodes:
    """The episodes under way in a host environment, from a seeded reset on."""

    def __init__(self, env: GymnasiumEnv, key: Key):
        self._env = env
        self._obs = env._reset(int(jr.bits(key, (), jnp.uint32)) >> 1)
        self._memory, self._starting, self._count = None, np.ones(env.num_envs, bool), 0
        self._waiting = [collections.deque() for _ in range(env.num_envs)]

    def step(self, act: Act) -> tuple[Transition, np.ndarray]:
        """One step of every environment, and which of them were steps rather than resets."""
        obs, count = self._obs, np.uint32(self._count % 2**32)
        actions, self._memory, extras = act(obs, self._memory, self._starting, count)
        actions, extras = jax.tree.map(np.asarray, (actions, extras))
        step, real, self._obs = self._env._step(actions)
        self._starting, self._count = step.terminated | step.truncated | ~real, self._count + 1
        flags = step.terminated, step.truncated
        return Transition(obs, actions, step.reward, step.obs, *flags, extras), real

    def collect(self, act: Act, steps: int) -> Transition:
        """Real transitions `[steps, envs]`.

        An environment that spends a step on resetting falls behind. The others' steps then wait
        in line, since a buffer takes one from each at a time.
        """
        rows = []
        while len(rows) < steps:
            if all(self._waiting):
                rows.append(_stack([line.popleft() for line in self._waiting]))
                continue
            row, real = self.step(act)
            if real.all() and not any(self._waiting):
                rows.append(row)
                continue
            for i in np.flatnonzero(real):
                self._waiting[i].append(jax.tree.map(lambda x, i=i: x[i], row))
        return _stack(rows)


def _stack(trees: list[Transition]) -> Transition:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@jax.jit
def _exploit(packed: Packed, key: Key, *args: Any) -> Tree:
    return act_in_all(*packed.unpack(), key, False, *args)


def play_on_host(
    policy: AbstractPolicy, env: GymnasiumEnv, episodes: int, key: Key, max_steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """The returns of whole episodes, and whether each ended.

    Each round takes the first episode of every environment. Taking episodes as they end would
    favour short ones.
    """
    packed = Packed.of((policy, Spaces(env.observation_space, env.action_space)))
    shape = -(-episodes // env.num_envs), env.num_envs
    returns, ended = np.zeros(shape), np.zeros(shape, bool)
    for total, done, (reset_key, act_key) in zip(returns, ended, split(key, (shape[0], 2))):
        playing, act = Episodes(env, reset_key), functools.partial(_exploit, packed, act_key)
        for _ in range(max_steps):
            row, _ = playing.step(act)
            total += np.where(done, 0, row.reward)
            done |= row.terminated | row.truncated
            if done.all():
                break
        else:
            break
    return returns.ravel()[:episodes], ended.ravel()[:episodes]
