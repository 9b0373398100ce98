"""Keeping XLA from fusing a computation into its readers, on a CPU.

XLA fuses every operation that it thinks cheap, also through a broadcast. A chain of them, such as
a hash, is then repeated for each element of a far larger result. On a CPU it drops
`optimization_barrier` before it fuses, but it does not look into a call that may not be inlined.
"""

import jax
import jax.extend
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array


def fence(x: Array) -> Array:
    """The identity. On a CPU, `x` is computed once, before any of its readers."""
    return _fence_p.bind(x)


def _through_a_call(x: Array) -> Array:
    with set_xla_metadata(inlineable="false"):
        return jax.jit(lambda x: x)(x)


_fence_p = jax.extend.core.Primitive("fence")
_fence_p.def_impl(lambda x: x)
_fence_p.def_abstract_eval(lambda x: x)
batching.defvectorized(_fence_p)
ad.defjvp(_fence_p, lambda dx, x: dx)
mlir.register_lowering(_fence_p, lambda ctx, x: [x])
mlir.register_lowering(_fence_p, mlir.lower_fun(_through_a_call, False), platform="cpu")
