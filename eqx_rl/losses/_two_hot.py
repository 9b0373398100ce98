"""Regression of an unbounded scalar as classification over a few atoms (two-hot encoding)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ..support._tree import default_float
from ..support._types import Number, Scalar

_SYMLOG_END = 10.0


def compress(value: ArrayLike, eps: Number = 1e-3) -> Array:
    """`sign(x) * (sqrt(|x| + 1) - 1) + eps * x` (Pohlen et al., 2018), elementwise."""
    x = jnp.asarray(value, default_float())
    return x / (jnp.sqrt(jnp.abs(x) + 1) + 1) + eps * x


def decompress(value: ArrayLike, eps: Number = 1e-3) -> Array:
    """The inverse of `compress`, in a form that subtracts nothing and so loses no digits."""
    y = jnp.asarray(value, default_float())
    slope = 1 + 2 * eps
    root = 2 * y / (slope + jnp.sqrt(slope**2 + 4 * eps * jnp.abs(y)))
    return root * (jnp.abs(root) + 2)


def two_hot(value: Number, atoms: ArrayLike) -> Float[Array, " atoms"]:
    """Encodes `value` as weights on the two nearest `atoms`, clipping it to their range.

    The atoms must be increasing and evenly spaced.
    """
    atoms = jnp.asarray(atoms, default_float())
    if jnp.shape(value) != () or atoms.ndim != 1 or len(atoms) < 2:
        raise ValueError(
            f"`two_hot` takes a scalar and at least 2 atoms, got shapes {jnp.shape(value)} and "
            f"{atoms.shape}. Map it over a batch with `jax.vmap`."
        )
    position = position_among(value, atoms)
    return jnp.maximum(1 - jnp.abs(position - jnp.arange(len(atoms), dtype=atoms.dtype)), 0)


def position_among(values: ArrayLike, atoms: Float[Array, " atoms"]) -> Array:
    """The fractional index of each value, clipped to the atoms' range."""
    last = len(atoms) - 1
    return jnp.clip((values - atoms[0]) * last / (atoms[-1] - atoms[0]), 0, last)


def _atoms(logits: Array, limit: Scalar) -> Array:
    return compress(limit) * jnp.linspace(-1, 1, len(logits), dtype=logits.dtype)


def from_two_hot(logits: Float[Array, " atoms"], limit: Scalar) -> Scalar:
    """Decodes `logits` into a number in `[-limit, limit]`."""
    return decompress(jnp.sum(jax.nn.softmax(logits) * _atoms(logits, limit)))


def two_hot_loss(logits: Float[Array, " atoms"], target: Scalar, limit: Scalar) -> Scalar:
    """The cross-entropy of `logits` against the two-hot encoding of `target`."""
    return -jnp.sum(two_hot(compress(target), _atoms(logits, limit)) * jax.nn.log_softmax(logits))


def _symlog_atoms(logits: Array) -> Array:
    return jnp.linspace(-_SYMLOG_END, _SYMLOG_END, len(logits), dtype=logits.dtype)


def symlog_loss(logits: Float[Array, " atoms"], target: Scalar) -> Scalar:
    """The cross-entropy of `logits` against the two-hot encoding of `sign(x) * log(1 + |x|)`.

    The atoms reach from -10 to 10, so targets up to 22,000 in size need no setting (Hafner et al.,
    2023).
    """
    compressed = jnp.sign(target) * jnp.log1p(jnp.abs(target))
    return -jnp.sum(two_hot(compressed, _symlog_atoms(logits)) * jax.nn.log_softmax(logits))


def from_symlog_logits(logits: Float[Array, " atoms"], largest: Number) -> Scalar:
    """The mean of the numbers that `symlog_loss` trained `logits` on, none larger than `largest`.

    It is taken after expanding the atoms, or an even chance of 100 would count as 9. Those far past
    `largest` are clipped, since any error in their probabilities would outweigh the rest.
    """
    atoms = _symlog_atoms(logits)
    limit = jnp.log1p(largest) + (atoms[1] - atoms[0])
    values = jnp.sign(atoms) * jnp.expm1(jnp.minimum(jnp.abs(atoms), limit))
    return jnp.sum(jax.nn.softmax(logits) * values)
