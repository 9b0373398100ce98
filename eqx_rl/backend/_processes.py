"""Working as one of several processes under `jax.distributed`.

Everything here is collective: all processes must call it, in the same order. In a single process it
costs nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from ..support._tracing import is_traced
from ..support._tree import is_key, to_one_device
from ..support._types import Leaf, Tree


def is_single_process() -> bool:
    return jax.process_count() == 1


def is_main_process() -> bool:
    """Whether this is the process that writes files and shows progress."""
    return jax.process_index() == 0


def is_global(array: object) -> bool:
    """Whether part of `array` is in another process."""
    return isinstance(array, jax.Array) and not is_traced(array) and not array.is_fully_addressable


@functools.cache
def _replicate(sharding: NamedSharding) -> Callable[[Array], Array]:
    return jax.jit(lambda x: x, out_shardings=sharding.update(spec=PartitionSpec()))


def to_host(array: Leaf) -> np.ndarray:
    """Gathers `array` from all devices and processes into NumPy. Keys become their raw data."""
    if is_key(array):
        array = jr.key_data(array)
    if is_global(array):
        array = _replicate(array.sharding)(array).addressable_data(0)
    return np.asarray(array)


def tree_to_host(tree: Tree) -> Tree:
    """`to_host` on every leaf, with the transfers from an accelerator overlapping."""
    if is_single_process():
        return jax.device_get(tree)
    return jax.tree.map(to_host, tree)


def to_local(array: Leaf) -> Leaf:
    """Gathers `array` onto one device of this process."""
    if not is_global(array):
        return to_one_device(array)
    local = jnp.array(to_host(array))
    if is_key(array):
        return jr.wrap_key_data(local, impl=jr.key_impl(array))
    return local


def all_gather(*numbers: float | int) -> np.ndarray:
    """Gathers `numbers` from every process, as float64 `[processes, numbers]`."""
    own = np.array(numbers, np.float64)
    if is_single_process():
        return own[None]
    # Each number is sent as two uint32s, since JAX would round a float64 to 32 bits.
    return np.asarray(multihost_utils.process_allgather(own.view(np.uint32))).view(np.float64)


def any_process(condition: bool) -> bool:
    return bool(all_gather(condition).any())


@contextlib.contextmanager
def raise_in_all(what: str) -> Iterator[None]:
    """Raises in every process if the block raises in any, so that none is left waiting."""
    try:
        yield
    except Exception:
        all_gather(True)
        raise
    if failed := np.flatnonzero(all_gather(False)).tolist():
        raise RuntimeError(f"{what} failed in process {failed[0]}, whose error gives the cause.")
