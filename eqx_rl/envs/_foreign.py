"""Helpers shared by the adapters for gymnax and brax."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from ..core._arguments import to_jax_dtype
from ..core._random import fused
from ..core._types import Key, Tree

Options = tuple[tuple[str, object], ...]  # A constructor's keyword arguments, in hashable form.


@contextlib.contextmanager
def lenient() -> Iterator[None]:
    """Allows implicit promotion, which other libraries rely on and the caller may have disabled."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def key_for(env: object, key: Key) -> Key:
    """Returns the faster, fused key for built-in environments only: a user's may reject it."""
    return fused(key) if type(env).__module__.startswith(("gymnax.", "brax.")) else key


def freeze(option: object) -> object:
    """Makes a constructor's argument hashable, by turning lists and arrays into tuples."""
    if isinstance(option, np.ndarray | np.generic):
        option = option.tolist()
    return tuple(map(freeze, option)) if isinstance(option, list | tuple) else option


def suggest(name: str, known: Iterable[str]) -> str:
    stems = {option: option.lower().split("-")[0] for option in known}
    near = difflib.get_close_matches(name.lower().split("-")[0], set(stems.values()))
    matches = [repr(option) for stem in near for option in stems if stems[option] == stem]
    return f"Did you mean {' or '.join(matches)}?" if matches else f"Choose from {sorted(stems)}."


def as_array(value: Tree, name: str) -> jax.Array:
    """Converts a parameter to an array. Raises if it would overflow JAX's 32 bits."""
    is_plain = not any(isinstance(x, jax.Array) for x in jax.tree.leaves(value))
    if is_plain and np.asarray(value).dtype.kind in "iuf":
        to_jax_dtype(value, f"`{name}`")
    return jnp.asarray(value)


def no_effect(cause: str) -> ValueError:
    return ValueError(
        f"{cause} Setting it would have no effect: leave it out. To open a file that was saved "
        "with it, pass `check_params=False`."
    )


def check_one_env(scalar_leaf: ArrayLike) -> None:
    if shape := jnp.shape(scalar_leaf):
        raise ValueError(
            f"This is a population of environments, of shape {shape}. Give `evaluate` "
            "`env_per_member=True`, map the call with `eqx.filter_vmap`, or use `rl.member`."
        )
