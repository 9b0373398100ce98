"""The keywords of `train`, checked."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeAlias, final

import equinox as eqx
import numpy as np

from ..backend._layout import Layout
from ..files._checkpoints import Checkpoints
from ..runs._run import AbstractRun
from ..support._tree import describe
from ..support._types import Tree
from ._callbacks import Callback

Evaluation: TypeAlias = Callable[[Tree], Tree]
Evaluations: TypeAlias = Evaluation | Mapping[str, Evaluation]


class AbstractTuner(eqx.Module):
    """Changes a population between chunks, as `PBT` does, whenever `every_steps` have passed."""

    every_steps: eqx.AbstractVar[int]

    @abc.abstractmethod
    def _check(self, run: AbstractRun) -> None:
        """Raises if a round would, before any training."""

    @abc.abstractmethod
    def _getters(self) -> dict[str, Callable[[Tree], Tree]]:
        """By name, functions that read from a run the coefficients to record."""

    @abc.abstractmethod
    def _round(
        self, run: AbstractRun, steps: int, diverged: np.ndarray
    ) -> Callable[[Tree, Layout], Tree]:
        """Scores `run`, and returns the function to give to `Engine.evolve`."""


@final
@dataclasses.dataclass(frozen=True)
class Options:
    records: int
    donate: bool
    callbacks: list[Callback]
    evaluate: Evaluations | None
    checkpoints: Checkpoints | None
    pbt: AbstractTuner | None
    progress: str | None
    """The label of the progress bar, or `None` for no bar."""
    data_devices: int = 1

    @property
    def evaluations(self) -> dict[str, Evaluation]:
        """The functions of `evaluate`, by the name of their column in the history."""
        if isinstance(self.evaluate, Mapping):
            return {f"evaluations.{name}": f for name, f in self.evaluate.items()}
        return {"evaluation": self.evaluate} if self.evaluate else {}

    @property
    def extra_columns(self) -> dict[str, type]:
        """The dtypes of what these options add to the history."""
        columns: dict[str, type] = dict.fromkeys(self.evaluations, float)
        if self.pbt is not None:
            columns |= {f"settings.{x}": float for x in self.pbt._getters()} | {"parent": np.int64}
        return columns

    def __post_init__(self) -> None:
        if not all(map(callable, self.callbacks)):
            raise TypeError(
                f"`callbacks` must be functions of `(run, history)`, got {self.callbacks}."
            )
        if isinstance(self.evaluate, Mapping):
            named = self.evaluate.items()
        else:
            named = ()
        for name, f in named:
            if not isinstance(name, str) or not name or "." in name or not callable(f):
                raise TypeError(
                    "A dict of evaluations needs a name without dots for each, and a function of "
                    f"the run. Got {name!r} with {describe(f)}."
                )
        for name, kind, example in [
            ("evaluate", Callable | Mapping, "`lambda run: rl.evaluate(run.agent, env, ...)`"),
            ("checkpoints", Checkpoints, "`rl.Checkpoints(folder)`"),
            ("pbt", AbstractTuner, "`rl.PBT(coefficients, ...)`"),
        ]:
            if (value := getattr(self, name)) is not None and not isinstance(value, kind):
                raise TypeError(
                    f"`{name}` must be something like {example}, got {describe(value)}."
                )
