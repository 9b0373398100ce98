"""Refusing allocations that would get the process killed."""

import contextlib
import math
import os
from pathlib import Path

import jax

from ._structure import is_shaped
from ._types import Tree


def tree_bytes(tree: Tree) -> int:
    """The size of all arrays in `tree`, and of those that its shapes stand for."""
    leaves = filter(is_shaped, jax.tree.leaves(tree))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)


def device_bytes() -> float:
    """The memory of all accelerators, or else of the host; infinite if it is unknown."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if limit is not None:
        return float(limit * jax.device_count())
    limits = [math.inf]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return float(min(limits))


def check_fits(needed: int, what: str, remedy: str) -> None:
    available = device_bytes()
    if needed > available:
        raise MemoryError(
            f"{what} would take {needed / 2**30:,.1f} GiB, but there is only "
            f"{available / 2**30:,.1f} GiB of memory: {remedy}."
        )
