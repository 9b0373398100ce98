"""The report of one iteration, and the sums of such reports between two records."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from ..core._sums import compensated_add
from ..core._types import default_float

_COUNTS = "episodes", "total_return", "updates"


@final
class Report(eqx.Module):
    """Sums over one iteration of a run.

    Attributes:
        episodes: The number of episodes that ended.
        total_return: The sum of their returns.
        updates: The number of updates made.
        metrics: For each scalar that the agent reports, its sum over those updates.
    """

    episodes: Int32[Array, "*members"]
    total_return: Float[Array, "*members"]
    updates: Int32[Array, "*members"]
    metrics: dict[str, Float[Array, "*members"]]


def add_report(totals: Float[Array, "2 sums"], report: Report) -> Float[Array, "2 sums"]:
    """The `array` of one member's `Totals`, after one more iteration."""
    terms = [getattr(report, name) for name in _COUNTS]
    terms += [report.metrics[name] for name in sorted(report.metrics)]
    vector = jnp.stack([term.astype(totals.dtype) for term in terms])
    return jnp.stack(compensated_add(totals[0], totals[1], vector))


@final
@dataclasses.dataclass(frozen=True)
class Totals:
    """Compensated sums, which do not depend on where chunks end, and count exactly up to 2**47.

    Attributes:
        metrics: The names of the scalars that the agent reports.
        array: `[*members, 2, sums]`: the sums of the fields of a `Report`, and their errors.
    """

    metrics: list[str]
    array: np.ndarray

    @staticmethod
    def zeros(shape: tuple[int, ...], metrics: Iterable[str]) -> "Totals":
        metrics = sorted(metrics)
        return Totals(metrics, np.zeros((*shape, 2, len(_COUNTS) + len(metrics)), default_float()))

    @property
    def _names(self) -> list[str]:
        return [*_COUNTS, *(f"metrics.{name}" for name in self.metrics)]

    def sums(self) -> dict[str, np.ndarray]:
        exact = self.array.sum(-2, np.float64)
        return {name: exact[..., i] for i, name in enumerate(self._names)}

    def to_notes(self) -> dict[str, np.ndarray]:
        return {
            prefix + name: self.array[..., row, i]
            for row, prefix in enumerate(["", "error."])
            for i, name in enumerate(self._names)
        }

    def restarted(self, notes: Mapping[str, np.ndarray]) -> "Totals":
        """These totals with the values in `notes`, and 0 for the rest."""
        array = np.zeros_like(self.array)
        for i, name in enumerate(self._names):
            array[..., 0, i], array[..., 1, i] = notes.get(name, 0), notes.get(f"error.{name}", 0)
        return dataclasses.replace(self, array=array)
