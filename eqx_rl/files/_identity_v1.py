"""Checking a run against a checkpoint of format version 1, which has no `Identity`.

Its notes hold the initial run's per-member scalars, and the mean magnitude of the agent's other
arrays. Values that training never changes are read from the run in the file.
"""

import equinox as eqx
import numpy as np

from ..core._processes import to_host
from ..core._types import Tree
from ._checkpoints import Notes
from ._identity import describe_change, mismatch_error
from ._names import outline
from ._save import SavedTree

_ROUNDING, _MAGNITUDE_ROUNDING = 5e-7, 1e-4


def summarize(run: Tree) -> Notes:
    """Computes version 1's notes for `run`, plus its environment's arrays under `constant.`."""
    shape, found = run.population_shape, {"steps": run.steps}
    for name, leaf in outline(run).leaves.items():
        # Version 1 started some optimisers at another rate than the one given.
        if not eqx.is_array(leaf) or (name.startswith("agent.") and ".state." in name):
            continue
        if leaf.shape == shape:
            found[name] = to_host(leaf).copy()
        elif name.startswith("env."):
            found[f"constant.{name}"] = to_host(leaf).copy()
        elif name.startswith("agent.") and eqx.is_inexact_array(leaf) and leaf.size:
            magnitudes = np.abs(to_host(leaf)).reshape(*shape, -1)
            found[f"magnitude.{name}"] = np.asarray(magnitudes.mean(-1, np.float64))
    return found


def check_version_1(file: SavedTree, start: Notes, run: Tree, summary: Notes, *, pbt: bool) -> None:
    leaves = outline(run).leaves
    differences = [
        describe_change(name, value, leaves[name])
        for name, value in file.values.items()
        if not isinstance(value, dict) and repr(value) != repr(leaves[name])
    ]
    if not pbt:  # PBT copies environments between members, so they are not constant under it.
        constants = [name for name in summary if name.startswith("constant.")]
        start = start | {name: file.array(name.removeprefix("constant.")) for name in constants}
    for name, given in summary.items():
        saved = start.get(name, given)
        rounding = _MAGNITUDE_ROUNDING if name.startswith("magnitude.") else _ROUNDING
        differs = ~np.isclose(given, saved, rounding * (given.dtype.kind == "f"), 0, equal_nan=True)
        if differs.any():
            old, new = saved[differs][0], given[differs][0]
            differences.append(describe_change(name.removeprefix("constant."), old, new))
    if differences:
        raise mismatch_error(file.path, differences)
