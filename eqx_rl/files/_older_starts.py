"""How an experiment began, as the checkpoints of formats 1 and 2 noted that."""

from collections.abc import Callable, Iterator, Mapping

import equinox as eqx
import numpy as np

from ..backend._processes import to_host
from ..runs._run import AbstractRun
from ..support._tree import describe
from ._identity import Identity
from ._migrations import renamer, with_todays_run
from ._names import outline
from ._older_tree import OlderTree
from ._table import Difference
from ._tensors import Json

_ROUNDING = 5e-7
_MAGNITUDE_ROUNDING = 1e-4


def identity_from_format_2(identity: Identity) -> Identity:
    def renamed(entries: dict[str, Json], rename: Callable[[str], str]) -> dict[str, Json]:
        entries = _without_markers(entries)
        parts = {name: name.partition(" (code") for name in entries}
        return {
            rename(x[0]) + x[1] + x[2]: with_todays_run(entries[name]) for name, x in parts.items()
        }

    in_run = renamer(identity.settings, identity.arrays)
    return Identity(
        renamed(identity.arrays, in_run),
        renamed(identity.settings, in_run),
        renamed(identity.evaluate, renamer(identity.evaluate, {})),
        renamed(identity.sketches, in_run),
    )


def _without_markers(entries: dict[str, Json]) -> dict[str, Json]:
    """A module without fields was described as a pair: its class, and a marker of Equinox's."""
    pairs = [x for x, text in entries.items() if text == "a sequence of 2"]
    for node in sorted(pairs, key=len, reverse=True):
        if entries.get(f"{node}.1.0") == "a Missing":
            kind = f"{node}.0"
            marker = f"{node}.1"
            entries = {
                node + name.removeprefix(kind) if name.startswith(kind) else name: x
                for name, x in entries.items()
                if name != node and not name.startswith(marker)
            }
    return entries


def start_of_format_1(run: AbstractRun) -> dict[str, np.ndarray]:
    """What format 1 noted of a new run, and under `constant.` its environment's arrays.

    That is each leaf with one number a member, and the mean magnitude of the agent's other arrays.
    """
    shape = run.population_shape
    notes = {"steps": run.steps}
    for name, leaf in outline(run).leaves.items():
        # It started some optimisers at another rate than the one given.
        if not eqx.is_array(leaf) or (name.startswith("agent.") and ".state." in name):
            continue
        if leaf.shape == shape:
            notes[name] = to_host(leaf).copy()
        elif name.startswith("env."):
            notes[f"constant.{name}"] = to_host(leaf).copy()
        elif name.startswith("agent.") and eqx.is_inexact_array(leaf) and leaf.size:
            magnitudes = np.abs(to_host(leaf)).reshape(*shape, -1)
            notes[f"magnitude.{name}"] = np.asarray(magnitudes.mean(-1, np.float64))
    return notes


def differences_from_format_1(
    older: OlderTree, saved: Mapping[str, np.ndarray], given: Mapping[str, np.ndarray]
) -> Iterator[Difference]:
    """Compares two results of `start_of_format_1`, and the Python numbers in the run."""

    def began_with(name: str, array: np.ndarray) -> bool:
        noted = saved.get(name, saved.get(f"magnitude.{name}", np.nan))  # A team's is a magnitude.
        return np.allclose(np.abs(noted), np.abs(array).max(), _MAGNITUDE_ROUNDING, 0)

    older.note_start(began_with)
    leaves = outline(older.like).leaves
    for name, value in older.table.values.items():
        if not isinstance(value, dict) and repr(value) != repr(leaves[name]):
            yield name, str(value), str(leaves[name])
    for key, new in given.items():
        name = key.removeprefix("constant.").removeprefix("magnitude.")
        old = saved.get(key, new)
        if older.explains_start(name, None, None):
            continue
        if key.startswith("magnitude."):
            rounding = _MAGNITUDE_ROUNDING
        else:
            rounding = _ROUNDING
        if old.shape != new.shape:
            yield name, describe(old), describe(new)
            continue
        differs = ~np.isclose(new, old, rounding * (new.dtype.kind == "f"), 0, equal_nan=True)
        if differs.any():
            yield name, str(old[differs][0]), str(new[differs][0])
