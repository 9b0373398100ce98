"""A greedy policy as StableHLO."""

from collections.abc import Callable
from pathlib import Path

import jax

from ..support._types import Tree
from ._greedy import Greedy
from ._seal import PROGRAM_NAME

_PLATFORMS = "cpu", "cuda", "rocm", "tpu"


def to_stablehlo(greedy: Greedy) -> bytes:
    def policy(*inputs: Tree) -> Tree:
        return greedy.batched(*inputs)

    policy.__name__ = PROGRAM_NAME
    batch = jax.export.symbolic_shape("batch")
    inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(batch + x.shape, x.dtype), greedy.inputs)
    return bytes(jax.export.export(jax.jit(policy), platforms=_PLATFORMS)(*inputs).serialize())


def from_stablehlo(
    content: bytes, path: Path, written_by: str | None
) -> tuple[Callable[..., Tree], tuple[Tree, ...]]:
    """The function of a batch, and the shapes of its inputs for one sample.

    `written_by` is the version of JAX, which a file notes if it also has a checksum.
    """
    try:
        exported = jax.export.deserialize(bytearray(content))
        exported.mlir_module()
        shapes = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in exported.in_avals]
        inputs = exported.in_tree.unflatten(shapes)[0]
    except Exception as error:  # What a parser raises depends on the bytes.
        names = "The name of an ONNX file must end in `.onnx`, and `rl.load` reads a saved tree."
        if written_by not in (None, jax.__version__):
            raise ValueError(
                f"{path} is whole, but JAX {written_by} wrote it, and this JAX {jax.__version__} "
                f"cannot read it. Install that version, or export the agent with this one. {names}"
            ) from error
        raise ValueError(
            f"{path} is damaged, is no StableHLO file of `rl.export`, or was written by a newer "
            f"JAX than this {jax.__version__}. {names}"
        ) from error
    return jax.jit(exported.call), inputs
