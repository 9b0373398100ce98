"""The host's half of collecting: stepping a pool, and putting its steps together."""

import collections
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array

from ..core._data import Extras
from ..core._info import check_has_info
from ..core._policy import Decision
from ..support._types import Action, Key, Obs, Tree
from ._pool import AbstractPool
from ._source import Link, Status


class Row(NamedTuple):
    """A `Transition` in NumPy, for the environments of all members. It is cheaper to build.

    `is_over` says where a return is complete: in a game with lives, not at every termination.
    """

    obs: Obs
    action: Action
    reward: np.ndarray
    next_obs: Obs
    terminated: np.ndarray
    truncated: np.ndarray
    extras: Extras
    info: dict[str, np.ndarray] | None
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

    Args:
        pool: The environments of all members.
        seeds: `[*members]`.
        decision: The shapes of one member's action, memory and extras.
        info_names: The entries of each step's info that its row is to have.
        reads_state: Whether the views of a shared world are to have its state.

    Attributes:
        memory: The policy's, as the last chunk left it.
        owners: What may go on with them: a session, and the tokens of its runs.
        infos: What `add` has found since a caller last emptied this list.
    """

    def __init__(
        self,
        pool: AbstractPool,
        seeds: np.ndarray,
        decision: Decision,
        info_names: tuple[str, ...] = (),
        reads_state: bool = False,
    ):
        action, memory, extras = decision
        self.form = decision, info_names, reads_state
        self.memory = jax.tree.map(lambda x: jnp.zeros(seeds.shape + x.shape, x.dtype), memory)
        self.owners: list[object] = []
        self.infos: list[EpisodeInfo] = []
        self._pool = pool
        self._shape = seeds.shape
        self._members = seeds.size
        self._sent = jax.tree.structure((action, extras))
        self._info_names = info_names
        self._obs = pool.reset(seeds.ravel().tolist(), reads_state)
        self._is_starting: np.ndarray = np.ones(pool.size, bool)
        self._count = 0
        self._statuses = {x: np.full(self._members, x.value, np.int32) for x in Status}
        self._rows: list[Row] = []
        self._waiting = [collections.deque() for _ in range(pool.size)]
        self._returns = np.zeros(pool.size)
        self._lengths = np.zeros(pool.size)
        self._ended = np.zeros((self._members, 3))
        self._has_stepped = False

    @property
    def obs(self) -> Obs:
        """What the next actions are for."""
        return self._obs

    def link(self, addresses: np.ndarray) -> Link:
        """What compiled code goes on from, with the axes of the members."""

        def by_member(x: np.ndarray) -> np.ndarray:
            return x.reshape(*self._shape, len(x) // self._members, *x.shape[1:])

        obs, is_starting = jax.tree.map(by_member, (self._obs, self._is_starting))
        count = np.full(self._shape, self._count % 2**32, np.uint32)
        status = np.zeros(self._shape, np.int32)
        return Link(addresses, obs, self.memory, is_starting, count, status)

    def forget(self, members: np.ndarray | bool) -> None:
        """Starts these members' memories afresh, as their stored steps will after the break."""
        each = np.reshape(self._is_starting, (self._members, -1))
        self._is_starting = np.logical_or(each, np.reshape(members, (-1, 1))).ravel()

    def step(self, inputs: list[np.ndarray]) -> tuple[Row, np.ndarray | None]:
        """Takes the actions that `step_until_complete` has sent.

        Also returns which environments really stepped rather than reset, or `None` if all did.
        """
        pool = self._pool
        _, *sent = inputs
        actions, extras = self._sent.unflatten([x.reshape(pool.size, *x.shape[2:]) for x in sent])
        obs = self._obs
        next_obs, reward, terminated, truncated, has_stepped, self._obs = pool.step(actions)
        self._count += 1
        self._is_starting = np.logical_or(terminated, truncated)
        is_over = self._is_starting & ~pool.plays_on
        if has_stepped is not None:
            self._is_starting |= ~has_stepped
        info = self._read_info(has_stepped) if self._info_names else None
        row = Row(obs, actions, reward, next_obs, terminated, truncated, extras, info, is_over)
        return row, has_stepped

    def reply(self, status: Status) -> list[np.ndarray]:
        """The answer that `step_until_complete` waits for."""
        return [self._statuses[status], *jax.tree.leaves(self._obs), self._is_starting]

    def _read_info(self, has_stepped: np.ndarray | None) -> dict[str, np.ndarray]:
        size = self._pool.size
        info = {name: np.zeros((size, *self._pool.agents)) for name in self._info_names}
        for i in range(size):
            if has_stepped is None or has_stepped[i]:
                numbers = self._pool.numbers(i)
                check_has_info(self._info_names, numbers)
                for name, column in info.items():
                    column[i] = numbers[name]
        if self._pool.agents:  # An agent that has yet to join has no info.
            return {name: np.where(np.isnan(x), 0, x) for name, x in info.items()}
        return info

    def add(self, inputs: list[np.ndarray], steps: int, on_policy: bool) -> bool:
        """Makes a step towards a rollout of so many `steps`, and says whether that is complete.

        An environment that spends a step on resetting falls behind, and the others make surplus
        steps. Those wait in a queue for each.
        """
        row, has_stepped = self.step(inputs)
        self._note_infos(row)
        if on_policy:  # Its surplus steps are dropped, but they count towards their episodes.
            self._add_rewards(row, has_stepped)
        if has_stepped is None and not any(self._waiting):
            self._rows.append(row)
        else:
            flat = jax.tree.flatten(row)
            for i, queue in enumerate(self._waiting):
                if has_stepped is None or has_stepped[i]:
                    queue.append(flat)
            if all(self._waiting):
                self._rows.append(_gather([queue.popleft() for queue in self._waiting]))
        return len(self._rows) == steps

    def take_rollout(self, on_policy: bool) -> list[np.ndarray]:
        """The arrays of the transitions `[envs, steps]`, and then each member's `Ended`."""
        rows = self._rows
        if on_policy:
            for queue in self._waiting:  # By the next rollout, these would be an old policy's.
                queue.clear()
        else:
            for row in rows:
                self._add_rewards(row, None)
        ended = self._ended
        self._rows = []
        self._ended = np.zeros(ended.shape)
        leaves = [jax.tree.leaves(row[:-1]) for row in rows]
        if len(rows) == 1:
            return [*leaves[0], ended]
        return [*(np.array(column).swapaxes(0, 1) for column in zip(*leaves)), ended]

    def _note_infos(self, row: Row) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            self.infos.append(EpisodeInfo(0, self._mean_numbers(0), False))
        for i in row.is_over.nonzero()[0].tolist():
            if numbers := self._mean_numbers(i):
                self.infos.append(EpisodeInfo(self._member_of(i), numbers, True))

    def _mean_numbers(self, i: int) -> dict[str, float]:
        """In a shared world, the means over the agents whose info has each entry."""
        numbers = self._pool.numbers(i)
        if self._pool.agents:
            return {name: float(np.nanmean(x)) for name, x in numbers.items()}
        return numbers

    def _add_rewards(self, row: Row, has_stepped: np.ndarray | None) -> None:
        reward = row.reward
        if self._pool.agents:
            reward = reward.mean(1)
        done = row.is_over
        self._returns += reward if has_stepped is None else reward * has_stepped
        self._lengths += 1 if has_stepped is None else has_stepped
        for i in done.nonzero()[0].tolist():
            self._ended[self._member_of(i)] += 1, self._returns[i], self._lengths[i]
            self._returns[i] = 0
            self._lengths[i] = 0

    def _member_of(self, environment: int) -> int:
        return environment * self._members // self._pool.size


def _gather(flat_rows: list[Tree]) -> Row:
    """One row whose environment `i` is that of the `i`-th of these flattened rows."""
    columns = zip(*(leaves for leaves, _ in flat_rows))
    return flat_rows[0][1].unflatten(np.array([x[i] for i, x in enumerate(xs)]) for xs in columns)
