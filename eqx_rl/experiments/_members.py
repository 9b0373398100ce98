"""The runs of some trials, which wait on the host while others train or are dropped."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias, final

import jax
import jax.numpy as jnp
import numpy as np

from ..backend._processes import to_host
from ..files._checkpoints import Checkpoints
from ..runs._run import AbstractRun
from ..support._tree import is_key, map_arrays
from ..support._types import Key, Leaf, Tree
from ..training._driver import drive
from ..training._evaluate import mean_scores
from ..training._options import Options
from ._search_space import Parameters, SearchSpace

Score: TypeAlias = Callable[[Tree, Key], Tree]


@final
@dataclasses.dataclass(frozen=True)
class Training:
    """How the members of a search train and are scored.

    Attributes:
        block_size: The members that train at once.
        is_padded: Whether a smaller block is filled up with copies, to spare a compilation.
        is_saved: Whether trials under way have checkpoints, if there is a folder.
    """

    space: SearchSpace
    score: Score
    block_size: int
    is_padded: bool
    is_saved: bool
    progress: bool
    checkpoints: Checkpoints | None = None


@final
class Members:
    """Runs, each known by its place in `parameters`. Each is built when it first trains."""

    def __init__(self, training: Training, parameters: list[Parameters], keys: Leaf):
        self._training = training
        self._parameters = parameters
        self._keys = keys
        self._waiting: dict[int, AbstractRun] = {}
        self._steps = 0

    def groups(self, members: Iterable[int]) -> list[list[int]]:
        """`members`, split into those that can train together."""
        groups = collections.defaultdict(list)
        for i in members:
            groups[self._training.space.group(self._parameters[i])].append(i)
        return list(groups.values())

    def train(
        self, members: list[int], steps: int, key: Key, *, label: str, is_last: bool
    ) -> dict[int, float | None]:
        """Trains `members` until they have made `steps` in all, and drops the others.

        Returns their scores: NaN if one has diverged, and `None` if it has yet to start learning.
        """
        training = self._training
        self._waiting = {i: self._waiting[i] for i in members if i in self._waiting}
        scores: dict[int, float | None] = {}
        for number, block in enumerate(self._blocks(members)):
            checkpoints = training.checkpoints
            if checkpoints is not None:
                name = f"block-{number}-of-size-{training.block_size}-to-step-{steps}"
                checkpoints = checkpoints._subfolder(name)
            bar = label if training.progress else None
            options = Options(1, True, [], None, checkpoints, None, bar)
            runs, history = drive(self._take(block), steps - self._steps, options)
            means = mean_scores(training.score(runs, key), runs.population_shape, "score")
            is_sound = np.isfinite(means) & ~history.diverged.any(-1)
            has_learned = runs.steps > runs._warmup_steps()
            for row, i in enumerate(block):
                if not is_sound[row]:
                    scores[i] = np.nan
                elif is_last or has_learned[row]:
                    scores[i] = float(means[row])
                else:
                    scores[i] = None
            if not is_last:
                self._waiting |= _on_host(runs, block)
            del runs  # The next block needs their memory.
        self._steps = steps
        return scores

    def _blocks(self, members: list[int]) -> Iterator[list[int]]:
        size = self._training.block_size
        for group in self.groups(members):
            for start in range(0, len(group), size):
                yield group[start : start + size]

    def _take(self, block: list[int]) -> AbstractRun:
        """The population of `block`, and then any copies of its last member."""
        training = self._training
        rows = list(block)
        if training.is_padded:
            rows += block[-1:] * (training.block_size - len(block))
        if self._steps == 0:
            parameters = [self._parameters[i] for i in rows]
            return training.space.population(parameters, self._keys[np.array(rows)])
        runs = map_arrays(_stack, *(self._waiting[i] for i in rows))
        for i in block:
            del self._waiting[i]
        return runs


def _on_host(runs: AbstractRun, block: list[int]) -> Mapping[int, AbstractRun]:
    """In NumPy, members are taken apart and put together without a compilation for each shape."""

    def row_of(row: int, array: Leaf) -> Leaf:
        if is_key(array):
            return array[row]
        return np.array(to_host(array)[row])

    return {i: map_arrays(functools.partial(row_of, row), runs) for row, i in enumerate(block)}


def _stack(*arrays: Leaf) -> Leaf:
    if is_key(arrays[0]):
        return jnp.stack(arrays)
    return jax.device_put(np.stack(arrays))
