"""Refusing allocations that would get the process killed."""

import contextlib
import math
import os
from pathlib import Path

import jax

from ..support._tree import is_shaped
from ..support._types import Tree


def tree_bytes(tree: Tree) -> int:
    """The total bytes of the arrays and `ShapeDtypeStruct`s in `tree`."""
    leaves = filter(is_shaped, jax.tree.leaves(tree))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)


def accelerator_bytes() -> float | None:
    """The memory of the smallest accelerator; `None` where the devices share the host's."""
    stats = [device.memory_stats() or {} for device in jax.local_devices()]
    return min((float(x["bytes_limit"]) for x in stats if "bytes_limit" in x), default=None)


def device_bytes() -> float:
    """The memory that one device can use; infinite if it is unknown."""
    if (limit := accelerator_bytes()) is not None:
        return limit
    limits = [math.inf]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return float(min(limits))


def check_fits(needed: int, what: str, remedy: str) -> None:
    """Raises unless `needed` bytes fit on one device, or on the mesh of `jax.set_mesh`."""
    available = device_bytes()
    place = "there is"
    if accelerator_bytes() is not None:
        mesh = jax.sharding.get_abstract_mesh()
        devices = math.prod(n for axis, n in mesh.shape.items() if axis not in mesh.manual_axes)
        available *= devices
        if devices == 1:
            place = "one device has"
        else:
            place = f"the {devices} devices have"
    if needed > available:
        raise MemoryError(
            f"{what} would take {needed / 2**30:,.1f} GiB, but {place} only "
            f"{available / 2**30:,.1f} GiB of memory: {remedy}."
        )
