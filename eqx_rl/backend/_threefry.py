"""The Threefry hash as one primitive, which each back end lowers in the form that suits it.

As one equation it is also quick to trace and to batch, where its rounds would be a hundred.
"""

import functools
import math
import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import batching, mlir
from jaxtyping import Array, ArrayLike, UInt32

from ..support._eager import from_host, suits_host
from ..support._types import Tree
from ._kernels import fence

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
_ZERO = np.uint32(0)
_FEW_KEYS = 4
_MOST_SELECTED_KEYS = 128

# NumPy's operations by the names that `lax` has for them.
_NUMPY = types.SimpleNamespace(
    add=np.add,
    bitwise_or=np.bitwise_or,
    bitwise_xor=np.bitwise_xor,
    shift_left=np.left_shift,
    shift_right_logical=np.right_shift,
)


def derive_keys(
    key: UInt32[Array, "2"], shape: tuple[int, ...], first: ArrayLike = _ZERO
) -> UInt32[Array, "*shape 2"]:
    """The hashes of the counters from `first` on: the data of `jr.split`, or of `jr.fold_in`."""
    return _hash_p.bind(key, first, shape=shape, as_keys=True)


def random_words(key: UInt32[Array, "2"], shape: tuple[int, ...]) -> UInt32[Array, "*shape"]:
    """The exclusive or of the two words of each hash, as in `jr.bits`."""
    return _hash_p.bind(key, _ZERO, shape=shape, as_keys=False)


def _rounds(ops: Any, schedule: Sequence[Tree], counts: Tree) -> tuple[Tree, Tree]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011) of the counters `(0, counts)`.

    `schedule` holds the key's two words and their parity.
    """
    a = schedule[0]
    b = ops.add(counts, schedule[1])
    for block in range(1, 6):
        for bits in map(np.uint32, _ROTATIONS[(block - 1) % 2]):
            a = ops.add(a, b)
            rotated = ops.bitwise_or(ops.shift_left(b, bits), ops.shift_right_logical(b, 32 - bits))
            b = ops.bitwise_xor(a, rotated)
        a = ops.add(a, schedule[block % 3])
        b = ops.add(ops.add(b, schedule[(block + 1) % 3]), np.uint32(block))
    return a, b


def _words(key: Array, first: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The two words of the hash of each counter from `first` on."""
    full = (*first.shape, *shape)
    axes = range(first.ndim)
    low, high = (lax.index_in_dim(key, i, first.ndim, keepdims=False) for i in range(2))
    schedule = [lax.broadcast_in_dim(x, full, axes) for x in (low, high, low ^ high ^ _PARITY)]
    counts = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    counts = lax.broadcast(counts, first.shape) + lax.broadcast_in_dim(first, full, axes)
    return _rounds(lax, schedule, counts)


def _on_cpu(key: Array, first: Array, *, shape: tuple[int, ...], as_keys: bool) -> Array:
    """One kernel for each hash. JAX's own form is a loop of several, which small draws feel."""
    a, b = _words(key, first, shape)
    if not as_keys:
        # Otherwise each reader of the draw repeats the hash, and compiles it: in SAC, 20 of them.
        return fence(a ^ b)
    if a.size > _MOST_SELECTED_KEYS:
        # Without a barrier, JAX 0.11 fuses a chain of hashes into a kernel that never compiles.
        return lax.optimization_barrier(jnp.stack([a, b], -1))
    # A stack has a copy of the rounds for each word. This has one, and compiles in half the time.
    is_low = lax.broadcasted_iota(np.int32, (*a.shape, 2), a.ndim) == 0
    return fence(jnp.where(is_low, a[..., None], b[..., None]))


def _elsewhere(key: Array, first: Array, *, shape: tuple[int, ...], as_keys: bool) -> Array:
    """A few keys are hashed one by one, so that a chain of splits can fuse into one kernel."""
    if as_keys and len(shape) == 1 and 0 < shape[0] <= _FEW_KEYS:
        each = [_elsewhere(key, first + i, shape=(), as_keys=True) for i in range(shape[0])]
        return jnp.stack(each, -2)
    a, b = _words(key, first, shape)
    return jnp.stack([a, b], -1) if as_keys else a ^ b


def _on_host(
    key: np.ndarray, first: np.ndarray, *, shape: tuple[int, ...], as_keys: bool
) -> np.ndarray:
    low, high = np.split(key, 2, -1)
    counts = first[..., None] + np.arange(math.prod(shape), dtype=np.uint32)
    a, b = _rounds(_NUMPY, [low, high, low ^ high ^ _PARITY], counts)
    if as_keys:
        return np.stack([a, b], -1).reshape(*first.shape, *shape, 2)
    return (a ^ b).reshape(first.shape + shape)


def _evaluate(key: Tree, first: Tree, *, shape: tuple[int, ...], as_keys: bool) -> Array:
    """Outside `jit`. Compiling the hash for each shape would be a third of building a run."""
    if suits_host(np.size(first) * math.prod(shape), key, first):
        key, first = map(np.asarray, jax.device_get((key, first)))
        return from_host(_on_host(key, first, shape=shape, as_keys=as_keys))
    with jax.disable_jit(False):  # A primitive can only be compiled.
        return _compiled(key, first, shape=shape, as_keys=as_keys)


def _like_result(key: Array, first: Array, *, shape: tuple[int, ...], as_keys: bool) -> Array:
    """Its type tells the result's, with whatever JAX tracks of sharding."""
    full = (*first.shape, *shape, *(2,) * as_keys)
    return lax.broadcast_in_dim(key[..., 0] ^ first, full, range(first.ndim))


@functools.lru_cache(1024)
def _result_type(*types: Tree, **params: Any) -> Tree:
    return jax.make_jaxpr(functools.partial(_like_result, **params))(*types).out_avals[0]


def _batch(args: Sequence[Tree], axes: Sequence[int | None], **params: object) -> tuple[Array, int]:
    key, first = jax.vmap(lambda key, first: (key, first), tuple(axes))(*args)
    return _hash_p.bind(key, first, **params), 0


_hash_p = jax.extend.core.Primitive("threefry")
_compiled = jax.jit(_hash_p.bind, static_argnames=("shape", "as_keys"))
_hash_p.def_impl(_evaluate)
_hash_p.def_abstract_eval(_result_type)
batching.primitive_batchers[_hash_p] = _batch
mlir.register_lowering(_hash_p, mlir.lower_fun(_elsewhere, multiple_results=False))
mlir.register_lowering(_hash_p, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
