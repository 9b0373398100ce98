"""Helpers shared by the adapters for other libraries' JAX environments."""

import contextlib
import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import ArrayLike

from ..backend._random import as_key, fused
from ..core._images import SMALLEST_SIDE
from ..core._info import Info, is_number, named_values
from ..core._spaces import Box
from ..support._code import is_from
from ..support._extras import lenient
from ..support._tracing import concrete_values
from ..support._tree import as_arrays, conform, default_float, is_key, to_jax_dtype
from ..support._types import Key, Tree

Options = tuple[tuple[str, object], ...]  # A constructor's keyword arguments, in hashable form.


def key_for(env: object, key: Key) -> Key:
    """Returns the faster, fused key for built-in environments only: a user's may reject it."""
    if is_from(type(env), "gymnax", "brax"):
        return fused(key)
    return key


def as_raw_key(key: Key) -> Key:
    """The same key as integers, for a suite that keeps it in its state: no space holds a key."""
    key = as_key(key)
    is_default = jr.key_impl(key) == jax.config.jax_default_prng_impl  # pyright: ignore
    return jr.key_data(key) if is_default else key


def freeze(option: object) -> object:
    """Makes a constructor's argument hashable, by turning lists and arrays into tuples."""
    if isinstance(option, np.ndarray | np.generic):
        option = option.tolist()
    if isinstance(option, list | tuple):
        return tuple(map(freeze, option))
    return option


def as_options(options: Mapping[str, object] | None, task: object) -> Options:
    """A constructor's arguments as a static field. They go with a name, not with an instance."""
    frozen = tuple((name, freeze(x)) for name, x in sorted((options or {}).items()))
    if frozen and not isinstance(task, str):
        names = [name for name, _ in frozen]
        raise ValueError(f"{names} go with a name: pass them to your own constructor.")
    for name, value in frozen:
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"The option `{name}` is not hashable. Build the suite's environment yourself, and "
                "pass that in place of the name; for navix, register it under a name."
            ) from None
    return frozen


@contextlib.contextmanager
def constructing(task: str, options: Options) -> Iterator[None]:
    """Builds a suite's object outside any trace, and names the options if it refuses them."""
    try:
        with jax.core.eval_context(), lenient():
            yield
    except (TypeError, KeyError) as error:
        names = [name for name, _ in options]
        raise TypeError(f"{task} cannot be built with the options {names}: {error}") from error


def numbers_in(
    info: object, agents: tuple[int, ...] = (), leaving: Collection[str] = ()
) -> Info | None:
    """The entries of a suite's info that are one number, or one for each agent."""
    entries = named_values(info) if isinstance(info, Mapping) else ()
    kept = {name: x for name, x in entries if name not in leaving and is_number(x, agents)}
    return {name: jnp.asarray(x) for name, x in kept.items()} or None


def as_features(obs: Tree) -> Tree:
    """Integers as floats: they are counts and coordinates, which `Normalized` should scale."""
    return jax.tree.map(
        lambda x: x if x.dtype == bool else x.astype(default_float()),
        jax.tree.map(jnp.asarray, obs),
    )


def unbounded_box(like: Tree, layout: str | None = None) -> Box:
    low = False if like.dtype == bool else -np.inf
    return Box(low, np.inf, like.shape, like.dtype, layout=layout)


def channels_last(shape: tuple[int, ...]) -> str | None:
    """The layout of an observation of a suite whose only images are `[height, width, channels]`."""
    if len(shape) == 3 and min(shape[:2]) >= SMALLEST_SIDE:
        return "HWC"
    return "flat" if len(shape) > 1 else None


def with_dtypes_of(old: Tree, new: Tree) -> Tree:
    """A compiled loop needs a state whose dtypes never change."""
    return jax.tree.map(
        lambda old, new: new if is_key(old) else jnp.asarray(new, old.dtype), old, new
    )


def suggest(name: str, known: Iterable[str]) -> str:
    stems = {option: option.lower().split("-")[0] for option in known}
    wanted = name.lower().split("-")[0]
    if len(set(stems.values())) == 1:  # The names begin with their suite's, which tells none apart.
        stems = {option: option.lower() for option in stems}
        wanted = name.lower()
    near = difflib.get_close_matches(wanted, set(stems.values()))
    matches = [repr(option) for stem in near for option in stems if stems[option] == stem]
    if matches:
        return f"Did you mean {' or '.join(matches)}?"
    return f"Choose from {sorted(stems)}."


def as_array(value: Any, name: str) -> jax.Array:
    """Converts a parameter to an array. Raises if it would overflow JAX's 32 bits."""
    is_plain = not any(isinstance(x, jax.Array) for x in jax.tree.leaves(value))
    if is_plain and np.asarray(value).dtype.kind in "iuf":
        to_jax_dtype(value, f"`{name}`")
    return jnp.asarray(value)


def as_param(value: Any, default: jax.Array, name: str) -> jax.Array:
    """A user's `params[name]`, with the shape and the dtype of its `default`."""
    value = as_arrays(as_array(value, f"params[{name!r}]"))
    known = concrete_values(value)
    if known.size and np.array_equal(known.astype(default.dtype), known):  # Such as 1e3 steps.
        value = value.astype(default.dtype)
    return conform(value, default, f"params[{name!r}]")


def check_time_limit(limit: jax.Array, name: str) -> None:
    known = concrete_values(limit)
    if (known < 1).any():
        raise ValueError(f"`{name}` must be at least 1, got {known.min()}.")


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
