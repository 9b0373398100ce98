"""Turning columns of recorded steps into a buffer."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, final

import jax
import numpy as np

from ..buffers._breaks import same_rows, with_breaks
from ..buffers._recorded import check_steps
from ..buffers._uniform import ReplayBuffer
from ..core._data import Masked, Transition
from ..core._env import HasSpaces, Spaces
from ..core._rollout import example_transition
from ..core._spaces import Box, Discrete, Space, flatten_space, is_continuous
from ..host._spaces import recorded_spaces
from ..runs._environments import adapt
from ..support._tree import default_float, describe, replace
from ..support._types import Obs, Tree
from ._columns import Column, Columns, read_columns


def from_arrays(columns: Any, env: HasSpaces, *, clip_actions: bool = False) -> ReplayBuffer:
    """A full buffer of recorded steps, checked against the spaces of `env`.

    An episode ends at a flag, with the last step of a list's entry, and wherever the observations
    jump. Without `next_observations`, the last step before a time-out has no known successor, and
    is left out.

    Args:
        columns: A dict of arrays, a pandas frame, the path of an `.npz` or HDF5 file (extra
            `hdf5`), or a list of these with one for each episode. The names are D4RL's:
            `observations`, `actions`, `rewards`, and any of `next_observations`, `terminals` and
            `timeouts`. Other columns are left out.
        env: An environment, or anything else that has the two spaces.
        clip_actions: Whether to clip continuous actions to their bounds, and not refuse them.

    Raises:
        ValueError: For a missing column, a wrong shape, or a value that is not finite or does not
            belong to its space. It names the column and the row.

    Example:
        ```python
        columns = {"observations": np.zeros((6, 4)), "actions": [0] * 5, "rewards": [1.0] * 5}
        data = rl.from_arrays([columns], env)  # One episode of 5 steps.
        ```
    """
    env = adapt(env)
    if not isinstance(env, HasSpaces):
        raise TypeError(f"`env` must be an environment, and comes second. Got {describe(env)}.")
    spaces = recorded_spaces(env)
    if isinstance(columns, list | tuple):
        sources = {f" of episode {i}": episode for i, episode in enumerate(columns)}
    else:
        sources = {"": columns}
    parts = [
        _Table(read_columns(x), spaces, where).steps(clip_actions) for where, x in sources.items()
    ]
    if not sum(len(part.reward) for part in parts):
        raise ValueError("`columns` has no step with a known successor: give longer episodes.")
    steps = jax.tree.map(lambda *xs: np.concatenate(xs), *parts)
    del parts
    return full_buffer(example_transition(spaces), steps)


@jax.jit  # So that the empty buffer never exists beside the full one.
def full_buffer(example: Transition, steps: Transition) -> ReplayBuffer:
    return ReplayBuffer(example, len(steps.reward)).extend(steps)


def clipped(action: np.ndarray, part: Tree) -> np.ndarray:
    if is_continuous(part):
        return np.clip(action, part.low, part.high)
    return action


_NAMES = {"obs": "observations", "next_obs": "next_observations"}
_NAMES |= {"action": "actions", "reward": "rewards"}


@final
class _Table:
    """The columns of one source. `where` names it in errors, if it is an episode."""

    def __init__(self, columns: Columns, spaces: Spaces, where: str):
        self._columns = columns
        self._spaces = spaces
        self._where = where
        if missing := sorted({"observations", "actions", "rewards"} - columns.keys()):
            raise ValueError(
                f"The data{where} has no column `{missing[0]}`, only {sorted(columns)} of those "
                "that are read. Give it D4RL's names: `observations`, `actions`, `rewards`, and "
                "any of `next_observations`, `terminals` and `timeouts`."
            )
        if any(np.ndim(x) == 0 for x in jax.tree.leaves(columns["rewards"])):
            raise ValueError(
                f"`rewards`{where} is one number, but must have one for each step. For a list with "
                "a dict for each step, pass `pandas.DataFrame(steps)`."
            )
        self._count = self._length("rewards")
        self._rows = np.arange(self._count)
        if {"episodes", "steps"} <= columns.keys() and "next_observations" not in columns:
            self._sort()

    def _sort(self) -> None:
        """Each successor is the next row, but vector environments log their episodes in turns."""
        keys = [np.ravel(self._columns[name]) for name in ("steps", "episodes")]
        if {len(x) for x in (*keys, *jax.tree.leaves(self._columns))} != {self._count}:
            return
        keys[1] = np.unique(keys[1], return_inverse=True)[1]
        if len(np.unique(np.stack(keys), axis=1).T) == self._count:  # No episode's number recurs.
            self._rows = np.lexsort(keys)
            self._columns = jax.tree.map(lambda x: x[self._rows], self._columns)

    def steps(self, clip_actions: bool) -> Transition:
        count = self._count
        spaces = self._spaces
        terminated, truncated = self._ends()
        is_last = np.arange(count) == count - 1
        obs, next_obs, is_known = self._observations(terminated | truncated | is_last)
        action = self._read("actions", spaces.action_space, count)
        if clip_actions:
            action = jax.tree.map(clipped, action, spaces.action_space)
        reward = self._read("rewards", Box(-np.inf, np.inf, (), default_float()), count)
        steps = Transition(obs, action, reward, next_obs, terminated, truncated)
        check_steps(steps, spaces, lambda row: f"row {self._rows[row]}{self._where}", _NAMES)
        is_kept = is_known | terminated
        if not self._where and 2 * is_kept.sum() < count - 1:
            raise ValueError(
                f"Only {is_kept.sum():,} of the {count:,} rows are followed by their successor. "
                "Put the rows in order, or give `next_observations`, or both `episode` and `step`."
            )
        if not is_kept.all():
            steps = replace(steps, truncated=truncated | ~np.roll(is_kept, -1))
            steps = jax.tree.map(lambda x: x[is_kept], steps)
        if not len(steps.reward):
            return steps
        steps = with_breaks(steps)[0]
        steps.truncated[-1] = True
        return replace(steps, truncated=steps.truncated & ~steps.terminated)

    def _ends(self) -> tuple[np.ndarray, np.ndarray]:
        columns = self._columns
        terminated, truncated, done = map(self._flags, ("terminals", "timeouts", "dones"))
        if "terminals" in columns:
            truncated |= done & ~terminated
        elif "timeouts" in columns:
            terminated = done & ~truncated
        elif done.any():
            raise ValueError(
                f"`dones`{self._where} does not say whether an episode ended or ran out of time, "
                "which values depend on. Rename it to `terminals` or `timeouts`, or add either."
            )
        if "episodes" in columns and np.shape(columns["episodes"])[:1] == (self._count,):
            truncated[:-1] |= np.ravel(columns["episodes"][1:] != columns["episodes"][:-1])
        if "steps" in columns and "next_observations" not in columns:
            truncated[:-1] |= self._skips(np.ravel(columns["steps"]))
        says_ends = {"next_observations", "timeouts", "episodes", "steps"} & columns.keys()
        is_one_episode = self._where or self._length("observations") == self._count + 1
        if not (says_ends or is_one_episode or (terminated | truncated).any()):
            raise ValueError(
                "Nothing in the data says where an episode ends. Add `timeouts` (all false, if it "
                "is one episode) or `next_observations`, or give a list of episodes."
            )
        return terminated, truncated

    def _skips(self, numbers: np.ndarray) -> np.ndarray:
        """Where the number of a step does not go up as it usually does."""
        if len(numbers) != self._count or numbers.dtype.kind not in "iuf":
            raise ValueError(f"`steps`{self._where} must have a number for each step: drop it.")
        rises = np.diff(numbers.astype(float))
        usual = np.median(rises[rises > 0]) if (rises > 0).any() else 0
        return (rises <= 0) | (rises > 1.5 * usual)

    def _flags(self, name: str) -> np.ndarray:
        if name not in self._columns:
            return np.zeros(self._count, bool)
        return self._read(name, Box(False, True, (), bool), self._count)

    def _observations(self, is_end: np.ndarray) -> tuple[Obs, Obs, np.ndarray]:
        """`obs`, `next_obs`, and where the second is known."""
        count = self._count
        rows = np.arange(self._count)
        has_final = (
            "next_observations" not in self._columns and self._length("observations") > count
        )
        seen = self._seen("observations", count + has_final)
        obs = jax.tree.map(lambda x: x[:count], seen)
        if "next_observations" not in self._columns:
            is_known = ~is_end | (has_final & (rows == count - 1))
            return obs, jax.tree.map(lambda x: x[rows + is_known], seen), is_known
        next_obs = self._seen("next_observations", count)
        if isinstance(obs, Masked) and "action_masks" in self._columns:
            following = jax.tree.map(lambda x: np.roll(x, -1, 0), obs)
            joins = same_rows(next_obs.obs, following.obs)
            for legal, mask in zip(*map(jax.tree.leaves, (next_obs.legal, following.legal))):
                legal[joins] = mask[joins]
        return obs, next_obs, np.ones(count, bool)

    def _seen(self, name: str, count: int) -> Obs:
        """Where the environment has a mask and the data has none, all actions count as legal."""
        space = self._spaces.observation_space
        column = self._columns[name]
        if not isinstance(space, Masked):
            return self._read(name, space, count)
        if isinstance(column, dict) and column.keys() == {"obs", "legal"}:
            return Masked(**self._read(name, vars(space), count))
        if isinstance(column, dict) and "action_mask" in column:
            parts = self._read(name, space.obs | {"action_mask": space.legal}, count)
            legal = parts.pop("action_mask")
            return Masked(parts, legal)
        if name == "observations" and "action_masks" in self._columns:
            if self._length("action_masks") > self._count:
                given = count
            else:
                given = self._count
            legal = self._read("action_masks", space.legal, given)
            legal = jax.tree.map(lambda x: np.concatenate([x, x[: count - given] | True]), legal)
        else:
            parts, structure = flatten_space(space.legal)
            legal = structure.unflatten(np.ones((count, *x.shape), bool) for x in parts)
        return Masked(self._read(name, space.obs, count), legal)

    def _length(self, name: str) -> int:
        shapes = [np.shape(x) for x in jax.tree.leaves(self._columns[name])]
        return shapes[0][0] if shapes and shapes[0] else 0

    def _read(self, name: str, space: Space, count: int) -> Tree:
        return _as_values(self._columns[name], space, count, name, self._where)


def _as_values(column: Column, space: Space, count: int, name: str, where: str) -> Tree:
    """`count` values of `space`, in new arrays of its dtypes."""
    if space is None:
        return None
    if isinstance(space, Mapping) and isinstance(column, dict):
        column = {str(key): x for key, x in column.items()}
        column |= {key: _numbered(column, key) for key in set(map(str, space)) - column.keys()}
        if all(column[str(key)] is not None for key in space):
            return {
                k: _as_values(column[str(k)], x, count, f"{name}.{k}", where)
                for k, x in space.items()
            }
    if isinstance(space, tuple | list):
        is_table = isinstance(column, np.ndarray) and column.ndim > 1
        if is_table:
            parts = tuple(_by_part(column, len(space)))
        else:
            parts = column
        if isinstance(parts, tuple) and len(parts) == len(space):
            pairs = enumerate(zip(parts, space))
            return type(space)(_as_values(*x, count, f"{name}.{i}", where) for i, x in pairs)
    if not isinstance(space, Box | Discrete) or not isinstance(column, np.ndarray):
        raise ValueError(
            f"`{name}`{where} is {describe(column)}, but its space is {describe(space)}: give a "
            "column for each part."
        )
    return _as_array(column, space, count, f"`{name}`{where}")


def _numbered(columns: dict[str, Column], key: str) -> np.ndarray | None:
    """The vector whose entries are the columns `key_0`, `key_1` and so on, if there are any."""
    names = (f"{key}_{i}" for i in itertools.count())
    entries = [columns[name] for name in itertools.takewhile(columns.__contains__, names)]
    return np.stack(entries, 1) if entries else None


def _by_part(table: np.ndarray, parts: int) -> np.ndarray:
    """A `MultiDiscrete` with several axes has a part for each entry."""
    if table.shape[1] != parts:
        table = table.reshape(len(table), math.prod(table.shape[1:]))
    return np.moveaxis(table, 1, 0)


def _as_array(column: np.ndarray, part: Box | Discrete, count: int, name: str) -> np.ndarray:
    if column.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} holds {column.flat[:1]}, which is no number: convert the column. In a CSV "
            "file, give each entry of a vector a column, such as `obs_0`."
        )
    # Axes of length 1 may come and go, and a table holds any array flat. Neither reorders it.
    given = tuple(n for n in column.shape[1:] if n != 1)
    wanted = tuple(n for n in part.shape if n != 1)
    if column.shape[:1] != (count,) or given not in (wanted, (math.prod(wanted),)):
        raise ValueError(
            f"{name} has the shape {column.shape}, but {(count, *part.shape)} was expected: give "
            "one value of the environment's space for each step."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        values = column.astype(part.dtype)
    if not is_continuous(part) and (wrong := np.argwhere(values != column)).size:
        if part.dtype == bool:
            kind = "0 or 1"
        else:
            kind = f"a whole number of {part.dtype}"
        raise ValueError(
            f"{name} holds {column[*wrong[0]]} in row {wrong[0][0]}, which is not {kind}: mend it."
        )
    return values.reshape(count, *part.shape)
