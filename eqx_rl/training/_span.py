"""The start and end of a history, which let a logger tell a continued run from a new one."""

import dataclasses
import hashlib
import math
from typing import final

import equinox as eqx
import jax
import numpy as np

from ..core._types import Tree
from ..runs._run import AbstractRun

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
