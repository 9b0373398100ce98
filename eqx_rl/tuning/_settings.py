"""Hyperparameter settings for a sweep: a dict of arrays, with one entry for each setting."""

import itertools
import zlib
from collections.abc import Mapping

import jax.random as jr
import numpy as np

from ..backend._random import as_key
from ..support._arguments import as_count
from ..support._types import Count, Key


def grid(**values: object) -> dict[str, np.ndarray]:
    """Every combination of the values, with the last name's changing fastest.

    `grid(a=[1, 2], b=[3, 4])` is `{"a": [1, 1, 2, 2], "b": [3, 4, 3, 4]}`, as NumPy arrays.
    """
    columns = {name: as_values(name, x) for name, x in values.items()}
    combinations = zip(*itertools.product(*columns.values()))
    return {name: np.array(x) for name, x in zip(columns, combinations)}


def random_draw(
    count: Count,
    *,
    uniform: Mapping[str, object] | None = None,
    log_uniform: Mapping[str, object] | None = None,
    choice: Mapping[str, object] | None = None,
    key: Key,
) -> dict[str, np.ndarray]:
    """Settings drawn independently, in the form that `grid` gives.

    Args:
        count: How many to draw.
        uniform: By name, bounds `(low, high)` to sample uniformly between.
        log_uniform: By name, positive bounds to sample log-uniformly between.
        choice: By name, values to choose among.
        key: Each name's samples depend only on this key and the name.
    """
    count = as_count(count, "count")
    key = as_key(key)
    kinds = (uniform, _uniform), (log_uniform, _log_uniform), (choice, _choice)
    settings = {}
    for ranges, draw in kinds:
        for name, values in (ranges or {}).items():
            if name in settings:
                raise ValueError(f"`{name}` has two distributions: give it one.")
            own_key = jr.fold_in(key, np.uint32(zlib.crc32(name.encode())))
            fractions = np.asarray(jr.uniform(own_key, (count,)), np.float64)
            settings[name] = draw(name, as_values(name, values), fractions)
    return settings


def _uniform(name: str, bounds: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    if len(bounds) != 2 or not np.isfinite(bounds).all() or bounds[0] > bounds[1]:
        raise ValueError(f"`{name}` needs finite bounds `(low, high)`, got {bounds.tolist()}.")
    return bounds[0] + fractions * (bounds[1] - bounds[0])


def _log_uniform(name: str, bounds: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    _uniform(name, bounds, fractions)
    if bounds[0] <= 0:
        raise ValueError(
            f"`log_uniform` needs positive bounds, but `{name}` has {bounds.tolist()}."
        )
    return bounds[0] * (bounds[1] / bounds[0]) ** fractions


def _choice(name: str, values: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    return values[(fractions * len(values)).astype(int)]


def as_values(name: str, values: object) -> np.ndarray:
    """Converts a setting's values to a vector. A single number counts as a list of one."""
    try:
        array = np.atleast_1d(np.asarray(values))
    except ValueError:
        array = np.array([None])
    if array.ndim != 1 or array.dtype.kind not in "biuf" or not array.size:
        raise ValueError(
            f"`{name}` must be a list of numbers, got {values!r}. Members differ only in arrays: "
            "for sizes, names or functions, make one sweep for each."
        )
    return array
