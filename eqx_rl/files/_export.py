"""Writing a trained policy for programs without eqx_rl, and running such a file."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from ..agents._renumbered import with_own_actions
from ..backend._processes import is_main_process, raise_in_all, to_host
from ..core._env import HasSpaces
from ..core._policy import AbstractPolicy, Decision, Memory, Policy, as_policy
from ..core._spaces import shifted, starts_of
from ..host._env_statistics import env_statistics_of
from ..host._spaces import recorded_space
from ..support._tracing import is_traced
from ..support._tree import TreeDef, conform, replace
from ..support._types import Action, Key, Node, Obs, Tree
from ._greedy import Greedy, plain
from ._onnx import from_onnx, to_onnx
from ._save import PathLike, as_path
from ._seal import read_notes, sealed
from ._stablehlo import from_stablehlo, to_stablehlo
from ._tensors import write_atomically


def export(path: PathLike, agent: Policy, observation_space: Any) -> None:
    """Writes the greedy policy, with its normalisation and masks, for a batch of any size.

    The file's function is `obs -> action`. For an agent with a memory it is `(obs, memory) ->
    (action, memory)`, where `memory` is a tuple of arrays whose zeros begin an episode. Every
    array has a leading batch axis. A `Masked` observation is the dict `{"obs": ..., "legal": ...}`.

    Args:
        path: A name that ends in `.onnx` gives ONNX, which needs the extra `onnx`. Any other gives
            StableHLO, which `jax.export.deserialize` reads. The write is atomic.
        agent: One agent or team, or any other policy that draws no random numbers when greedy.
        observation_space: That of its environment or dataset, ours or Gymnasium's.

    Example:
        ```python
        rl.export("policy.stablehlo", rl.presets.pqn(env, key=key).agent, env.observation_space)
        actions = rl.load_policy("policy.stablehlo")(jnp.zeros((5, 4)))  # [5]
        ```
    """
    path = as_path(path)
    policy = as_policy(agent, "export")
    if shape := policy.population_shape:
        raise ValueError(
            f"`export` is for one member, got a population of shape {shape}. Pick one with "
            "`rl.member`."
        )
    if is_traced(policy):
        raise TypeError("`agent` is traced: call `export` outside `jit` and `vmap`.")
    greedy = Greedy.of(with_own_actions(policy), recorded_space(observation_space))
    if _is_onnx(path):
        program = to_onnx(greedy)
    else:
        program = to_stablehlo(greedy)
    statistics = jax.tree.map(lambda x: to_host(x).tolist(), env_statistics_of(policy))
    notes = {"jax": jax.__version__, "integer_keys": greedy.integer_keys}
    content = sealed(program, notes | {"env_statistics": statistics})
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
    content = path.read_bytes()
    notes = read_notes(content, path)
    if _is_onnx(path):
        function, inputs = from_onnx(content, path)
    else:
        function, inputs = from_stablehlo(content, path, notes and notes["jax"])
    if notes and notes["integer_keys"]:
        function = _with_integer_keys(function, notes["integer_keys"], len(inputs) > 1)
    statistics = notes["env_statistics"] if notes else {}
    return ExportedPolicy(function, inputs, statistics, counts_from_zero=notes is None)


def _with_integer_keys(
    function: Callable[..., Tree], paths: list[list[str]], has_memory: bool
) -> Callable[..., Tree]:
    """Both formats have only text for keys."""

    def restore(node: Node, path: list[str]) -> Tree:
        if isinstance(node, tuple):
            return tuple(restore(x, [*path, str(i)]) for i, x in enumerate(node))
        if not isinstance(node, dict):
            return node
        return {
            int(key) if [*path, key] in paths else key: restore(x, [*path, key])
            for key, x in node.items()
        }

    def restoring(*inputs: Tree) -> Tree:
        outputs = function(*inputs)
        if has_memory:
            return (restore(outputs[0], []), outputs[1])
        return restore(outputs, [])

    return restoring


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


@final
class ExportedPolicy(AbstractPolicy):
    """`_function` takes a batch of `_inputs`: an observation, and a memory if there is one.

    `env_statistics` are those of the agent, for Gymnasium's wrappers to normalise by.
    A file without notes `_counts_from_zero`, whatever the `start` of a `Discrete` space was.
    """

    _function: Callable[..., Tree]
    env_statistics: dict[str, Tree]
    _structure: TreeDef = eqx.field(static=True)
    _shapes: tuple[jax.ShapeDtypeStruct, ...] = eqx.field(static=True)
    _counts_from_zero: bool = eqx.field(static=True)
    _starts: tuple[tuple[int, ...], tuple[int, ...]] = eqx.field(static=True)

    def __init__(
        self,
        function: Callable[..., Tree],
        inputs: tuple[Tree, ...],
        env_statistics: dict[str, Tree],
        *,
        counts_from_zero: bool,
    ):
        self.env_statistics = env_statistics
        self._counts_from_zero = counts_from_zero
        self._starts = ((), ())
        shapes, structure = jax.tree.flatten(inputs)
        self._function = function
        self._structure = TreeDef(structure)
        self._shapes = tuple(shapes)

    @property
    def _inputs(self) -> tuple[Tree, ...]:
        return self._structure.unflatten(self._shapes)

    def _in_numbers_of(self, spaces: HasSpaces) -> "ExportedPolicy":
        """This policy as it takes and gives the numbers of `spaces`."""
        if not self._counts_from_zero:
            return self
        starts = starts_of(spaces.observation_space), starts_of(spaces.action_space)
        return replace(self, _starts=starts)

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
        obs = plain(shifted(obs, self._starts[0], -1))
        with contextlib.suppress(TypeError, ValueError):  # `conform` says what does not fit.
            obs = jax.tree.map(
                lambda _, x: jnp.asarray(x) if isinstance(x, tuple) else x, like, obs
            )
        shape = np.shape(jax.tree.leaves(obs)[0])
        axes = jax.tree.leaves(like)[0].ndim
        leading = shape[: max(len(shape) - axes, 0)]
        obs = conform(obs, like, "obs", leading)
        if len(self._inputs) == 1:
            return shifted(self._for_any_axes(obs), self._starts[1], 1), None, None
        if memory is None:
            memory = self._first_memory(leading)
        memory = conform(memory, self._inputs[1], "memory", leading)
        action, memory = self._for_any_axes(obs, memory)
        return shifted(action, self._starts[1], 1), memory, None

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
            first = jax.tree.leaves(inputs)[0]
            like = jax.tree.leaves(self._inputs)[0]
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
