"""The keywords of `train`, checked."""

import abc
import dataclasses
from collections.abc import Callable
from typing import final

import equinox as eqx
import numpy as np

from ..core._layout import Layout
from ..core._structure import describe
from ..core._types import Tree
from ..files._checkpoints import Checkpoints
from ..runs._run import AbstractRun
from ._callbacks import Callback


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
    def _round(self, run: Tree, steps: int, diverged: np.ndarray) -> Callable[[Tree, Layout], Tree]:
        """Scores `run`, and returns the function to give to `AbstractEngine.evolve`."""


@final
@dataclasses.dataclass(frozen=True)
class Options:
    records: int
    donate: bool
    callbacks: list[Callback]
    evaluate: Callable[[Tree], Tree] | None
    checkpoints: Checkpoints | None
    pbt: AbstractTuner | None
    progress: str | None
    """The label of the progress bar, or `None` for no bar."""
    data_devices: int = 1

    @property
    def extra_columns(self) -> dict[str, type]:
        """The dtypes of what these options add to the history."""
        columns: dict[str, type] = {"evaluation": float} if self.evaluate else {}
        if self.pbt is not None:
            columns |= {f"settings.{x}": float for x in self.pbt._getters()} | {"parent": np.int64}
        return columns

    def __post_init__(self) -> None:
        if not all(map(callable, self.callbacks)):
            raise TypeError(
                f"`callbacks` must be functions of `(run, history)`, got {self.callbacks}."
            )
        for name, kind, example in [
            ("evaluate", Callable, "`lambda run: rl.evaluate(run.agent, env, ...)`"),
            ("checkpoints", Checkpoints, "`rl.Checkpoints(folder)`"),
            ("pbt", AbstractTuner, "`rl.PBT(coefficients, ...)`"),
        ]:
            if (value := getattr(self, name)) is not None and not isinstance(value, kind):
                raise TypeError(
                    f"`{name}` must be something like {example}, got {describe(value)}."
                )
