"""Knowing which kind of device the code being traced will run on.

Some computations have two forms with the same result. A CPU's time goes to arithmetic and cache
misses, and an accelerator's, for a small step, to launching kernels.
"""

import contextlib
from collections.abc import Callable

import equinox as eqx
import jax

from ..support._tracing import is_traced
from ..support._types import T, Tree

# Unlike a plain global, this is part of the key of `jax.jit`'s caches.
_ON_CPU = jax.make_user_context(None)


def on_cpu() -> bool:
    if _ON_CPU.value is None:
        return jax.default_backend() == "cpu"
    return _ON_CPU.value


def tracing_for(platform: str) -> contextlib.AbstractContextManager[None]:
    return _ON_CPU(platform == "cpu")


def for_any_backend(f: Callable[..., T], *args: Tree) -> T:
    """`f(*args)` in the form that suits whichever device it is later compiled for.

    Unless that is already known, both forms are traced, and lowering keeps one.
    """
    if _ON_CPU.value is not None or not is_traced(args):
        return f(*args)

    def traced(platform: str) -> Callable[[], T]:
        with tracing_for(platform):
            return eqx.filter_closure_convert(lambda: f(*args))

    usual = traced(jax.default_backend())
    if usual.jaxpr.effects:  # pyright: ignore  # `vmap` refuses an `io_callback` in a branch.
        return usual()
    if on_cpu():
        cpu = usual
        other = traced("gpu")
    else:
        cpu = traced("cpu")
        other = usual
    static = []

    def arrays_of(form: Callable[[], T]) -> Tree:
        arrays, rest = eqx.partition(form(), eqx.is_array)
        static.append(rest)
        return arrays

    arrays = jax.lax.platform_dependent(
        cpu=lambda: arrays_of(cpu), default=lambda: arrays_of(other)
    )
    return eqx.combine(arrays, static[0])
