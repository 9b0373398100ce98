"""Compiling for an H100 on a machine without one, and counting the launches in the result."""

import collections
import dataclasses
import functools
import re

import jax
from jax.experimental import topologies

# What XLA must know of an H100 SXM, in the text form of its `GpuTargetConfigProto`.
_LIMITS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 2**10,
    "threads_per_core_limit": 2**11,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_929_347_584,
    "memory_bandwidth": 3_352_320_000_000,
}
_TARGET = (
    'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
    "runtime_version { major: 13 } dnn_version_info { major: 9 minor: 12 } "
    "gpu_device_info { cuda_compute_capability { major: 9 } "
    + " ".join(f"{name}: {value}" for name, value in _LIMITS.items())
    + " }"
)
# Instructions that only name or regroup memory, and so launch nothing.
_FREE = re.compile("bitcast|constant|fusion-done|get-tuple-element|opt-barrier|parameter|tuple")


@functools.cache
def h100():
    described = topologies.get_topology_desc("", "cuda", target_config=_TARGET, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(described.devices[0])


def compiled(f, *shapes, options=None):
    """`f` for the H100, with its first argument donated."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=h100()), shapes)
    return jax.jit(f, donate_argnums=0, compiler_options=options).lower(*shapes).compile()


@dataclasses.dataclass
class Launches:
    """`kernels` says how often each instruction runs. `open_loops` have no known length."""

    kernels: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    open_loops: int = 0


def launches(text, depth=1):
    """Those of one turn of the largest loop at `depth` in a program's `as_text()`.

    An inner loop of unknown length counts as one turn, and a conditional as its largest branch.
    """
    bodies = {}
    for block in re.finditer(r"^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", text, re.M | re.S):
        lines = re.finditer(r"^ +(?:ROOT )?%\S+ = .*? ([a-z][\w-]*)\(.*", block[3], re.M)
        bodies["" if block[1] else block[2]] = [(line[1], line[0]) for line in lines]

    @functools.cache
    def visit(name):
        found = Launches()
        for opcode, line in bodies[name]:
            if opcode in ("while", "conditional"):
                inner = visit(largest([line]))
                turns = re.search(r"known_trip_count\D+(\d+)", line)
                for _ in range(int(turns[1]) if turns else 1):
                    found.kernels.update(inner.kernels)
                found.open_loops += inner.open_loops + (opcode == "while" and not turns)
            elif not _FREE.fullmatch(opcode):
                found.kernels[line.strip()] += 1
        return found

    def largest(lines):
        called = re.findall(r"body=%[\w.-]+|branch_computations=\{.*?\}", " ".join(lines))
        names = re.findall(r"%([\w.-]+)", " ".join(called))
        return max(names, key=lambda name: visit(name).kernels.total())

    name = ""
    for _ in range(depth):
        name = largest(line for opcode, line in bodies[name] if opcode == "while")
    return visit(name)
