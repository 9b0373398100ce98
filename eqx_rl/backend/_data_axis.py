"""Sharing one member's work among devices, along the mesh axis "data".

Only the environments and the batches are marked as split. XLA's partitioner derives the rest, such
as the sum of gradients over devices, so that every result is that of one device up to rounding.
"""

import contextlib

import equinox as eqx
import jax
from jax.sharding import PartitionSpec

from ..support._types import T

_DEVICES = jax.make_user_context(1)


def data_devices(count: int) -> contextlib.AbstractContextManager[None]:
    """For tracing under a mesh whose axis "data" has so many devices."""
    return _DEVICES(count)


def spread(tree: T) -> T:
    """Splits the first axis of the arrays of `tree` over the devices, where they divide it."""
    return _constrain(tree, PartitionSpec("data"))


def replicate(tree: T) -> T:
    return _constrain(tree, PartitionSpec())


def _constrain(tree: T, spec: PartitionSpec) -> T:
    if (devices := _DEVICES.value) == 1:
        return tree

    def constrain(x: object) -> object:
        if not eqx.is_array(x) or (spec and (not x.shape or x.shape[0] % devices)):  # pyright: ignore
            return x
        return jax.lax.with_sharding_constraint(x, spec)

    return jax.tree.map(constrain, tree)
