"""A greedy policy as an ONNX model."""

import contextlib
import json
import operator
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from ..support._extras import import_extra, lenient
from ..support._tracing import is_traced
from ..support._types import Node, Tree
from ._greedy import Greedy
from ._seal import PROGRAM_NAME

_SIGNATURE = "eqx_rl.signature"  # In the model's metadata: how its inputs and outputs nest.
_OPSET = 21


def _import(module: str) -> ModuleType:
    return import_extra(module, "onnx", "An ONNX file")


def to_onnx(greedy: Greedy) -> bytes:
    convert = _import("jax2onnx").to_onnx
    structure = jax.tree.structure(greedy.inputs)
    if greedy.computes_in(jnp.bfloat16):
        raise TypeError(
            "ONNX Runtime cannot compute in bfloat16 on a CPU. Export as StableHLO, or train "
            "without `compute_dtype`."
        )
    has_memory = len(greedy.inputs) > 1
    inputs = tuple(map(_named, ("obs", "memory"), greedy.inputs))
    if has_memory:
        outputs = tuple(map(_named, ("action", "next_memory"), greedy.outputs))
    else:
        outputs = _named("action", greedy.outputs)
    shapes = jax.tree.leaves(greedy.inputs)
    with lenient(), _undoing_patches():
        model = convert(
            lambda *xs: jax.tree.leaves(greedy.batched(*structure.unflatten(xs))),
            [jax.ShapeDtypeStruct(("batch", *x.shape), x.dtype) for x in shapes],
            model_name=PROGRAM_NAME,
            opset=_OPSET,
            input_names=jax.tree.leaves(inputs),
            output_names=jax.tree.leaves(outputs),
        )
    names, shapes = (
        jax.tree.leaves(x) for x in ((inputs, outputs), (greedy.inputs, greedy.outputs))
    )
    arrays = {name: (x.shape, x.dtype.name) for name, x in zip(names, shapes, strict=True)}
    signature = {"inputs": inputs, "outputs": outputs, "arrays": arrays}
    model.metadata_props.add(key=_SIGNATURE, value=json.dumps(signature))
    return model.SerializeToString()


@contextlib.contextmanager
def _undoing_patches() -> Iterator[None]:
    """jax2onnx leaves a `jnp.cumsum` that takes fewer arguments."""
    functions = dict(vars(jnp))
    try:
        yield
    finally:
        jnp.__dict__.update(functions)


def _named(root: str, tree: Tree) -> Tree:
    def name(path: tuple[object, ...], _: object) -> str:
        return ".".join([root, *(jax.tree_util.keystr((x,), simple=True) for x in path)])

    return jax.tree.map_with_path(name, tree)


def from_onnx(content: bytes, path: Path) -> tuple[Callable[..., Tree], tuple[Tree, ...]]:
    """The function of a batch, and the shapes of its inputs for one sample."""
    runtime = _import("onnxruntime")
    try:
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
        signature = json.loads(session.get_modelmeta().custom_metadata_map[_SIGNATURE])
        inputs, outputs = (_with_tuples(signature[x]) for x in ("inputs", "outputs"))
        arrays = _checked_arrays(signature["arrays"], session, inputs, outputs)
    except Exception as error:  # ONNX Runtime's errors have no other base.
        raise ValueError(
            f"{path} is damaged, or `rl.export` did not write it: {repr(error)[:300]}"
        ) from error

    def shapes(names: Tree, *leading: int) -> Tree:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*leading, *arrays[x].shape), arrays[x].dtype), names
        )

    def run(*args: Tree) -> Tree:
        given = dict(zip(jax.tree.leaves(inputs), map(np.asarray, jax.tree.leaves(args))))
        feed = {x.name: given[x.name] for x in session.get_inputs()}
        results = jax.tree.structure(outputs).unflatten(session.run(jax.tree.leaves(outputs), feed))
        return jax.tree.map(lambda x, like: x.astype(like.dtype), results, shapes(outputs))

    def call(*args: Tree) -> Tree:
        if not is_traced(args):
            return run(*args)
        return jax.pure_callback(run, shapes(outputs, len(jax.tree.leaves(args)[0])), *args)

    return call, shapes(inputs)


def _checked_arrays(
    arrays: Tree, session: Tree, inputs: Tree, outputs: Tree
) -> dict[str, jax.ShapeDtypeStruct]:
    """The signature's shapes, if they are the model's. Memories are allocated by them."""
    if not isinstance(inputs, tuple) or len(inputs) not in (1, 2):
        raise ValueError("Its signature has no observation.")
    declared = {x.name: x.shape[1:] for x in (*session.get_inputs(), *session.get_outputs())}
    names = jax.tree.leaves((inputs, outputs))
    checked = {}
    if sorted(names) != sorted(declared):
        raise ValueError("Its signature has other inputs or outputs than its model.")
    for name in names:
        shape = list(map(operator.index, arrays[name][0]))
        dtype = np.dtype(arrays[name][1])
        sizes = zip(declared[name], shape, strict=True)
        if dtype.kind not in "biuf" or any(isinstance(a, int) and a != b for a, b in sizes):
            raise ValueError(f"Its signature contradicts its model on `{name}`.")
        checked[name] = jax.ShapeDtypeStruct(shape, dtype)
    return checked


def _with_tuples(node: Node) -> Tree:
    if isinstance(node, dict):
        return {name: _with_tuples(x) for name, x in node.items()}
    if isinstance(node, list):
        return tuple(map(_with_tuples, node))
    return node
