"""Working as one of several processes under `jax.distributed`.

Everything here is collective: all processes must call it, in the same order. In a lone process it
costs nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec

from ._tracing import is_traced
from ._tree import is_key, to_one_device
from ._types import Tree


def is_single_process() -> bool:
    return jax.process_count() == 1


def is_main_process() -> bool:
    """Whether this is the process that writes files and shows progress."""
    return jax.process_index() == 0


def is_global(array: Any) -> bool:
    """Whether part of `array` is in another process."""
    return isinstance(array, jax.Array) and not is_traced(array) and not array.is_fully_addressable


@functools.cache
def _replicate(sharding: Any) -> Callable[[Any], Any]:
    return jax.jit(lambda x: x, out_shardings=sharding.update(spec=PartitionSpec()))


def to_host(array: Any) -> np.ndarray:
    """All of `array` in NumPy, wherever its parts are. Keys give their data."""
    if is_key(array):
        array = jr.key_data(array)
    if is_global(array):
        array = _replicate(array.sharding)(array).addressable_data(0)
    return np.asarray(array)


def tree_to_host(tree: Tree) -> Tree:
    """`to_host` on every leaf, with the transfers from an accelerator overlapping."""
    return jax.device_get(tree) if is_single_process() else jax.tree.map(to_host, tree)


def to_local(array: Any) -> Any:
    """All of `array` on one device of this process."""
    if not is_global(array):
        return to_one_device(array)
    local = jnp.array(to_host(array))
    return jr.wrap_key_data(local, impl=jr.key_impl(array)) if is_key(array) else local


def all_gather(*numbers: float | int) -> np.ndarray:
    """What every process gave, as float64 `[processes, numbers]`."""
    own = np.array(numbers, np.float64)
    if is_single_process():
        return own[None]
    # As pairs of words, since JAX would round 64-bit numbers.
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
