"""JAX's default random bits through a Threefry of our own, and draws that need little work.

`fused` and `split` give exactly the bits of `jax.random`. The hash is a primitive, which each back
end lowers in the form that suits it. As one equation it is also quick to trace and to batch, where
its rounds would be a hundred.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax import lax
from jax.interpreters import batching, mlir
from jaxtyping import Array, ArrayLike, UInt32

from ..support._types import Key, Tree
from ._kernels import unroll

_SHUFFLE_ROUNDS = 32  # Each halves the chance that an item has not yet moved.

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
_ZERO = np.uint32(0)
_FEW_KEYS = 4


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
    if as_keys and len(shape) == 1 and 0 < shape[0] <= _FEW_KEYS:
        each = [_elsewhere(key, first + i, shape=(), as_keys=True) for i in range(shape[0])]
        return jnp.stack(each, -2)
    a, b = _words(key, first, shape)
    return jnp.stack([a, b], -1) if as_keys else a ^ b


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


def _evaluate(*args: Tree, **params: Any) -> Array:
    with jax.disable_jit(False):  # A primitive can only be compiled.
        return _compiled(*args, **params)


_hash_p = jax.extend.core.Primitive("threefry")
_compiled = jax.jit(_hash_p.bind, static_argnames=("shape", "as_keys"))
_hash_p.def_impl(_evaluate)
_hash_p.def_abstract_eval(_result_type)
batching.primitive_batchers[_hash_p] = _batch
mlir.register_lowering(_hash_p, mlir.lower_fun(_elsewhere, multiple_results=False))
mlir.register_lowering(_hash_p, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")


def _random_bits(key: Array, width: int, shape: Sequence[int]) -> Array:
    if width < 64:
        return random_words(key, tuple(shape)).astype(f"uint{width}")
    high, low = jnp.unstack(derive_keys(key, tuple(shape)).astype(jnp.uint64), axis=-1)
    return (high << np.uint64(32)) | low


_FUSED = jax.extend.random.define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jr.key_data(jr.key(seed, impl="threefry2x32")),
    split=derive_keys,
    random_bits=_random_bits,
    fold_in=lambda key, data: derive_keys(key, (), jnp.asarray(data, jnp.uint32)),
    name="fused_threefry2x32",
    tag="ffry",
)


def as_key(key: Any) -> Key:
    """Validates a single PRNG key, typed or legacy uint32, and returns it as a typed key."""
    if isinstance(key, jax.Array | np.ndarray):
        if key.dtype == jnp.uint32 and key.shape[-1:] == (2,):
            key = jr.wrap_key_data(jnp.asarray(key))
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            if key.shape != ():
                raise ValueError(
                    f"`key` must be one key, got keys of shape {key.shape}. To build a population, "
                    "map the constructor over them with `eqx.filter_vmap`."
                )
            return jnp.asarray(key)
    raise TypeError(f"`key` must be a PRNG key such as `jax.random.key(0)`, got {key!r}.")


def _is_default(key: Key) -> bool:
    partitionable = getattr(jax.config, "jax_threefry_partitionable", True)
    return partitionable and jr.key_impl(key) == "threefry2x32"


def fused(key: Key) -> Key:
    """Converts `key` to the fused form. Never pass that to user code: `jr.poisson` refuses it."""
    key = as_key(key)
    if _is_default(key):
        return jr.wrap_key_data(jr.key_data(key), impl=_FUSED)
    return key


def unfused(key: Key) -> Key:
    """Undoes `fused`. Any other key is returned unchanged."""
    is_fused = jr.key_impl(key) == _FUSED
    if is_fused:
        return jr.wrap_key_data(jr.key_data(key), impl="threefry2x32")
    return key


def split(key: Key, num: int | tuple[int, ...] = 2) -> Array:
    """`jax.random.split`, with the same results. Inside a compiled loop it takes less time."""
    key = as_key(key)
    if not _is_default(key):
        return jr.split(key, num)
    shape = num if isinstance(num, tuple) else (num,)
    return jr.wrap_key_data(derive_keys(jr.key_data(key), shape), impl="threefry2x32")


def shuffled(key: Key, n: int) -> Array:
    """Permutes 0 to `n - 1` by swap-or-not (Hoang et al., 2012), which needs no sort.

    Each round pairs `i` with `pivot - i`, and swaps a pair on the toss of a coin that both compute.
    """

    def swap_or_not(order: Array, draws: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = draws
        partner = pivot - order + jnp.where(order > pivot, n, 0)
        coin = _scramble(jnp.maximum(order, partner).astype(jnp.uint32) ^ salt) >> np.uint32(31)
        return jnp.where(coin.astype(bool), partner, order), None

    pivot_key, salt_key = split(key)
    rounds = (_SHUFFLE_ROUNDS,)
    draws = random_index(pivot_key, n, rounds), jr.bits(fused(salt_key), rounds, jnp.uint32)
    return lax.scan(swap_or_not, jnp.arange(n, dtype=jnp.int32), draws, unroll=max(unroll(), 4))[0]


def _scramble(word: Array) -> Array:
    """Makes the top bits depend on all others, with the constants of MurmurHash3."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        word = (word ^ (word >> np.uint32(shift))) * np.uint32(factor)
    return word


def random_index(key: Key, n: ArrayLike, shape: tuple[int, ...] = ()) -> Array:
    """Uniform int32s from 0 to `n - 1` (0 if `n` is 0), for half the work of `jr.randint`.

    A random word at or above the largest multiple of `n` is replaced by a second word, to reduce
    modulo bias. No probability is then off by more than a fraction `n**2 / 2**64`.
    """
    is_default = _is_default(as_key(key))
    if is_default:
        words = jr.key_data(split(key, shape))
    else:
        words = jr.bits(key, (*shape, 2), jnp.uint32)
    n = jnp.maximum(n, 1).astype(jnp.uint32)
    word = jnp.where(words[..., 0] < np.uint32(2**32 - 1) // n * n, words[..., 0], words[..., 1])
    return (word % n).astype(jnp.int32)
