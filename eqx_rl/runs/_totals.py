"""The report of one iteration, and the sums of such reports between two records."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from ..core._sums import compensated_add
from ..support._tree import default_float
from ..support._types import Tree

_COUNTS = "episodes", "total_return", "total_length", "collections", "step_reward", "updates"
_HOST = "host_info."


class Ended(NamedTuple):
    """The episodes that ended in one iteration."""

    episodes: Array
    total_return: Array
    total_length: Array


@final
class Report(eqx.Module):
    """Sums over one iteration of a run.

    Attributes:
        episodes: The number of episodes that ended.
        total_return: The sum of their returns.
        total_length: The sum of their lengths.
        collections: 1, or 0 if the run collects no steps.
        step_reward: The mean reward of the steps that it collected.
        updates: The number of updates made.
        metrics: For each scalar that the agent reports, its sum over those updates.
        info: For each entry of the environment's `info`, its sum over those episodes' last steps.
    """

    episodes: Int32[Array, "*members"]
    total_return: Float[Array, "*members"]
    total_length: Float[Array, "*members"]
    collections: Int32[Array, "*members"]
    step_reward: Float[Array, "*members"]
    updates: Int32[Array, "*members"]
    metrics: dict[str, Float[Array, "*members"]]
    info: dict[str, Float[Array, "*members"]]


def _terms(report: Report) -> dict[str, Tree]:
    terms = {name: getattr(report, name) for name in _COUNTS}
    for group in ("metrics", "info"):
        terms |= {f"{group}.{name}": x for name, x in sorted(getattr(report, group).items())}
    return terms


def add_report(totals: Float[Array, "2 sums"], report: Report) -> Float[Array, "2 sums"]:
    """The `array` of one member's `Totals`, after one more iteration."""
    vector = jnp.stack([term.astype(totals.dtype) for term in _terms(report).values()])
    return jnp.stack(compensated_add(totals[0], totals[1], vector))


@final
@dataclasses.dataclass(frozen=True)
class Totals:
    """Compensated sums, which do not depend on where chunks end, and count exactly up to 2**47.

    Attributes:
        names: Those of the sums of a `Report`, such as `episodes` and `metrics.loss`.
        array: `[*members, 2, sums]`: the sums, and their errors.
        host_info: For each entry of a host environment's info, `[*members, 2]`: its sum, and the
            number of ended episodes that had it. Entries appear as the environment gives them.
    """

    names: list[str]
    array: np.ndarray
    host_info: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @staticmethod
    def zeros(shape: tuple[int, ...], report: Report) -> "Totals":
        names = list(_terms(report))
        return Totals(names, np.zeros((*shape, 2, len(names)), default_float()))

    def sums(self) -> dict[str, np.ndarray]:
        exact = self.array.sum(-2, np.float64)
        return {name: exact[..., i] for i, name in enumerate(self.names)}

    def info(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each entry of the environment's info, its sum and the number of its terms."""
        sums = self.sums()
        names = [x for x in self.names if x.startswith("info.")]
        compiled = {x.removeprefix("info."): (sums[x], sums["episodes"]) for x in names}
        return compiled | {name: (x[..., 0], x[..., 1]) for name, x in self.host_info.items()}

    def to_notes(self) -> dict[str, np.ndarray]:
        notes = {
            prefix + name: self.array[..., row, i]
            for row, prefix in enumerate(["", "error."])
            for i, name in enumerate(self.names)
        }
        return notes | {_HOST + name: x.copy() for name, x in self.host_info.items()}

    def restarted(self, notes: Mapping[str, np.ndarray]) -> "Totals":
        """These totals with the values in `notes`, and 0 for the rest."""
        array = np.zeros_like(self.array)
        for i, name in enumerate(self.names):
            # An entry that the notes lack is unknown for what they have counted.
            is_per_episode = name.startswith("info.") or name == "total_length"
            is_unknown = is_per_episode and notes.get("episodes", 0) > 0
            if name.startswith("metrics."):
                is_unknown = notes.get("updates", 0) > 0
            array[..., 0, i] = notes.get(name, np.where(is_unknown, np.nan, 0))
            array[..., 1, i] = notes.get(f"error.{name}", 0)
        host = {x.removeprefix(_HOST): np.array(notes[x]) for x in notes if x.startswith(_HOST)}
        return Totals(self.names, array, host)
