"""Where a run's experience comes from, as the run and the engine see that."""

import abc
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ..agents._base import AbstractAgent
from ..backend._layout import Layout
from ..buffers._base import AbstractBuffer
from ..core._data import Transition
from ..core._env import HasSpaces
from ..core._policy import AbstractPolicy
from ..core._spaces import Space
from ..support._types import Flag, Key, Self, Tree
from ._totals import Ended, Totals

if TYPE_CHECKING:
    from ._run import AbstractRun as Run
else:  # That module imports this one.
    Run = object


class Session:
    """What a source keeps on the host while an engine holds its run. By default there is nothing.

    Attributes:
        steps_all_members: Whether all members have to make each step together.
    """

    steps_all_members: bool = False

    def prepare(self, run: Run, shapes: Run) -> Run:
        """Gets ready for `run`. From its `shapes` on the devices, it gives those of `connect`."""
        return shapes

    def begin_chunk(self, run: Run, iterations: int) -> None:
        """The last chance to raise before the placed `run` is donated."""

    def connect(self, run: Run) -> Run:
        """The placed run as the compiled chunk takes it."""
        return run

    def call(self, chunk: Callable[..., Tree], *args: Tree) -> tuple[Tree, BaseException | None]:
        """`chunk(*args)`, and any error after which its iterations did nothing."""
        return chunk(*args), None

    def disconnect(self, run: Run, totals: Totals) -> Run:
        """Undoes `connect`, and adds to `totals` what only the host has seen."""
        return run

    def note_parents(self, parents: np.ndarray) -> None:
        """Hears which member each one goes on from, after a round of PBT."""

    def note_handed_out(self, run: Run, *, may_change: bool) -> None:
        """Hears that the user now has `run`."""


class AbstractSource(eqx.Module):
    """Collects a run's experience, and holds the state of the episodes under way."""

    num_envs: eqx.AbstractVar[int]
    can_fail: ClassVar[bool] = False
    """Whether `collect` may give no steps. An iteration then learns only if it has succeeded."""

    @abc.abstractmethod
    def collect(
        self, policy: AbstractPolicy, env: Tree, steps: int, key: Key, for_gradients: bool
    ) -> tuple[Transition, Self]:
        """Transitions `[steps, envs]`, and the source after them."""

    @abc.abstractmethod
    def count_episodes(self, transitions: Transition) -> tuple[Self, Ended]:
        """Adds up the rewards and the steps of each episode."""

    @property
    def has_succeeded(self) -> Flag:
        """Whether the last `collect` gave steps."""
        return jnp.array(True)

    @property
    def is_after_a_break(self) -> Flag | None:
        """Whether a chunk's first steps do not follow on from the last, if that can happen."""
        return None

    def layout(self, env: Tree, shape: tuple[int, ...], data_devices: int) -> Layout:
        """How a population of this shape trains on the devices."""
        return Layout.of(shape, data_devices)

    def session(self, layout: Layout) -> Session:
        return Session()


class AbstractHostEnv(abc.ABC):
    """Environments of another library, which live on the host and cannot be compiled.

    A subclass is all that runs and `evaluate` need, to take that library's own objects too.
    """

    num_envs: int
    action_space: Space

    @property
    @abc.abstractmethod
    def observation_space(self) -> Space: ...

    @classmethod
    @abc.abstractmethod
    def _accepts(cls, env: object) -> bool:
        """Whether `env` is one of the library's objects, and so `cls(env)` adapts it."""

    @classmethod
    def _recorded_spaces(cls, owner: HasSpaces) -> HasSpaces:
        """The spaces of a dataset, with any of the library's converted."""
        return owner

    def _for_data(self, data: AbstractBuffer) -> "AbstractHostEnv":
        """These environments, showing their observations as `data` holds them."""
        return self

    def _fitted(self, agent: AbstractAgent) -> AbstractAgent:
        """`agent` with whatever it needs to train here."""
        return agent

    @abc.abstractmethod
    def _settings(self) -> dict[str, Any]:
        """What identifies it in an experiment."""

    @abc.abstractmethod
    def _check_num_envs(self, num_envs: int, name: str) -> None:
        """Raises unless the setting `name` is its own number."""

    @abc.abstractmethod
    def _check_members(self, members: int) -> None:
        """Raises unless so many members can each have environments of their own."""

    @abc.abstractmethod
    def _no_gradients(self, user: str) -> Exception:
        """The error for an agent that would differentiate through it."""

    @abc.abstractmethod
    def _source(self) -> AbstractSource:
        """That of a new run."""

    @abc.abstractmethod
    def _play(
        self,
        policy: AbstractPolicy,
        episodes: int,
        key: Key,
        max_steps: int,
        info: bool,
        explore: bool,
    ) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        """For `evaluate`: the returns, whether each episode ended, and their last infos."""

    @abc.abstractmethod
    def _film(self, policy: AbstractPolicy, path: Path, key: Key, max_steps: int) -> None:
        """For `render`: writes a video of one episode."""
