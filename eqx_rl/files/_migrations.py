"""All that the library knows about its own past.

Each format has a function from its table of names to the next one's. After those come the defaults
that have changed since a release: where one of them explains how a script's tree differs from a
file's, the file wins. Any other difference is a setting of the script's, and is refused.
"""

import dataclasses
import functools
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..agents._env_statistics import WithEnvStatistics
from ..agents._renumbered import Renumbered
from ..agents._td3 import TD3
from ..backend._precision import has_narrow_floats, zero_remainders
from ..backend._processes import to_host
from ..backend._shared import Shared, shared_in
from ..buffers._base import AbstractBuffer
from ..buffers._frames import Frames, map_images
from ..buffers._ring import Ring
from ..core._images import likely_layout
from ..core._learner import Learner
from ..core._spaces import Box, flatten_space, shifted, starts_of
from ..core._target import Target
from ..core._unlearned import split_weights
from ..host._gymnasium import GymnasiumEnv
from ..networks._conv import ConvEncoder
from ..networks._layers import Linear
from ..support._structure import describe, holds, nodes_in
from ..support._tree import replace
from ..support._types import T, Tree
from ._describe import TEMPORARY_FILE, describe_array
from ._first_defaults import (
    HOLDING_NOISE,
    Change,
    moved_coefficients,
    moved_settings,
    without_new_wrappers,
)
from ._identity import Identity
from ._names import Outline, class_name, join_names, outline, segments, spell
from ._table import Difference, Table
from ._tensors import Json

FIRST_RELEASE = "0.1.0"  # It wrote formats 1 and 2.

_RUNS = "OffPolicyRun", "GymnasiumRun", "OnPolicyRun", "OfflineRun"
_RATE = "learning_rate", "max_grad_norm"
# For the agents whose rate stood beside their main learner: that learner's name.
_LEARNERS = dict.fromkeys(["PPO", "PQN", "AlphaZero", "MuZero"], "learner")
_LEARNERS |= dict.fromkeys(["SAC", "TD3", "XQC", "IQL"], "critics")
_LEARNERS |= dict.fromkeys(["APG", "SHAC"], "actor")
# By class, what the static fields that format 1 lacks amounted to.
_STATIC_IN_FORMAT_1 = {
    "Box": {"layout": "None", "byte_limit": "None"},
    "Critic": {"body_takes_action": "False"},
    "GaussianActor": {"min_std": "2e-09"},
    "GymnaxEnv": {"instance": "None", "checks_params": "False"},
    "PPO": {"sequence_length": "None", "shared": "()"},
    "PQN": {"sequence_length": "None"},
    "SAC": {"shared": "()"},
    "SHAC": {"sequence_length": "None", "shared": "()"},
    "TD3": {"shared": "()", "normalize_bc": "False"},
    "TreeSearch": {"num_candidates": "None", "raw_values": "False"},
}


def migrate(table: Table) -> Table:
    """`table` in today's names."""
    for version, step in enumerate([_from_format_1, _from_format_2], start=1):
        if table.version <= version:
            table = step(table)
    return table


def _from_format_1(table: Table) -> Table:
    """Format 2 adds the rounding errors of running sums, and some static fields."""
    arrays, static, assumed = dict(table.arrays), dict(table.static), {}
    for node, kind in table.static.items():
        at = functools.partial(join_names, node)
        assumed |= {at(k): text for k, text in _STATIC_IN_FORMAT_1.get(kind, {}).items()}
        sums = ["mean", "variance", "count"] if kind == "Moments" else []
        if kind in _RUNS and at("carry") in static:
            sums = ["returns"]
        for name in map(at, sums):
            if name in arrays:
                arrays[f"{name}_error"] = arrays[name] | {"tensor": None}
        if kind == "ConvEncoder" and at("channels_first") in static:
            static[at("layout")] = "'CHW'" if static[at("channels_first")] == "True" else "'HWC'"
        if kind == "Bounds" and at("shape") in static:
            sizes = static[at("shape")][1:-1]
            assumed[at("parts")] = f"({static.get(at('dtype'))}[{sizes}])"
            assumed[at("structure")] = "None"
    return dataclasses.replace(table, arrays=arrays, static=static, assumed=assumed)


def _from_format_2(table: Table) -> Table:
    """Format 3 names each field as its class does, and has some more counts and settings."""
    leaves, gone = {*table.arrays, *table.values}, set()
    rename, arrays, static = _renamer(table.static, leaves), {}, {}
    for node, kind in table.static.items():
        at = functools.partial(join_names, node)
        if _is_run(node, kind, table.static):
            source = "JaxSource" if at("carry") in table.static else "HostSource"
            static[join_names(rename(node), "source")] = (
                "NoSource" if kind == "OfflineRun" else source
            )
        if kind == "Normalized" and at("leaves") in table.static:
            static[join_names(rename(node), "obs")] = "Statistics"
        if kind == "Ring" and at("laps") in table.arrays and at("size") in table.arrays:
            arrays[rename(at("num_mended"))] = table.arrays[at("size")] | {"tensor": None}
        if _is_run(node, kind, table.static) and at("carry") in table.static:
            axes = len(table.arrays[at("made.words")]["shape"])  # The members', and one more.
            shape = table.arrays[at("returns")]["shape"][:axes]
            unknown = {"dtype": "int32", "shape": shape, "tensor": None}
            arrays[join_names(rename(node), "source.step_numbers")] = unknown
        if kind == "Moments" and at("variance") in table.arrays:
            static[join_names(rename(node), "floor")] = "1e-08"
        if kind == "ScaledRewards" and at("largest") in table.arrays:
            static[join_names(rename(node), "by")] = "'deviation'"
        has_learner = "Learner" in (table.static.get(at(x)) for x in ("learner", "critics"))
        if kind in [*HOLDING_NOISE.split(), "BootstrappedDQN", "IQL"] and has_learner:
            static[join_names(rename(node), "hold_noise")] = "1"
        is_gaussian = kind == "GaussianActor" and table.static.get(at("bounds")) == "Bounds"
        if is_gaussian or (kind == "CompositeActor" and at("min_std") in table.static):
            static[join_names(rename(node), "std_gain")] = "1.0"
        if kind == "ConvEncoder":
            gone.add(at("channels_first"))
        if _has_rate_apart(node, kind, table.static, leaves):  # Format 1 has placeholders there.
            gone |= {at(f"{_LEARNERS[kind]}.{name}") for name in _RATE}
    # A module without fields was spelled with a marker of Equinox's.
    kept = {k: x.removesuffix("((Missing))") for k, x in table.static.items() if k not in gone}
    return dataclasses.replace(
        table,
        built_by=FIRST_RELEASE,
        arrays={_rename_note(k, rename): x for k, x in table.arrays.items()} | arrays,
        values={rename(name): x for name, x in table.values.items()},
        static={rename(k): x for k, x in kept.items()} | static,
        assumed={rename(name): x for name, x in table.assumed.items()},
    )


def _is_run(node: str, kind: object, static: Mapping[str, Json]) -> bool:
    return kind in _RUNS and static.get(join_names(node, "made")) == "Counter"


def _has_rate_apart(
    node: str, kind: object, static: Mapping[str, Json], arrays: Collection[str]
) -> bool:
    """A user's own class may have the name of one of ours, but not its fields."""
    if not isinstance(kind, str) or kind not in _LEARNERS:
        return False
    learner = join_names(node, _LEARNERS[kind])
    has_rate = f"{learner}.learning_rate" in arrays
    has_schedule = static.get(f"{learner}.learning_rate", "None") != "None"
    return static.get(learner) == "Learner" and not has_rate and not has_schedule


def _renamer(static: Mapping[str, Json], arrays: Collection[str]) -> Callable[[str], str]:
    """The function from a name of format 2 to today's, in a tree with these classes and arrays."""
    moves: dict[str, str] = {}  # By its old name, what takes the place of a last segment.
    for node, kind in static.items():
        at, new = functools.partial(join_names, node), {}
        if _is_run(node, kind, static):
            new = {"made": "steps_done", "asked": "steps_requested"}
            new |= {name: f"source.{name}" for name in ("carry", "returns", "returns_error")}
            if at("carry") not in static:
                new["returns"] = "source.token"
        elif kind == "Normalized" and at("leaves") in static:
            new = {name: f"obs.{name}" for name in ("moments", "leaves", "structure")}
            new["clip"] = "obs_clip"
        elif _has_rate_apart(node, kind, static, arrays):
            new = {name: f"learner.{name}" for name in _RATE}
            new[_LEARNERS[kind]] = "learner"
        moves |= {at(old): segment for old, segment in new.items()}

    def rename(name: str) -> str:
        old, renamed = "", []
        for segment in segments(name):
            old = join_names(old, segment)
            renamed.append(moves.get(old, segment))
        return ".".join(renamed) if renamed != segments(name) else name

    return rename


def _rename_note(name: str, rename: Callable[[str], str]) -> str:
    """The notes of format 1 are named after the run's leaves."""
    prefix = re.match(r"(@start\.(magnitude\.)?)?", name)
    assert prefix is not None
    return prefix[0] + rename(name[prefix.end() :])


def part_name(header: Table, name: str) -> str:
    """Today's name for a part as the unmigrated `header` has it."""
    if header.version > 2:
        return name
    return _renamer(header.static, {*header.arrays, *header.values})(name)


# The defaults that have changed since the first release.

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
        self.like, today = like, outline(like, root)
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
        at, saved = functools.partial(join_names, name), self.table.static
        if kind == "Moments" and saved.get(name) == "None":
            self._note("integer observations are not normalised", re.escape(name))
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
        for name, leaf in today.leaves.items() if table.version < 3 else ():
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
        return saved["object"] == spell(Shared(replace(ring, num_mended=None)))

    def _unwrapped(self, tree: Tree) -> Tree:
        def strip(node: Tree) -> Tree:
            return self._unwrapped(node.agent) if isinstance(node, self._missing) else node

        return jax.tree.map(strip, tree, is_leaf=lambda x: isinstance(x, self._missing))

    def explains(self, name: str) -> bool:
        patterns = [change.pattern for change in self.changes if change.pattern]
        return any(re.search(rf"(^|\.)({pattern})(\.|$)", name) for pattern in patterns)

    def with_todays_wrappers(self, loaded: Tree) -> Tree:
        """`loaded` with what `__init__` took off the script's tree, and its room for frames."""
        if self.table.version < 3:
            loaded = self._in_own_numbers(loaded)
        loaded = _with_room_for_frames(loaded, self.like)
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
        env, buffer = getattr(loaded, "env", None), getattr(loaded, "buffer", None)
        if not isinstance(env, GymnasiumEnv) or not isinstance(buffer, AbstractBuffer):
            return loaded
        seen, actions = starts_of(env.observation_space), starts_of(env.action_space)
        if not any(seen + actions) or shared_in(loaded):
            return loaded
        items = buffer._ring.items
        items = replace(
            items,
            obs=shifted(items.obs, seen, 1),
            next_obs=shifted(items.next_obs, seen, 1),
            action=shifted(items.action, actions, 1),
        )
        return eqx.tree_at(lambda run: run.buffer._ring.items, loaded, items)

    def warn(self, path: Path) -> None:
        if descriptions := dict.fromkeys(x.description for x in self.changes if x.description):
            warnings.warn(
                f"{path} has defaults of eqx_rl {FIRST_RELEASE}, and is loaded as it was saved. "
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


def _with_room_for_frames(loaded: Tree, like: Tree) -> Tree:
    """The first release left too little room for short episodes, whose items were lost early."""
    wanted = iter(nodes_in(like, Ring))

    def grow(node: Tree) -> Tree:
        if not isinstance(node, Ring):
            return node
        axis, pairs = node.size.ndim, zip(node.frames or (), next(wanted).frames or ())
        sizes = [(x.pixels.shape[axis], y.pixels.shape[axis]) for x, y in pairs if x and y]
        if all(old >= new for old, new in sizes):
            return node
        grown = functools.partial(_grown, sizes=[max(pair) for pair in sizes])
        for _ in range(axis):
            grown = eqx.filter_vmap(grown)
        return eqx.filter_jit(grown)(node)

    return jax.tree.map(grow, loaded, is_leaf=lambda x: isinstance(x, Ring))


def _grown(ring: Ring, sizes: list[int]) -> Ring:
    """`ring` with so many slots for each image's frames. One that was overwritten stays lost."""

    def aged(frames: Frames, numbers: Tree) -> Tree:
        return jnp.where(frames.holds(numbers[..., None]), numbers, numbers - max(sizes))

    def with_slots(frames: Frames, size: int) -> Frames:
        held, oldest_first = len(frames.pixels), jnp.roll(frames.pixels, -frames.cursor, 0)
        pixels = jnp.zeros_like(oldest_first, shape=(size, *oldest_first.shape[1:]))
        return replace(
            frames,
            pixels=pixels.at[:held].set(oldest_first),
            cursor=jnp.int32(held % size),
            latest=aged(frames, frames.latest),
        )

    remaining = iter(sizes)
    images = tuple(x and with_slots(x, next(remaining)) for x in ring.frames or ())
    return replace(ring, items=map_images(aged, ring.frames, ring.items), frames=images)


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


def _without_found_masks(leaf: Tree) -> Tree:
    return leaf._without_masks if isinstance(leaf, GymnasiumEnv) else leaf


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
        return "HWC" if len(shape) == 3 and min(shape[:2]) >= 3 else "flat"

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

    def mend(node: Tree) -> Tree:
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


# How an experiment began.

_ROUNDING, _MAGNITUDE_ROUNDING = 5e-7, 1e-4


def identity_from_format_2(identity: Identity) -> Identity:
    def renamed(entries: dict[str, Json], rename: Callable[[str], str]) -> dict[str, Json]:
        entries = _without_markers(entries)
        parts = {name: name.partition(" (code") for name in entries}
        return {rename(x[0]) + x[1] + x[2]: entries[name] for name, x in parts.items()}

    in_run = _renamer(identity.settings, identity.arrays)
    return Identity(
        renamed(identity.arrays, in_run),
        renamed(identity.settings, in_run),
        renamed(identity.evaluate, _renamer(identity.evaluate, {})),
        renamed(identity.sketches, in_run),
    )


def _without_markers(entries: dict[str, Json]) -> dict[str, Json]:
    """A module without fields was described as a pair: its class, and a marker of Equinox's."""
    pairs = [x for x, text in entries.items() if text == "a sequence of 2"]
    for node in sorted(pairs, key=len, reverse=True):
        if entries.get(f"{node}.1.0") == "a Missing":
            kind, marker = f"{node}.0", f"{node}.1"
            entries = {
                node + name.removeprefix(kind) if name.startswith(kind) else name: x
                for name, x in entries.items()
                if name != node and not name.startswith(marker)
            }
    return entries


def start_of_format_1(run: Tree) -> dict[str, np.ndarray]:
    """What format 1 noted of a new run, and under `constant.` its environment's arrays.

    That is each leaf with one number a member, and the mean magnitude of the agent's other arrays.
    """
    shape, notes = run.population_shape, {"steps": run.steps}
    for name, leaf in outline(run).leaves.items():
        # It started some optimisers at another rate than the one given.
        if not eqx.is_array(leaf) or (name.startswith("agent.") and ".state." in name):
            continue
        if leaf.shape == shape:
            notes[name] = to_host(leaf).copy()
        elif name.startswith("env."):
            notes[f"constant.{name}"] = to_host(leaf).copy()
        elif name.startswith("agent.") and eqx.is_inexact_array(leaf) and leaf.size:
            magnitudes = np.abs(to_host(leaf)).reshape(*shape, -1)
            notes[f"magnitude.{name}"] = np.asarray(magnitudes.mean(-1, np.float64))
    return notes


def differences_from_format_1(
    older: OlderTree, saved: Mapping[str, np.ndarray], given: Mapping[str, np.ndarray]
) -> Iterator[Difference]:
    """Compares two results of `start_of_format_1`, and the Python numbers in the run."""

    def began_with(name: str, array: np.ndarray) -> bool:
        noted = saved.get(name, saved.get(f"magnitude.{name}", np.nan))  # A team's is a magnitude.
        return np.allclose(np.abs(noted), np.abs(array).max(), _MAGNITUDE_ROUNDING, 0)

    older.note_start(began_with)
    leaves = outline(older.like).leaves
    for name, value in older.table.values.items():
        if not isinstance(value, dict) and repr(value) != repr(leaves[name]):
            yield name, str(value), str(leaves[name])
    for key, new in given.items():
        name, old = key.removeprefix("constant.").removeprefix("magnitude."), saved.get(key, new)
        if older.explains_start(name, None, None):
            continue
        rounding = _MAGNITUDE_ROUNDING if key.startswith("magnitude.") else _ROUNDING
        if old.shape != new.shape:
            yield name, describe(old), describe(new)
            continue
        differs = ~np.isclose(new, old, rounding * (new.dtype.kind == "f"), 0, equal_nan=True)
        if differs.any():
            yield name, str(old[differs][0]), str(new[differs][0])
