"""Collecting from environments on the host, where `rollout` cannot go."""

import collections
from collections.abc import Callable
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array

from ..host._pools import AbstractPool
from ..support._types import Key, Tree
from ._host_acting import Acting


class Row(NamedTuple):
    """A `Transition` in NumPy, for the environments of all members. It is cheaper to build.

    `is_over` says where a return is complete: in a game with lives, not at every termination.
    """

    obs: Tree
    action: Tree
    reward: np.ndarray
    next_obs: Tree
    terminated: np.ndarray
    truncated: np.ndarray
    extras: Tree
    is_over: np.ndarray


class EpisodeInfo(NamedTuple):
    """The numbers in the info of an episode's last step, or of a first step that shows its keys."""

    member: int
    numbers: dict[str, float]
    has_ended: bool


@jax.jit
def seed_of(key: Key) -> Array:
    return jr.bits(key, (), jnp.uint32) >> 1


@final
class Episodes:
    """The episodes under way in a pool, from a reset with one seed for each member.

    Attributes:
        owners: What may go on with them: an engine's mark, and the tokens of its runs.
        infos: What `collect` has found since a caller last emptied this list.
    """

    def __init__(self, pool: AbstractPool, seeds: np.ndarray, acting: Acting):
        self._pool, self._members, self.acting = pool, seeds.size, acting
        self._obs = pool.reset(seeds.ravel().tolist())
        self._memory = acting.inputs.zeros_on_host(seeds.size)[1]
        self._is_starting: np.ndarray = np.ones(pool.size, bool)
        self._count = np.zeros(seeds.size, np.uint32)
        self._waiting = [collections.deque() for _ in range(pool.size)]
        self._returns = np.zeros(pool.size)
        self._lengths = np.zeros(pool.size)
        self._ended = self._none_ended = np.zeros((self._members, 3))
        self.owners: list[object] = []
        self.infos: list[EpisodeInfo] = []
        self._has_stepped = False

    @property
    def inputs(self) -> Tree:
        """What the next actions are computed from: `Acting.inputs`."""
        return self._obs, self._memory, self._is_starting, self._count

    def forget(self, members: np.ndarray | bool) -> None:
        """Starts these members' memories afresh, as their stored steps will after the break."""
        each = np.reshape(self._is_starting, (self._members, -1))
        self._is_starting = np.logical_or(each, np.reshape(members, (-1, 1))).ravel()

    def step(self, outputs: Tree) -> tuple[Row, np.ndarray | None]:
        """Takes the actions in `outputs`.

        Also returns which environments really stepped rather than reset, or `None` if all did.
        """
        (actions, self._memory, extras), obs = outputs, self._obs
        next_obs, reward, terminated, truncated, real, self._obs = self._pool.step(actions)
        self._is_starting, self._count = np.logical_or(terminated, truncated), self._count + 1
        is_over = self._is_starting & ~self._pool.plays_on
        if real is not None:
            self._is_starting |= ~real
        return Row(obs, actions, reward, next_obs, terminated, truncated, extras, is_over), real

    def collect(self, outputs: Tree, act: Callable[[], Tree], steps: int, on_policy: bool) -> Tree:
        """Real transitions `[envs, steps]`, and the three sums of each member's `Ended`.

        The first actions are in `outputs`, and `act` gives the later ones. An environment that
        spends a step on resetting falls behind, and the others make surplus steps. Those wait for
        the next call, unless the run is `on_policy`: by then they would be an old policy's.
        """
        rows, waiting = [], self._waiting
        while len(rows) < steps:
            if all(waiting):
                rows.append(_gather([line.popleft() for line in waiting]))
                continue
            (row, real), outputs = self.step(outputs or act()), None
            self._note_infos(row)
            if on_policy:
                self._add_rewards(row, real)
            if real is None and not any(waiting):
                rows.append(row)
                continue
            flat = jax.tree.flatten(row)
            for i in range(len(waiting)) if real is None else np.flatnonzero(real):
                waiting[i].append(flat)
        for line in waiting if on_policy else ():
            line.clear()
        for row in () if on_policy else rows:
            self._add_rewards(row, None)
        ended, self._ended = self._ended, self._none_ended
        stacked = rows[0] if steps == 1 else jax.tree.map(lambda *xs: np.stack(xs, 1), *rows)
        return stacked[:-1], ended

    def _note_infos(self, row: Row) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            self.infos.append(EpisodeInfo(0, self._pool.numbers(0), False))
        for i in row.is_over.nonzero()[0].tolist():
            if numbers := self._pool.numbers(i):
                self.infos.append(EpisodeInfo(i * self._members // self._pool.size, numbers, True))

    def _add_rewards(self, row: Row, real: np.ndarray | None) -> None:
        reward, done = row.reward, row.is_over
        self._returns += reward if real is None else reward * real
        self._lengths += 1 if real is None else real
        if np.count_nonzero(done):
            ended = np.array([done, done * self._returns, done * self._lengths])
            self._ended = self._ended + ended.reshape(3, self._members, -1).sum(2).T
            self._returns[done] = 0
            self._lengths[done] = 0


def _gather(flat_rows: list[Tree]) -> Row:
    """One row whose environment `i` is that of the `i`-th of these flattened rows."""
    columns = zip(*(leaves for leaves, _ in flat_rows))
    return flat_rows[0][1].unflatten(np.array([x[i] for i, x in enumerate(xs)]) for xs in columns)
