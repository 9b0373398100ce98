"""JAX's default random bits through a Threefry of our own, and draws that need little work.

`fused` and `split` give exactly the bits of `jax.random`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from ..support._eager import from_host, suits_host
from ..support._tree import default_float
from ..support._types import Key, Tree
from ._kernels import unroll
from ._threefry import derive_keys, random_words

_SHUFFLE_ROUNDS = 32  # Each halves the chance that an item has not yet moved.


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


def uniform_weights(key: Key, shape: tuple[int, ...], bound: float) -> Array:
    """`jr.uniform` from `-bound` to `bound`. Outside `jit`, it compiles nothing for each shape."""
    key = as_key(key)
    is_usual = _is_default(key) and default_float() == np.float32
    if not is_usual:
        return jr.uniform(fused(key), shape, default_float(), -bound, bound)
    words = random_words(jr.key_data(key), shape)
    if suits_host(words.size, words):
        return from_host(np.asarray(_centred(jax.device_get(words), np.float32(bound))))
    return jax.jit(_centred)(words, np.float32(bound))


def _centred(words: Tree, bound: Tree) -> Tree:
    """Only the last product rounds, as in XLA's fused multiply-add, so that NumPy agrees."""
    fraction = (words >> np.uint32(9)).astype(np.float32) * np.float32(2**-22)
    return (fraction - np.float32(1)) * bound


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
