"""Compiling long loops of small kernels with the options of XLA that suit them."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeAlias

import equinox as eqx
import jax

from ..support._types import Tree
from ._kernels import on_cpu, tracing_for
from ._loops import outermost

Options: TypeAlias = dict[str, int | str | bool]

# Each group is used if XLA knows it: options come and go, and an unknown one is an error.
_OPTIONS: dict[str, list[Options]] = {
    "cpu": [
        {"xla_cpu_prefer_vector_width": 512},
        # YNNPACK gets no sums: it is slightly faster at most, but far slower at a norm's gradient.
        {
            "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,"
            "LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
        },
    ],
    "gpu": [
        # A whole loop as one CUDA graph. Otherwise the host waits for each test of a loop's end.
        {
            "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,"
            "CONDITIONAL,WHILE,DYNAMIC_SLICE_FUSION",
            "xla_gpu_graph_min_graph_size": 1,
        }
    ],
}


@functools.cache
def tuned_jit(
    f: Callable[..., Tree], donate: Literal["none", "all-except-first"] = "none"
) -> Callable[..., Tree]:
    """`eqx.filter_jit` for an outermost call. It starts JAX's backend, so it is no decorator."""
    return eqx.filter_jit(for_our_devices(f), donate=donate, compiler_options=compiler_options())  # pyright: ignore


def for_our_devices(f: Callable[..., Tree]) -> Callable[..., Tree]:
    """`f`, traced only in the forms that suit the default back end, where `Layout` puts arrays."""

    @functools.wraps(f)
    def traced(*args: Tree) -> Tree:
        with tracing_for("cpu" if on_cpu() else "gpu"), outermost():
            return f(*args)

    return traced


def compiler_options() -> Options | None:
    options: Options = {}
    for group in filter(_are_accepted, _OPTIONS.get(jax.default_backend(), [])):
        options |= {name: x for name, x in group.items() if name not in _users_flags()}
    return options or None


def _users_flags() -> set[str]:
    """The options in `XLA_FLAGS`, which ours would override. It may name a file of them."""
    flags = os.environ.get("XLA_FLAGS", "").strip()
    if flags and not flags.startswith("-") and Path(flags).is_file():
        flags = Path(flags).read_text()
    return set(re.findall(r"--(\w+)", flags))


def _are_accepted(options: Options) -> bool:
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
