"""Writing a trained policy for programs without eqx_rl, and running such a file."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from ..core._policy import AbstractPolicy, Decision, Memory, Policy, as_policy
from ..core._processes import is_main_process, raise_in_all
from ..core._spaces import Space
from ..core._structure import conform
from ..core._tracing import is_traced
from ..core._tree import TreeDef
from ..core._types import Action, Key, Obs, Tree
from ._greedy import Greedy, plain
from ._onnx import from_onnx, to_onnx
from ._save import PathLike, as_path
from ._tensors import write_atomically

_PLATFORMS = "cpu", "cuda", "rocm", "tpu"


def export(path: PathLike, agent: Policy, observation_space: Space) -> None:
    """Writes the greedy policy, with its normalisation and masks, for a batch of any size.

    The file's function is `obs -> action`. For an agent with a memory it is `(obs, memory) ->
    (action, memory)`, where `memory` is a tuple of arrays whose zeros begin an episode. Every
    array has a leading batch axis. A `Masked` observation is the dict `{"obs": ..., "legal": ...}`.

    Args:
        path: A name that ends in `.onnx` gives ONNX, which needs the extra `onnx`. Any other gives
            StableHLO, which `jax.export.deserialize` reads. The write is atomic.
        agent: One agent or team, or any other policy that draws no random numbers when greedy.
        observation_space: That of its environment.

    Example:
        ```python
        rl.export("policy.stablehlo", rl.presets.pqn(env, key=key).agent, env.observation_space)
        actions = rl.load_policy("policy.stablehlo")(jnp.zeros((5, 4)))  # [5]
        ```
    """
    path, policy = as_path(path), as_policy(agent, "export")
    if shape := policy.population_shape:
        raise ValueError(
            f"`export` is for one member, got a population of shape {shape}. Pick one with "
            "`rl.member`."
        )
    if is_traced(policy):
        raise TypeError("`agent` is traced: call `export` outside `jit` and `vmap`.")
    greedy = Greedy.of(policy, observation_space)
    content = to_onnx(greedy) if _is_onnx(path) else _to_stablehlo(greedy)
    with raise_in_all("Exporting"):
        if is_main_process():
            write_atomically(path, content)


def load_policy(path: PathLike) -> "ExportedPolicy":
    """Reads what `export` wrote. That is a program, so load only a file that you trust.

    Returns:
        A policy that `evaluate` and `rollout` take. `policy(obs)` is the action for observations
        with any leading axes, or none. If it has a memory, call `action, memory, _ =
        policy.step(obs, memory)`, with `None` as the first memory of an episode.
    """
    path = as_path(path)
    return ExportedPolicy(
        *(from_onnx if _is_onnx(path) else _from_stablehlo)(path.read_bytes(), path)
    )


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _to_stablehlo(greedy: Greedy) -> bytes:
    batch = jax.export.symbolic_shape("batch")
    inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(batch + x.shape, x.dtype), greedy.inputs)
    return bytes(
        jax.export.export(jax.jit(greedy.batched), platforms=_PLATFORMS)(*inputs).serialize()
    )


def _from_stablehlo(content: bytes, path: Path) -> tuple[Callable[..., Tree], tuple[Tree, ...]]:
    try:
        exported = jax.export.deserialize(bytearray(content))
        exported.mlir_module()
    except Exception as error:  # What a parser raises depends on the bytes.
        raise ValueError(
            f"{path} is damaged, or is no StableHLO file of `rl.export`. The name of an ONNX file "
            "must end in `.onnx`, and `rl.load` reads what `rl.save` wrote."
        ) from error
    shapes = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in exported.in_avals]
    return jax.jit(exported.call), exported.in_tree.unflatten(shapes)[0]


@final
class ExportedPolicy(AbstractPolicy):
    """`_function` takes a batch of `_inputs`: an observation, and a memory if there is one."""

    _function: Callable[..., Tree]
    _structure: TreeDef = eqx.field(static=True)
    _shapes: tuple[jax.ShapeDtypeStruct, ...] = eqx.field(static=True)

    def __init__(self, function: Callable[..., Tree], inputs: tuple[Tree, ...]):
        shapes, structure = jax.tree.flatten(inputs)
        self._function, self._structure, self._shapes = function, TreeDef(structure), tuple(shapes)

    @property
    def _inputs(self) -> tuple[Tree, ...]:
        return self._structure.unflatten(self._shapes)

    def start(self, *, key: Key | None = None) -> Memory:
        return self._first_memory(())

    def _first_memory(self, leading: tuple[int, ...]) -> Memory:
        memory = self._inputs[1] if len(self._inputs) > 1 else None
        return jax.tree.map(lambda x: np.zeros(leading + x.shape, x.dtype), memory)

    def step(
        self, obs: Obs, memory: Memory, *, key: Key | None = None, explore: bool = True
    ) -> Decision:
        """It is greedy, whatever `key` and `explore` are."""
        like = self._inputs[0]
        obs = plain(obs)
        with contextlib.suppress(TypeError, ValueError):  # `conform` says what does not fit.
            obs = jax.tree.map(
                lambda _, x: jnp.asarray(x) if isinstance(x, tuple) else x, like, obs
            )
        shape, axes = np.shape(jax.tree.leaves(obs)[0]), jax.tree.leaves(like)[0].ndim
        leading = shape[: max(len(shape) - axes, 0)]
        obs = conform(obs, like, "obs", leading)
        if len(self._inputs) == 1:
            return self._for_any_axes(obs), None, None
        memory = self._first_memory(leading) if memory is None else memory
        return *self._for_any_axes(obs, conform(memory, self._inputs[1], "memory", leading)), None

    def __call__(self, obs: Obs, *, key: Key | None = None) -> Action:
        if len(self._inputs) > 1:
            raise TypeError(
                "This policy keeps a memory through each episode. Begin with `memory = None`, and "
                "call `action, memory, _ = policy.step(obs, memory)` for each observation."
            )
        return self.step(obs, None)[0]

    def _for_any_axes(self, *inputs: Tree) -> Tree:
        """Joins the leading axes, and those of any `vmap`, into the file's one."""

        def joined(*inputs: Tree) -> Tree:
            first, like = jax.tree.leaves(inputs)[0], jax.tree.leaves(self._inputs)[0]
            leading = first.shape[: first.ndim - like.ndim]
            flat = jax.tree.map(
                lambda x: x.reshape(math.prod(leading), *x.shape[len(leading) :]), inputs
            )
            return jax.tree.map(lambda x: x.reshape(leading + x.shape[1:]), self._function(*flat))

        def mapped(size: int, is_mapped: Tree, *inputs: Tree) -> Tree:
            def with_axis(x: Tree, has_it: bool) -> Tree:
                return x if has_it else jnp.broadcast_to(x, (size, *x.shape))

            outputs = function(*jax.tree.map(with_axis, inputs, tuple(is_mapped)))
            return outputs, jax.tree.map(lambda _: True, outputs)

        if not is_traced(inputs):
            return joined(*inputs)
        function = custom_vmap(joined)
        function.def_vmap(mapped)
        return function(*inputs)
