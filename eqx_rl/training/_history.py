"""What `train` records."""

import dataclasses
import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, final

import equinox as eqx
import jax
import numpy as np

from ..backend._processes import is_global, to_host
from ..runs._run import AbstractRun
from ..support._extras import import_extra
from ..support._types import Tree

_MAX_ARRAYS, _MAX_ITEMS = 8, 1024  # How much of an agent a fingerprint reads.


@final
@dataclasses.dataclass(frozen=True)
class Span:
    """The two ends of a history. Arrays are `[*members]`, and a fingerprint of 0 is unknown.

    Attributes:
        start_steps: The steps that the run had made when this history began.
        start_fingerprint: The run's fingerprint there.
        end_fingerprint: Its fingerprint at the last record.
        partial: Whether a stop cut the last record short. A resumed run replaces such a record.
    """

    start_steps: np.ndarray
    start_fingerprint: np.ndarray
    end_fingerprint: np.ndarray
    partial: bool = False


def fingerprinted_arrays(run: AbstractRun) -> list[Tree]:
    """Returns the arrays to hash: the key and the smallest matrices, but no hyperparameters."""
    axes = len(run.population_shape)
    leaves = filter(eqx.is_inexact_array, jax.tree.leaves(run.agent))
    matrices = sorted((x for x in leaves if x.ndim >= axes + 2), key=lambda x: x.size)
    return [run._key, *matrices[:_MAX_ARRAYS]]


def fingerprints(arrays: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """For each member, a positive hash of its `fingerprinted_arrays`."""
    members = math.prod(shape)
    rows = [x.reshape(members, x.size // members)[:, :_MAX_ITEMS] for x in arrays]
    joined = np.concatenate([np.ascontiguousarray(x).view(np.uint8) for x in rows], axis=1)
    hashes = [int.from_bytes(hashlib.sha256(row.data).digest()[:7]) + 1 for row in joined]
    return np.array(hashes, np.int64).reshape(shape)


GROUPS = "metrics", "settings", "evaluations", "info", "evaluation_info"
INFO_GROUPS = "info.", "evaluation_info."
"""The columns whose names come from the environment, so that one may appear in mid-run."""


class _WithSpan:
    """Keeps a `Span` out of `vars` and `dataclasses.asdict`, by which people save a history."""

    __slots__ = ("_span",)

    def __getstate__(self) -> dict[str, object]:
        return vars(self)


@final
@dataclasses.dataclass(frozen=True, kw_only=True)
class History(_WithSpan):
    """What one call of `train` recorded, as NumPy arrays `[*members, records]`.

    Attributes:
        steps: The environment steps that the run had made in all, at each record.
        episode_return: The mean return of the training episodes that ended since the record
            before. If none did it repeats the last value, and it is NaN until the first one ends.
        episodes: How many episodes that mean is over.
        diverged: Whether a weight or other learned number of the agent has become NaN or infinite.
        episode_length: The mean number of steps of those episodes. It repeats and is NaN likewise.
        step_reward: The mean reward of a step since the record before, which shows progress even
            where no episode ends. It is NaN for a run on recorded steps.
        metrics: By name, the mean of each scalar that the agent reported from its updates since
            the record before; NaN if it made none.
        interrupted: One boolean: whether Ctrl-C or SIGTERM ended the call, which then raised.
        evaluation: The mean of each member's scores from `evaluate`, or `None` without it. It is
            NaN in a last record that Ctrl-C or an error cut short.
        settings: By name, each setting of a `sweep`, or each coefficient that `PBT` explores as it
            was since the record before.
        parent: Under `PBT`, the member that each one went on from after the record before: itself,
            unless it was replaced. Otherwise `None`.
        info: By name, the mean of each entry of the environment's `info` at the last steps of the
            episodes of `episode_return`. It repeats and is NaN likewise.
        evaluations: If `evaluate` is a dict, what `evaluation` would be for each of its functions.
        evaluation_info: The means of the info that `evaluate` gave beside its scores, as `success`
            or, for the evaluation named `hard`, as `hard.success`.
    """

    steps: np.ndarray
    episode_return: np.ndarray
    episodes: np.ndarray
    diverged: np.ndarray
    episode_length: np.ndarray | None = None
    step_reward: np.ndarray | None = None
    metrics: dict[str, np.ndarray]
    interrupted: bool = False
    evaluation: np.ndarray | None = None
    settings: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    parent: np.ndarray | None = None
    info: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    evaluations: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    evaluation_info: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def __setstate__(self, state: dict[str, object]) -> None:
        """A pickled history may lack some of the groups."""
        vars(self).update({group: {} for group in GROUPS} | state)

    @property
    def lineage(self) -> np.ndarray:
        """For each member as it ended, the member that its ancestor was at each record.

        `np.take_along_axis(history.settings[name], history.lineage, -2)` is thus the schedule
        that each one was trained with.
        """
        if self.parent is None:
            raise ValueError("Only a history from `train(..., pbt=...)` has a lineage.")
        lineage = np.empty_like(self.parent)
        ancestor = np.broadcast_to(np.arange(lineage.shape[-2]), lineage.shape[:-1])
        for i in reversed(range(lineage.shape[-1])):
            lineage[..., i] = ancestor
            ancestor = np.take_along_axis(self.parent[..., i], ancestor, -1)
        return lineage

    def to_pandas(self, labels: Mapping[str, object] | None = None) -> Any:
        """A `DataFrame` with one row for each member and record. It needs the extra `pandas`.

        Args:
            labels: Further columns by name: each one value, or one for each member.
        """
        columns = table(self, labels or {})
        pandas = import_extra("pandas", "pandas", "`History.to_pandas`")
        return pandas.DataFrame({name: column.ravel() for name, column in columns.items()})


def columns_of(history: History) -> dict[str, np.ndarray]:
    """Every array of `history` by name, such as `steps` or `metrics.loss`."""
    columns = {name: x for name, x in vars(history).items() if isinstance(x, np.ndarray)}
    for group in GROUPS:
        columns |= {f"{group}.{name}": x for name, x in _entries(history, group)}
    return columns


def _entries(history: History, group: str) -> Iterable[tuple[str, np.ndarray]]:
    """Infos are sorted, so that a log's columns do not depend on when each one appeared."""
    entries = getattr(history, group).items()
    return sorted(entries) if f"{group}." in INFO_GROUPS else entries


def from_columns(
    columns: Mapping[str, np.ndarray], *, interrupted: bool = False, span: Span | None = None
) -> History:
    """The inverse of `columns_of`."""
    fields: dict[str, Any] = {name: x for name, x in columns.items() if "." not in name}
    fields |= {group: with_prefix(f"{group}.", columns) for group in GROUPS}
    history = History(**fields, interrupted=interrupted)
    object.__setattr__(history, "_span", span)
    return history


def span_of(history: History) -> Span | None:
    """`None` for a history that was made by hand, or copied."""
    return getattr(history, "_span", None)


def with_prefix(prefix: str, named: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): x for name, x in named.items() if name.startswith(prefix)}


def short_columns(history: History) -> dict[str, np.ndarray]:
    """The arrays of `history`, with metrics and settings as plain `loss` unless that is taken."""
    short: dict[str, np.ndarray] = {}
    for name, column in columns_of(history).items():
        if name.startswith(("metrics.", "settings.")):
            bare = name.split(".", 1)[-1]
        else:
            bare = name
        short[name if bare in short or bare == "member" else bare] = column
    return short


def table(history: History, labels: Mapping[str, object]) -> dict[str, np.ndarray]:
    """Columns `[*members, records]`: each member's number, its labels, and what was recorded."""
    shape = history.steps.shape[:-1]
    recorded = short_columns(history)
    own = {"member": np.arange(np.prod(shape, dtype=int)).reshape(shape)}
    for name, label in labels.items():
        if name in recorded or name in own:
            raise ValueError(f"The label {name!r} has the name of another column: rename it.")
        own[name] = _as_label(name, label, shape)
    repeated = {name: np.broadcast_to(x[..., None], history.steps.shape) for name, x in own.items()}
    return repeated | recorded


def _as_label(name: str, label: object, shape: tuple[int, ...]) -> np.ndarray:
    label = to_host(label) if is_global(label) else np.asarray(label)
    if label.ndim > len(shape) or any(a not in (1, b) for a, b in zip(label.shape, shape)):
        raise ValueError(
            f"The label {name!r} has shape {label.shape}, in a population of shape {shape}. Give "
            "one value, or one for each member."
        )
    return np.broadcast_to(label.reshape(label.shape + (1,) * (len(shape) - label.ndim)), shape)
