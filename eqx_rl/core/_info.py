"""The numbers that an environment reports beside its reward, such as success."""

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..support._tree import as_arrays, default_float, describe, replace
from ..support._types import T, Tree
from ._data import Step, Transition

Info: TypeAlias = dict[str, Array]
_SAME_KEYS = (
    "`info` must have the same keys at every step: give each a value always, such as "
    "`jnp.where(done, success, 0)`."
)


def named_values(info: Mapping[Tree, Tree], prefix: str = "") -> Iterator[tuple[str, Tree]]:
    """The entries of nested dicts, with their keys joined by dots."""
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from named_values(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def is_number(value: Any, agents: tuple[int, ...] = ()) -> bool:
    """Whether `value` is a real scalar, or one for each agent."""
    if not eqx.is_array_like(value) or jnp.shape(value) not in ((), agents):
        return False
    kinds = jnp.floating, jnp.integer, jnp.bool_
    return any(jnp.issubdtype(getattr(value, "dtype", type(value)), kind) for kind in kinds)


def checked_info(step: Tree, agents: tuple[int, ...]) -> Info | None:
    """A step's info as a flat dict of arrays with the shape of its reward; `None` if empty."""
    info = step.info if isinstance(step, Step) else None
    if info is None:
        return None
    if not isinstance(info, Mapping):
        raise TypeError(
            f'`info` must be a dict of numbers, such as `{{"success": x}}`, got {describe(info)}.'
        )
    flat = {}
    for name, value in named_values(info):
        if not is_number(value, agents):
            raise ValueError(
                f"`info[{name!r}]` must be one number{', or one for each agent' * bool(agents)}, "
                f"got {describe(value)}. Give each entry of an array a key of its own."
            )
        if name in flat:
            raise ValueError(f"Two entries of `info` are both named {name!r}: rename one.")
        flat[name] = jnp.broadcast_to(as_arrays(value), agents)
    return flat or None


def check_same_keys(before: Tree, after: Tree) -> None:
    if (old := sorted(before or ())) != (new := sorted(after or ())):
        raise ValueError(f"The keys of `info` changed from {old} to {new}. {_SAME_KEYS}")


@contextlib.contextmanager
def explaining_changed_keys() -> Iterator[None]:
    """Adds to the error that JAX raises if the branches of a `cond` give different dicts."""
    try:
        yield
    except (TypeError, ValueError) as error:
        note = f"If that is about the `info` of a `Step`: {_SAME_KEYS}"
        is_about_keys = re.search(r"\.info\b|dict", str(error)) and "structure" in str(error)
        if is_about_keys and note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        raise


@contextlib.contextmanager
def explaining_unread_info() -> Iterator[None]:
    """Adds to the error of a part that reads an entry of `info` which was not kept for it."""
    try:
        yield
    except (KeyError, TypeError) as error:
        if isinstance(error, KeyError) or "'NoneType' object is not subscriptable" in str(error):
            error.add_note(
                "If that reads a step's `info`: name the entry in an attribute of the term, the "
                'wrapper or the agent, as in `reads_info = ("cost",)`.'
            )
        raise


def info_read_by(tree: Tree) -> list[str]:
    """The entries of `info` that any part of `tree` names in an attribute `reads_info`."""
    names = set()

    def visit(node: object) -> bool:
        wanted = getattr(node, "reads_info", ())
        names.update([wanted] if isinstance(wanted, str) else wanted)
        return False

    jax.tree.leaves(tree, is_leaf=visit)
    return sorted(names)


def check_has_info(names: Iterable[str], available: Collection[str]) -> None:
    for name in names:
        if name not in available:
            raise ValueError(
                f"`info[{name!r}]` is needed, but the numbers in the environment's info are "
                f"{sorted(available)}. Correct the name, or give that entry at every step."
            )


def with_info_only(items: T, names: Collection[str]) -> T:
    """`items` without the other entries of their `info`, if they are `Transition`s."""
    if not isinstance(items, Transition) or items.info is None:
        return items
    kept = {name: x for name, x in items.info.items() if name in names}
    return replace(items, info=kept or None)


def ended_sums(transitions: Transition) -> Info:
    """Each entry's sum over the steps `[steps, envs]` that end an episode; a team's mean."""
    done = transitions.terminated | transitions.truncated

    def total(values: Array) -> Array:
        means = values.astype(default_float()).reshape(*done.shape, -1).mean(-1)
        return jnp.where(done, means, 0).sum()

    return jax.tree.map(total, transitions.info or {})
