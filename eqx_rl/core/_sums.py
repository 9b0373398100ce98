"""Compensated summation, which stays accurate in float32 for any number of terms."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float


def compensated_add(
    total: Float[Array, "*shape"], error: Float[Array, "*shape"], term: ArrayLike
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    """Adds `term` to the sum `total + error`, and gives the new pair (Kahan, 1965).

    A plain float32 sum of like terms drifts after 10**5 of them, and stops growing after 2**24.
    Here `error` keeps what each addition rounded away, and hands it to the next.
    """
    term = error + term
    new = total + term
    absorbed = new - total
    error = (total - (new - absorbed)) + (term - absorbed)
    return new, jnp.where(jnp.isfinite(new), error, 0)
