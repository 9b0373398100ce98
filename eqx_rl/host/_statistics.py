"""Reading and setting the moments of Gymnasium's `NormalizeObservation` and `NormalizeReward`."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from ..support._types import Tree
from ._objects import each_has, is_vector, layers_of

Statistics: TypeAlias = dict[str, dict[str, Tree]]
"""By the name of a wrapper's attribute, a `mean`, a `var` and a `count` for each member."""

_NAMES = "obs_rms", "return_rms"
_UNMOVABLE = 1e18  # After so many samples, no further one changes the moments.


def statistics_shapes(env: Any) -> dict[str, tuple[int, ...]]:
    """For each statistic that the wrappers of `env` keep, the shape of its mean."""
    present = [x for x in _NAMES if _vector_wrapper(env, x) is not None or each_has(env, x)]
    return {name: np.shape(_moments(env, name)[0].mean) for name in present}


def read_statistics(env: Any, names: Iterable[str], members: int) -> Statistics:
    """Each member's moments, over all that its environments have seen."""
    statistics = {}
    for name in names:
        moments = _moments(env, name)
        means, variances, counts = (
            np.stack(np.split(np.array([getattr(x, field) for x in moments], float), members))
            for field in ("mean", "var", "count")
        )
        mean = means.mean(1)
        variance = variances.mean(1) + means.var(1)
        statistics[name] = {"mean": mean, "var": variance, "count": counts.mean(1)}
    return statistics


def write_statistics(env: Any, statistics: Statistics, where: np.ndarray) -> None:
    """Gives the environments of some members their statistics, if those have seen anything."""
    for name, given in statistics.items():
        moments = [copy.copy(x) for x in _moments(env, name)]
        for i, own in enumerate(moments):
            member = i * len(where) // len(moments)
            if where[member] and given["count"][member] > 0:
                own.mean, own.var = (
                    np.array(given[field][member], own.mean.dtype) for field in ("mean", "var")
                )
                own.count = float(given["count"][member])
        _set_moments(env, name, moments)


@contextlib.contextmanager
def frozen_at(env: Any, statistics: Statistics, members: int) -> Iterator[None]:
    """Inside, the wrappers normalise by `statistics`. Afterwards they have their own again."""
    before = {name: _moments(env, name) for name in statistics}
    frozen = {k: x | {"count": _UNMOVABLE * (x["count"] > 0)} for k, x in statistics.items()}
    write_statistics(env, frozen, np.ones(members, bool))
    try:
        yield
    finally:
        for name, moments in before.items():
            with contextlib.suppress(Exception):  # A worker that has died has nothing to restore.
                _set_moments(env, name, moments)


def _vector_wrapper(env: Any, name: str) -> Any:
    if is_vector(env):
        return next((x for x in layers_of(env) if name in vars(x)), None)
    return None


def _moments(env: Any, name: str) -> list[Any]:
    """Gymnasium's `RunningMeanStd` of each environment, or the one of a vector wrapper."""
    if (wrapper := _vector_wrapper(env, name)) is not None:
        return [getattr(wrapper, name)]
    if is_vector(env):
        return list(env.unwrapped.get_attr(name))
    return [env.get_wrapper_attr(name)]


def _set_moments(env: Any, name: str, moments: list[Any]) -> None:
    if (wrapper := _vector_wrapper(env, name)) is not None:
        setattr(wrapper, name, moments[0])
    elif is_vector(env):  # Not through the instance, whose `set_attr` notes a user's change.
        type(env.unwrapped).set_attr(env.unwrapped, name, moments)
    else:
        env.set_wrapper_attr(name, moments[0])
