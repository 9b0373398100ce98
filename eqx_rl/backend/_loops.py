"""Compiled loops that carry modules, and that a population can skip."""

import contextlib
import functools
from collections.abc import Callable

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, ArrayLike, Bool

from ..support._arguments import as_count
from ..support._types import Count, Key, T, Tree
from ._kernels import join, on_cpu
from ._random import split

_IS_BRANCHLESS = jax.make_user_context(False)
_IS_OUTERMOST = jax.make_user_context(False)


def outermost() -> contextlib.AbstractContextManager[None]:
    """Marks the tracing of a program of ours that nothing differentiates as a whole."""
    return _IS_OUTERMOST(True)


def in_own_call(f: Callable[[], T]) -> T:
    """`f()`, which in our programs on a CPU stays a call that XLA does not inline.

    XLA hands a part of its ready kernels to another thread whenever there are more than a few, and
    for a small step that takes longer than they do. Inside a call it sees only that call's. Nor
    does it then repeat the work of `f` in each reader. A lone PPO on 4 Pendulums gains a quarter,
    and compiling a tenth. `f` should return no large array that it could have updated in place.
    """
    if not (_IS_OUTERMOST.value and on_cpu()):
        return f()
    static = []

    def arrays_of_result() -> Tree:
        with set_xla_metadata(inlineable="true"):  # Calls inside would inherit the other mark.
            arrays, rest = eqx.partition(f(), eqx.is_array)
        static.append(rest)
        return arrays

    with set_xla_metadata(inlineable="false"):
        arrays = jax.jit(arrays_of_result)()
    return eqx.combine(arrays, static[0])


def _carry_arrays(carry: Tree, static: Tree) -> Tree:
    """Returns the arrays of a loop's new carry. Raises if the rest differs from `static`."""
    arrays, new_static = eqx.partition(carry, eqx.is_array)
    if not eqx.tree_equal(static, new_static):
        raise TypeError(
            "A step of a compiled loop changed the structure of what it carries, or a leaf that is "
            "not an array. Return the structure that came in, and start with `jnp.asarray(x)` for "
            "a number that changes."
        )
    return arrays


def loop(count: ArrayLike, f: Callable[[T], T], carry: T) -> T:
    """Applies `f` to `carry` `count` times, where `count` may be traced."""
    arrays, static = eqx.partition(carry, eqx.is_array)

    def body(_: Array, arrays: Tree) -> Tree:
        return _carry_arrays(f(eqx.combine(arrays, static)), static)

    return eqx.combine(lax.fori_loop(0, count, body, arrays), static)


def bounded_loop(count: ArrayLike, most: int, f: Callable[[T], T], carry: T) -> T:
    """`loop` for a `count` of at most `most`, through which gradients can go backwards.

    They cannot through a loop of unknown length, so they take a scan of `cond`s in its place.
    """
    if _IS_OUTERMOST.value:
        return loop(count, f, carry)
    arrays, static = eqx.partition(carry, eqx.is_array)

    def turn(arrays: Tree) -> Tree:
        return _carry_arrays(f(eqx.combine(arrays, static)), static)

    traced = jax.make_jaxpr(turn)(arrays)
    leaves, structure = jax.tree.flatten(arrays)

    def flat_turn(constants: Tree, leaves: Tree) -> Tree:
        return jax.core.eval_jaxpr(traced.jaxpr, constants, *leaves)

    def by_loop(count: Array, constants: Tree, leaves: Tree) -> Tree:
        return lax.fori_loop(0, count, lambda _, x: flat_turn(constants, x), leaves)

    def by_scan(count: Array, constants: Tree, leaves: Tree) -> Tree:
        def turn_if_due(leaves: Tree, i: Array) -> tuple[Tree, None]:
            return lax.cond(i < count, functools.partial(flat_turn, constants), list, leaves), None

        return lax.scan(turn_if_due, leaves, jnp.arange(most, dtype=count.dtype))[0]

    either = jax.custom_jvp(by_loop)
    either.defjvp(lambda primals, tangents: _sparse_jvp(by_scan, primals, tangents), True)
    leaves = either(jnp.asarray(count), list(traced.consts), leaves)
    return eqx.combine(structure.unflatten(leaves), static)


def _sparse_jvp(f: Callable[..., list[Array]], primals: Tree, tangents: Tree) -> Tree:
    """`jax.jvp` by only those inputs whose tangents are not symbolic zeros."""
    inputs, structure = jax.tree.flatten(primals)
    changes = structure.flatten_up_to(tangents)
    moved = {i: x for i, x in enumerate(changes) if not isinstance(x, SymbolicZero)}

    def of_moved(values: dict[int, Array]) -> list[Array]:
        return f(*structure.unflatten(values.get(i, x) for i, x in enumerate(inputs)))

    return jax.jvp(of_moved, ({i: inputs[i] for i in moved},), (moved,))


def any_member(condition: Bool[Array, "..."]) -> Bool[Array, ""]:
    """Whether `condition` holds in any member of any enclosing `vmap`.

    The result is not batched, so a `cond` or a loop on it is not turned into a `select`.
    """
    return eqxi.unvmap_any(condition)


def repeat_if(due: Bool[Array, ""], count: int, f: Callable[[T], T], carry: T) -> T:
    """Applies `f` `count` times if any member is `due`. For the others, `f` must change nothing.

    A loop of no turns, unlike a `cond`, is skipped under `vmap` and copies nothing.
    """
    if _IS_BRANCHLESS.value and count == 1:
        return f(carry)
    return bounded_loop(jnp.where(any_member(due), count, 0), count, f, carry)


def branchless(condition: bool) -> contextlib.AbstractContextManager[None]:
    """If `condition` holds, `repeat_if` makes a single turn without asking whether it is due.

    On an accelerator, a loop costs more than the small update that it may save.
    """
    return _IS_BRANCHLESS(condition)


def scan(
    f: Callable[[T, Key], tuple[T, Tree]], carry: T, length: Count, *, key: Key
) -> tuple[T, Tree]:
    """`jax.lax.scan` with a fresh key for each step, and any module in the carry.

    Args:
        f: `f(carry, key) -> (carry, out)`. It may change the carry's arrays and nothing else.
        carry: Any PyTree. Leaves that are not arrays, Python numbers among them, stay constant.
        length: The number of steps.
        key: Split into one key for each step.

    Returns:
        The last carry, and every `out` stacked along a new leading axis.
    """
    return scan_over(f, carry, split(key, as_count(length, "length", minimum=0)))


def scan_over(
    f: Callable[[T, Tree], tuple[T, Tree]], carry: T, xs: Tree, *, joined: bool = False
) -> tuple[T, Tree]:
    """`jax.lax.scan` with any module in the carry.

    With `joined`, an accelerator writes the small outputs together. XLA can then no longer drop
    one that is unused, and a gradient reaches them all.
    """
    arrays, static = eqx.partition(carry, eqx.is_array)
    restore: list[Callable[[Tree], Tree]] = [lambda outs: outs]

    def body(arrays: Tree, x: Tree) -> tuple[Tree, Tree]:
        carry, out = f(eqx.combine(arrays, static), x)
        if joined:
            out, restore[0] = join(out)
        return _carry_arrays(carry, static), out

    arrays, outs = lax.scan(body, arrays, xs)
    return eqx.combine(arrays, static), restore[0](outs)
