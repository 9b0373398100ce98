"""What the adapters of other JAX libraries have in common."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core._arguments import canonical
from ..core._random import fused
from ..core._types import Key


@contextlib.contextmanager
def lenient() -> Iterator[None]:
    """Those libraries rely on implicit promotion, which the caller may have switched off."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def key_for(env: Any, key: Key) -> Key:
    """The libraries' own environments take the faster form of a key; a user's might not."""
    return fused(key) if type(env).__module__.startswith(("gymnax.", "brax.")) else key


def freeze(option: Any) -> Any:
    """A constructor's argument in a form that can be hashed."""
    if isinstance(option, np.ndarray | np.generic):
        option = option.tolist()
    return tuple(map(freeze, option)) if isinstance(option, list | tuple) else option


def suggest(name: str, known: Iterable[str]) -> str:
    stems = {option: option.lower().split("-")[0] for option in known}
    near = difflib.get_close_matches(name.lower().split("-")[0], set(stems.values()))
    matches = [repr(option) for stem in near for option in stems if stems[option] == stem]
    return f"Did you mean {' or '.join(matches)}?" if matches else f"Choose from {sorted(stems)}."


def as_array(value: Any, name: str) -> jax.Array:
    """A parameter as it was given, unless JAX's 32 bits would change it."""
    is_plain = not any(isinstance(x, jax.Array) for x in jax.tree.leaves(value))
    if is_plain and np.asarray(value).dtype.kind in "iuf":
        canonical(value, f"`{name}`")
    return jnp.asarray(value)


def without_effect(cause: str) -> ValueError:
    return ValueError(
        f"{cause} Setting it would have no effect: leave it out. To open a file that was saved "
        "with it, pass `check_params=False`."
    )


def check_one_env(scalar_leaf: Any) -> None:
    if shape := jnp.shape(scalar_leaf):
        raise ValueError(
            f"This is a population of environments, of shape {shape}. Give `evaluate` "
            "`env_per_member=True`, map the call with `eqx.filter_vmap`, or use `rl.member`."
        )
