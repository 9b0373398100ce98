"""Where a call of `train` records and stops, and how long its chunks are."""

import dataclasses
from typing import final

import numpy as np

from ..backend._processes import all_gather
from ..runs._run import AbstractRun


@final
@dataclasses.dataclass(frozen=True)
class Plan:
    """The iterations of one call of `train`, counted from the run that it was given.

    Attributes:
        start: Each member's steps at the start.
        goal: The steps that have been asked of each member in all.
        stride: The steps in one iteration.
        records: The iterations after which there is a record.
        warmup_ends: The last iterations of warm-up, after which an iteration takes far longer.
    """

    start: np.ndarray
    goal: np.ndarray
    stride: int
    iterations: int
    records: list[int]
    warmup_ends: np.ndarray

    @staticmethod
    def of(run: AbstractRun, steps: int, records: int, round_steps: int | None) -> "Plan":
        """Each round of PBT, one every `round_steps`, has a record too."""
        start = run.steps
        stride = run.steps_per_iteration
        asked = run._steps_requested.on_host()
        # Steps made through `run.step` were never asked of `train`, and do not count towards it.
        goal = np.asarray(np.where(start - asked < stride, asked, start) + steps)
        iterations = max(-(-int(np.max(goal - start)) // stride), 0)
        records = min(records, iterations)
        warmup_ends = (run._warmup_steps() - start - 1) // stride
        plan = Plan(start, goal, stride, iterations, [], np.unique(warmup_ends))
        marks = {iterations * (i + 1) // records for i in range(records)}
        at = 0
        while (at := plan.next_multiple(round_steps, at)) < iterations:
            marks.add(at)
        if np.ptp(all_gather(iterations, len(marks), start.size), axis=0).any():
            raise ValueError("All processes must give `train` the same run, `steps` and `records`.")
        return dataclasses.replace(plan, records=sorted(marks))

    def steps_after(self, iterations: int) -> np.ndarray:
        return np.asarray(self.start + iterations * self.stride)

    def iteration_at(self, steps: np.ndarray) -> int:
        return int(np.max(steps - self.start)) // self.stride

    def next_multiple(self, period: int | None, after: int) -> int:
        """The next iteration at whose end the steps have passed a multiple of `period`."""
        if period is None:
            return self.iterations
        start = int(self.start.max())
        multiple = ((start + after * self.stride) // period + 1) * period
        return -((start - multiple) // self.stride)


@final
class ChunkSize:
    """The iterations in the next compiled call, adapted so that a call takes a given time."""

    def __init__(self, warmup_ends: np.ndarray):
        self._size = 1
        self._warmup_ends = warmup_ends

    def next(self, done: int, limit: int) -> int:
        """Sizing restarts after warm-up, where a chunk of the old size could last minutes."""
        if done in self._warmup_ends:
            self._size = 1
        limit = int(self._warmup_ends[self._warmup_ends > done].min(initial=limit))
        return min(self._size, limit - done)

    def adapt(self, count: int, seconds: float, target: float | int) -> None:
        fitting = count * target / max(seconds, 1e-6)
        self._size = max(1, min(int(fitting), 8 * self._size, 2**30))
