"""Opening a file of the first release with a script that builds another tree today.

Where a default that has changed explains how the two differ, the file wins. Any other difference
is a setting of the script's, and is refused.
"""

import dataclasses
import functools
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import final

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from ..agents._renumbered import Renumbered
from ..agents._td3 import TD3
from ..backend._processes import to_host
from ..backend._shared import Shared, shared_in
from ..buffers._base import AbstractBuffer
from ..buffers._ring import Ring
from ..core._images import likely_layout
from ..core._learner import Learner, Target
from ..core._spaces import Box, flatten_space, shifted, starts_of
from ..core._weights import has_narrow_floats, split_weights, zero_remainders
from ..host._env_statistics import WithEnvStatistics
from ..host._gymnasium import GymnasiumEnv
from ..networks._conv import ConvEncoder
from ..networks._mlp import Linear
from ..support._tree import holds, replace
from ..support._types import Leaf, Node, T, Tree
from ._describe import TEMPORARY_FILE, describe_array
from ._first_defaults import Change, moved_coefficients, moved_settings, without_new_wrappers
from ._identity import Identity
from ._migrations import FIRST_RELEASE
from ._names import Outline, class_name, join_names, outline, segments, spell
from ._older_buffers import with_columns, with_room_for_frames
from ._table import Table
from ._tensors import Json

_INPUTS = r"encoder|input_norm|(target_)?remainders|layers\.0\.(\w+\.)?(weight|narrows)"
_OBSERVATIONS = r"obs|next_obs|frames|observation_space|action_mask"


@final
class OlderTree:
    """Reconciles the tree that a script builds today with one that the first release built.

    Attributes:
        like: The script's tree, without the wrappers and masks that it did not get then.
        table: The file's, with today's spelling wherever only that has changed.
        changes: The defaults that differ between the two.
    """

    def __init__(self, table: Table, like: Tree, root: str):
        if table.version < 3:
            like = with_columns(like)
        like, self.changes = without_new_wrappers(like, table)
        self._script = like
        self._missing = tuple(
            kind
            for kind in (Renumbered, WithEnvStatistics)
            if class_name(kind) not in table.static.values()
        )
        like = self._unwrapped(like)
        self._lacks_masks = _lacks_masks(table, outline(like, root))
        if self._lacks_masks:
            like = jax.tree.map(_without_found_masks, like)
            self._note("observations have no mask of legal actions", f"{_INPUTS}|{_OBSERVATIONS}")
        self.like = like
        today = outline(like, root)
        self.table = self._respelled(table, today)
        for name, kind in today.static.items():
            self._compare_node(name, kind, today)
        for change in moved_settings(self.table, today):
            self._add(change)
        if table.version == 1:
            self.changes.append(Change("", "(target_)?remainders"))

    def _note(self, description: str, pattern: str) -> None:
        self._add(Change(description, pattern, redraws=bool(description and pattern)))

    def _add(self, change: Change) -> None:
        if change not in self.changes:
            self.changes.append(change)

    def note_start(self, began_with: Callable[[str, np.ndarray], bool]) -> None:
        """Learns which coefficients had an earlier default when the experiment began."""
        self.changes += moved_coefficients(outline(self.like), began_with)

    def note_identity(self, saved: Identity) -> None:
        self.note_start(lambda name, array: saved.arrays.get(name) == describe_array(array))

    def _compare_node(self, name: str, kind: str, today: Outline) -> None:
        at = functools.partial(join_names, name)
        saved = self.table.static
        if kind == "Moments" and saved.get(name) == "None":
            self._note("integer observations are not normalised", re.escape(name))
        is_rollout = kind == "Transition" and segments(name)[-2:] != ["ring", "items"]
        if is_rollout and at("info") in today.containers and not _has_part(self.table, at("info")):
            self._note("", re.escape(at("info")))  # Those of brax and gymnax had no info.
        if kind == "LeafEncoder" and saved.get(at("shape")) == today.static[at("shape")]:
            old, new = (x.get(at("conv.layout"), "'flat'")[1:-1] for x in (saved, today.static))
            shape = today.objects[at("shape")]
            if today.objects[at("size")] == 0 and saved.get(at("size")) != "0":
                self._note("the actor sees privileged observations", _INPUTS)
            elif old != new and old in _old_layouts(shape) and new in _layouts(shape, today):
                self._note(f"observations of shape {shape} are read as {old!r}", _INPUTS)
        lists_shared_parts = segments(name)[-1:] in (["shared"], ["shared_with_value"])
        if lists_shared_parts and saved.get(name) == "()" != kind:
            self._note("a changed torso is not shared", rf"{_INPUTS}|body|shared\w*")
        if kind == "SumTree" and at("levels.0") in self.table.arrays:
            dtypes = self.table.arrays[at("levels.0")]["dtype"], today.leaves[at("levels.0")].dtype
            if dtypes == ("float32", np.float64):  # Priorities ignored `jax_enable_x64`.
                self._note("", r"tree\.levels|max_mass")
        if kind == "Frames" and at("pixels") in self.table.arrays:
            # The frames' own axis is the first after the members'.
            axis = today.leaves[at("cursor")].ndim - today.leaves[at("pixels")].ndim
            shapes = self.table.arrays[at("pixels")]["shape"], today.leaves[at("pixels")].shape
            if list(shapes[0][axis:]) < list(shapes[1][axis:]):
                self._note("", r"frames\.\d+\.(pixels|written)")

    def _respelled(self, table: Table, today: Outline) -> Table:
        static = {
            name: today.static[name] if _means(text, today.static.get(name), name) else text
            for name, text in table.static.items()
        }
        values = dict(table.values)
        if table.version < 3:
            for name, leaf in today.leaves.items():
                if isinstance(leaf, Shared) and self._is_same_data(values.get(name), leaf):
                    values[name] = {"object": spell(leaf)}
        return dataclasses.replace(table, static=static, values=values)

    def _is_same_data(self, saved: Json, data: Shared) -> bool:
        if not isinstance(saved, dict) or not saved["object"].startswith("shared data"):
            return False
        if not isinstance(ring := data.value, Ring):  # An index, which follows from its ring.
            return True
        if ring.num_mended:
            self._note(
                "the recorded steps ran on across breaks, which are now marked, so that they "
                "cannot be compared with the file's",
                "",
            )
            return True
        return saved["object"] == spell(Shared(replace(with_columns(ring), num_mended=None)))

    def _unwrapped(self, tree: Tree) -> Tree:
        def strip(node: Node) -> Node:
            if isinstance(node, self._missing):
                return self._unwrapped(node.agent)
            return node

        return jax.tree.map(strip, tree, is_leaf=lambda x: isinstance(x, self._missing))

    def explains(self, name: str) -> bool:
        patterns = [change.pattern for change in self.changes if change.pattern]
        return any(re.search(rf"(^|\.)({pattern})(\.|$)", name) for pattern in patterns)

    def with_todays_wrappers(self, loaded: Tree) -> Tree:
        """`loaded` with what `__init__` took off the script's tree, and its room for frames."""
        if self.table.version < 3:
            loaded = self._in_own_numbers(loaded)
        loaded = with_room_for_frames(loaded, self.like)
        if not holds(self._script, Renumbered | WithEnvStatistics):
            return loaded
        return self._rewrapped(self._script, loaded)

    def _rewrapped(self, script: Tree, loaded: Tree) -> Tree:
        if isinstance(script, self._missing):
            bare = replace(script, agent=None)
            empty = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), bare)
            return replace(empty, agent=self._rewrapped(script.agent, loaded))
        if not holds(script, Renumbered | WithEnvStatistics):
            return loaded
        children, structure = jax.tree.flatten(loaded, is_leaf=lambda x: x is not loaded)
        originals = jax.tree.leaves(script, is_leaf=lambda x: x is not script)
        return structure.unflatten(map(self._rewrapped, originals, children))

    def _in_own_numbers(self, loaded: Tree) -> Tree:
        """The buffer of a run on Gymnasium had its `Discrete` values shifted to start at 0."""
        env = getattr(loaded, "env", None)
        buffer = getattr(loaded, "buffer", None)
        if not isinstance(env, GymnasiumEnv) or not isinstance(buffer, AbstractBuffer):
            return loaded
        seen = starts_of(env.observation_space)
        actions = starts_of(env.action_space)
        if not any(seen + actions) or shared_in(loaded):
            return loaded
        items = buffer._ring.items
        items = replace(
            items,
            obs=shifted(items.obs, seen, 1),
            next_obs=shifted(items.next_obs, seen, 1),
            action=shifted(items.action, actions, 1),
        )
        return eqx.tree_at(lambda run: run.buffer._ring, loaded, buffer._ring.with_items(items))

    def warn(self, path: Path) -> None:
        if descriptions := dict.fromkeys(x.description for x in self.changes if x.description):
            warnings.warn(
                f"{path} has defaults of eqx_rl {FIRST_RELEASE}, or settings of its own, and is "
                "loaded as it was saved. "
                f"Unlike in what this script builds now, {'; '.join(descriptions)}.",
                stacklevel=2,
            )

    def explains_start(self, name: str, saved: Json, given: Json) -> bool:
        """Whether a change of defaults explains a difference in how the experiment began."""
        if self.explains(name) or name.endswith(".action_mask") or _means(saved, given, name):
            return True
        return bool(re.search(self._redrawn, name))

    def is_same_evaluate(self, name: str, saved: Json, given: Json) -> bool:
        """Whether a difference in what `evaluate` captures leaves its scores as they were."""
        return _means(saved, given, name) or (
            name.endswith(".action_mask") and not self._lacks_masks
        )

    @functools.cached_property
    def _redrawn(self) -> str:
        """A pattern for the arrays that begin with other values today."""
        patterns = [r"^agent\.(.*\.)?returns$"]
        if any(change.redraws for change in self.changes):
            patterns.append(r"\.(weight|bias)$|\.carry\.")
        elif layers := _layers_with_hes_weights(outline(self.like)):
            patterns.append(rf"^({'|'.join(map(re.escape, layers))})\.(weight|bias)$|\.carry\.")
        buffer = getattr(self.like, "buffer", None)
        if isinstance(buffer, AbstractBuffer) and to_host(buffer.size).any():
            patterns.append(r"\.moments\.|\.largest$")  # The agent now observes what it holds.
            if to_host(buffer._ring.num_mended).any():
                patterns.append(r"^buffer\.")
        return "|".join(patterns)


def _layers_with_hes_weights(today: Outline) -> list[str]:
    """The names of our own dense layers, if any encoder convolves."""
    kinds = {name: x for name, x in today.objects.items() if isinstance(x, type)}
    convolves = any(
        kind is ConvEncoder or (issubclass(kind, eqx.nn.Conv) and "encoder" in segments(name))
        for name, kind in kinds.items()
    )
    return [name for name, kind in kinds.items() if convolves and kind is Linear]


def _lacks_masks(table: Table, today: Outline) -> bool:
    """Whether the script's tree is for a mask that was found, and the file's is not."""
    envs = [leaf for leaf in today.leaves.values() if isinstance(leaf, GymnasiumEnv)]
    if any(not env._finds_masks for env in envs):
        return False
    for name, text in today.static.items():
        saved = table.static.get(name, "")
        if text.startswith("Masked") and not saved.startswith("Masked"):
            return True
        if "'action_mask'" in saved and "'action_mask'" not in text:
            return True
    return False


def _without_found_masks(leaf: Leaf) -> Leaf:
    if isinstance(leaf, GymnasiumEnv):
        return leaf._without_masks
    return leaf


def _means(old: Json, new: Json, name: str) -> bool:
    """Whether `old` is the first release's spelling of what is now spelled `new`."""
    if not isinstance(old, str) or not isinstance(new, str):
        return False
    if old == "None" and name.endswith("layout"):  # The adapters have begun to declare theirs.
        return True
    if old.startswith("the file") and new == TEMPORARY_FILE:
        return True
    if old.startswith("shared data"):  # `OlderTree` has compared it.
        return new.startswith("shared data")
    return old == re.sub(r"(byte_limit|layout|privileged)=[^,()]+, |, start=0(?=\))", "", new)


def _old_layouts(shape: tuple[int, ...]) -> set[str]:
    """The first release's reading of `shape`, by itself and as a `FrameStack`."""

    def read(shape: tuple[int, ...]) -> str:
        if len(shape) == 3 and shape[0] <= 16 and min(shape[1:]) >= 36:
            return "CHW"
        if len(shape) == 3 and min(shape[:2]) >= 3:
            return "HWC"
        return "flat"

    return {read(shape), _stacked(read(shape[1:]))}


def _layouts(shape: tuple[int, ...], today: Outline) -> set[str | None]:
    """Today's default readings of `shape`. There is none if the script passes a `layout`."""
    for env in today.leaves.values():
        if isinstance(env, GymnasiumEnv) and env._is_given_layout:
            parts = flatten_space(env._plain_space)[0]
            if any(isinstance(x, Box) and x.shape == shape and x.layout for x in parts):
                return set()
    return {likely_layout(shape), _stacked(likely_layout(shape[1:]))}


def _stacked(layout: str | None) -> str:
    return "flat" if layout in (None, "flat") else f"T{layout}"


def with_remainders(tree: T) -> T:
    """Format 1 kept no float32 remainders beside 16-bit weights. They begin as zeros."""

    def mend(node: Node) -> Node:
        if isinstance(node, Learner) and node._remainders is None:
            weights = split_weights(node.model)[0]
            if has_narrow_floats(weights):
                return replace(node, _remainders=zero_remainders((weights, node._state)))
        if isinstance(node, Target) and node._remainders is None:
            return replace(node, _remainders=zero_remainders(node.model))
        if isinstance(node, TD3):
            node = replace(node, _target_remainders=zero_remainders(node._target_actor))
            return replace(node, **{k: with_remainders(x) for k, x in vars(node).items()})
        return node

    return jax.tree.map(mend, tree, is_leaf=lambda x: isinstance(x, Learner | Target | TD3))


def _has_part(table: Table, name: str) -> bool:
    return any(x.startswith(f"{name}.") for x in table.arrays)
