"""JAX's default hash as a primitive, which each back end lowers in the form that suits it.

As one equation it is also quick to trace and to batch, where its rounds would be a hundred.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import batching, mlir
from jaxtyping import Array, ArrayLike, UInt32

from ..support._types import Tree

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
_ZERO = np.uint32(0)
_FEW = 4


def derive_keys(
    key: UInt32[Array, "2"], shape: tuple[int, ...], first: ArrayLike = _ZERO
) -> UInt32[Array, "*shape 2"]:
    """The hashes of the counters from `first` on: the data of `jr.split`, or of `jr.fold_in`."""
    return _hash_p.bind(key, first, shape=shape, as_keys=True)


def random_words(key: UInt32[Array, "2"], shape: tuple[int, ...]) -> UInt32[Array, "*shape"]:
    """The exclusive or of the two words of each hash, as in `jr.bits`."""
    return _hash_p.bind(key, _ZERO, shape=shape, as_keys=False)


def _words(key: Array, first: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011) of the counters `(0, first + i)`."""
    full = (*first.shape, *shape)
    axes = range(first.ndim)
    low, high = (lax.index_in_dim(key, i, first.ndim, keepdims=False) for i in range(2))
    words = [lax.broadcast_in_dim(x, full, axes) for x in (low, high, low ^ high ^ _PARITY)]
    counts = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    counts = lax.broadcast(counts, first.shape) + lax.broadcast_in_dim(first, full, axes)
    a = words[0]
    b = lax.add(counts, words[1])
    for block in range(1, 6):
        for bits in map(np.uint32, _ROTATIONS[(block - 1) % 2]):
            a = lax.add(a, b)
            rotated = lax.bitwise_or(lax.shift_left(b, bits), lax.shift_right_logical(b, 32 - bits))
            b = lax.bitwise_xor(a, rotated)
        a = lax.add(a, words[block % 3])
        b = lax.add(lax.add(b, words[(block + 1) % 3]), np.uint32(block))
    return a, b


def _on_cpu(key: Array, first: Array, *, shape: tuple[int, ...], as_keys: bool) -> Array:
    """One kernel for each hash. JAX's own form is a loop of several, which small draws feel."""
    a, b = _words(key, first, shape)
    # Without the barrier, JAX 0.11 fuses a chain of hashes into a kernel that never ends compiling.
    if as_keys:
        return lax.optimization_barrier(jnp.stack([a, b], -1))
    return a ^ b


def _elsewhere(key: Array, first: Array, *, shape: tuple[int, ...], as_keys: bool) -> Array:
    """A few keys are hashed one by one, so that a chain of splits can fuse into one kernel."""
    if as_keys and len(shape) == 1 and 0 < shape[0] <= _FEW:
        each = [_elsewhere(key, first + i, shape=(), as_keys=True) for i in range(shape[0])]
        return jnp.stack(each, -2)
    a, b = _words(key, first, shape)
    return jnp.stack([a, b], -1) if as_keys else a ^ b


def _like_result(key: Array, first: Array, *, shape: tuple[int, ...], as_keys: bool) -> Array:
    """Its type tells the result's, with whatever JAX tracks of sharding."""
    full = (*first.shape, *shape, *(2,) * as_keys)
    return lax.broadcast_in_dim(key[..., 0] ^ first, full, range(first.ndim))


@functools.lru_cache(1024)
def _result_type(*types: Tree, **params: Tree) -> Tree:
    return jax.make_jaxpr(functools.partial(_like_result, **params))(*types).out_avals[0]


def _batch(args: Sequence[Tree], axes: Sequence[int | None], **params: object) -> tuple[Array, int]:
    key, first = jax.vmap(lambda key, first: (key, first), tuple(axes))(*args)
    return _hash_p.bind(key, first, **params), 0


def _evaluate(*args: Tree, **params: Tree) -> Array:
    with jax.disable_jit(False):  # A primitive can only be compiled.
        return _compiled(*args, **params)


_hash_p = jax.extend.core.Primitive("threefry")
_compiled = jax.jit(_hash_p.bind, static_argnames=("shape", "as_keys"))
_hash_p.def_impl(_evaluate)
_hash_p.def_abstract_eval(_result_type)
batching.primitive_batchers[_hash_p] = _batch
mlir.register_lowering(_hash_p, mlir.lower_fun(_elsewhere, multiple_results=False))
mlir.register_lowering(_hash_p, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
