"""Loading an array, or some of its rows, from a file to the host or to devices."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..backend._processes import is_global, to_host
from ..support._arguments import INT32_MAX
from ..support._tracing import is_traced
from ..support._tree import is_key
from ..support._types import Leaf
from ._tensors import Reader, Tensor

_PIECE = 2**24  # The bytes of a large array that are on the host at once.


@final
@dataclasses.dataclass(frozen=True)
class StoredArray:
    """A lazy view of a stored tensor: the items from `start` on, in the given `shape`."""

    reader: Reader
    name: str
    tensor: Tensor
    start: int
    shape: tuple[int, ...]

    def rows(self, rows: slice) -> "StoredArray":
        first, last, _ = rows.indices(self.shape[0])
        rest = self.shape[1:]
        start = self.start + first * math.prod(rest)
        return dataclasses.replace(self, start=start, shape=(last - first, *rest))

    def row(self, i: int) -> "StoredArray":
        return dataclasses.replace(self.rows(slice(i, i + 1)), shape=self.shape[1:])

    def _read(self, offset: int, count: int) -> np.ndarray:
        first = self.start + offset
        return self.reader.read(self.name, self.tensor, first, first + count)

    def chunks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields `(offset, chunk)`. The last overlaps the one before, so all have one size."""
        size = math.prod(self.shape)
        count = min(_PIECE // self.tensor.dtype.itemsize, size)
        for offset in range(0, size, count) if size else [0]:
            offset = min(offset, size - count)
            yield offset, self._read(offset, count)

    def to_numpy(self) -> np.ndarray:
        return self._read(0, math.prod(self.shape)).reshape(self.shape)

    def to_device(self, device: object = None) -> Array:
        """Loads into memory that JAX owns: an array that aliases NumPy's cannot be donated."""
        size = math.prod(self.shape)
        if size * self.tensor.dtype.itemsize <= _PIECE or size > INT32_MAX:
            borrowed = jax.device_put(self.to_numpy(), device)
            return jax.device_put(borrowed, device, may_alias=False).block_until_ready()
        array = jnp.empty(self.shape, self.tensor.dtype, device=device)
        for offset, piece in self.chunks():
            array = _insert(array.block_until_ready(), piece, np.int32(offset))
        return array.block_until_ready()


@jax.jit(donate_argnums=0)
def _insert(array: Array, piece: Array, offset: Array) -> Array:
    return jax.lax.dynamic_update_slice(array.reshape(-1), piece, (offset,)).reshape(array.shape)


def is_sharded(like: Leaf) -> bool:
    if is_traced(like):
        sharding = None
    else:
        sharding = getattr(like, "sharding", None)
    return sharding is not None and sharding.num_devices > 1 and like.ndim > 0


def shard_like(like: Leaf, read: Callable[[slice, object], Array]) -> Array:
    """Builds an array sharded as `like`. Each process calls `read(rows, device)` for its shards."""
    shards = []
    for device, index in like.sharding.addressable_devices_indices_map(like.shape).items():
        rows = jax.device_put(read(index[0], device), device)
        is_whole = rows.shape == like.sharding.shard_shape(like.shape)
        shards.append(rows if is_whole else rows[(slice(None), *index[1:])])
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)


def pieces(array: Leaf) -> list[np.ndarray]:
    """Returns `array` as consecutive blocks of rows. On a CPU these are views of its shards."""
    if isinstance(array, jax.Array) and not is_key(array) and not is_global(array) and array.ndim:
        shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
        if all(shard.shape[1:] == array.shape[1:] for shard in shards.values()):
            return [np.asarray(shards[start]) for start in sorted(shards)]
    return [to_host(array)]
