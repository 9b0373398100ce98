"""The interface of the environments that a run or `evaluate` steps on the host."""

import abc
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..support._types import Action, Obs, Tree

_NUMBER = int | float | np.generic | np.ndarray | jax.Array


class AbstractPool(abc.ABC):
    """Environments that are stepped together. All arrays have a leading axis `[size]`.

    Attributes:
        env: The library's own object or objects.
        agents: The further axes of a reward: `(n,)` in a world of `n` agents.
        paused: The episodes that a run has under way here, if any. A reset forgets them.
        plays_on: The environments whose last step terminated with a life, and not with the game.
    """

    def __init__(self, env: Any, size: int, agents: tuple[int, ...] = ()):
        self.env = env
        self.size = size
        self.agents = agents
        self.paused: Any = None
        self.plays_on = np.zeros(size, bool)

    def pause(self, episodes: Any) -> None:
        self.paused = episodes

    @property
    def is_in_use(self) -> bool:
        """Whether a run would lose its episodes at a reset."""
        return self.paused is not None

    @property
    def is_undisturbed(self) -> bool:
        """Whether nothing else has reset the environments since this pool did."""
        return True

    @property
    @abc.abstractmethod
    def first_env(self) -> Any:
        """The library's object for the first environment or, if there is none, the one for all."""

    def is_plain(self) -> bool:
        """Whether they are known to compute nothing with JAX, and to let any thread step them."""
        return False

    @abc.abstractmethod
    def reset(self, seeds: list[int], reads_state: bool = False) -> Obs:
        """Each seed is for one member's environments, which get it and the numbers after it.

        With `reads_state`, what a shared world shows from now on includes its state.
        """

    @abc.abstractmethod
    def step(self, actions: Action) -> tuple[Tree, ...]:
        """Returns `(next_obs, reward, terminated, truncated, real, obs)`.

        `obs` is what to act on next. `real` says which environments stepped rather than reset, and
        is `None` if all did.
        """

    @abc.abstractmethod
    def numbers(self, i: int) -> dict[str, Any]:
        """The numbers in the info of environment `i`'s last step, with the shape `agents`.

        An agent whose own info lacks an entry has NaN there.
        """

    @abc.abstractmethod
    def close(self) -> None: ...

    def seed_for_each(self, seeds: list[int]) -> list[int]:
        each = self.size // len(seeds)
        return [seed + i for seed in seeds for i in range(each)]


def scalars(info: Mapping[str, Any]) -> dict[str, float]:
    """Nested dicts are left out, such as the episode statistics, which have the wall time."""
    if not info:
        return {}
    arrays = {name: np.asarray(x) for name, x in info.items() if isinstance(x, _NUMBER)}
    return {
        name: float(x)
        for name, x in arrays.items()
        if isinstance(name, str) and name != "env_id" and not x.ndim and x.dtype.kind in "biuf"
    }


def with_rows(obs: Obs, where: np.ndarray, rows: Obs) -> Obs:
    def put(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        (old := old.copy())[where] = new
        return old

    if isinstance(obs, np.ndarray):
        return put(obs, rows)
    return jax.tree.map(put, obs, rows)
