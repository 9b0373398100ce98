"""Translating Gymnasium's spaces, and values in them. Gymnasium is imported by the caller."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from ..core._data import Masked
from ..core._env import HasSpaces, Spaces
from ..core._spaces import Box, Discrete, Space, flatten_space, is_leaf_space
from ..support._tree import describe
from ..support._types import Tree
from ._minigrid import has_grid, is_mission_space, missions_of

NativeValue: TypeAlias = Any
"""An observation or an action in the form that Gymnasium gives or takes."""

_FLOAT32 = np.dtype(np.float32)

LAYOUTS = "eqx_rl_layouts"
"""In a dataset's metadata: as JSON, the `layout` of each part of the observation."""
Misfit: TypeAlias = Callable[[str, str, Any], ValueError]
"""Makes the error for a value's name, what is wrong with it, and its space."""


def convert(space: Any, name: str = "The space") -> Space:
    """Our form of a Gymnasium space."""
    from gymnasium import spaces

    match space:
        case spaces.Box():
            return Box(space.low, space.high, space.shape, space.dtype)
        case spaces.Discrete():
            return Discrete(space.n, start=space.start)
        case spaces.MultiBinary():
            return Box(0, 1, space.shape, space.dtype)
        case spaces.MultiDiscrete():
            pairs = zip(space.nvec.ravel(), space.start.ravel())
            return tuple(Discrete(n, start=start) for n, start in pairs)
        case spaces.Dict():
            parts = {key: convert(x, f"Its part {key!r}") for key, x in space.items()}
            if has_grid(space.spaces):
                parts["image"] = Box(0, 255, space["image"].shape, _FLOAT32, layout="HWC")
            return parts
        case spaces.Tuple():
            return tuple(convert(x, f"Its part {i}") for i, x in enumerate(space))
    if is_mission_space(space):
        return missions_of(space).space
    raise TypeError(
        f"Gymnasium's {type(space).__name__} space is not supported, since its values, such as "
        f"text, are not arrays of one shape. {name} is {space}. Drop that part with "
        "`gymnasium.wrappers.FilterObservation`, or wrap the environment so that it uses Box, "
        "Discrete, MultiDiscrete, MultiBinary, Dict or Tuple."
    )


def to_gymnasium(space: Space) -> Any:
    """The inverse of `convert`. Any container but a tuple or a list becomes a `Dict`."""
    from gymnasium import spaces

    if isinstance(space, Discrete):
        return spaces.Discrete(space.n, start=space.start)
    if isinstance(space, Box):
        dtype: Any = space.dtype
        return spaces.Box(np.asarray(space.low), np.asarray(space.high), space.shape, dtype)
    if space is None:
        raise TypeError("Gymnasium has no space for `None`: give every part of the action a mask.")
    children = jax.tree.leaves_with_path(space, is_leaf=lambda x: x is not space)
    parts = {jax.tree_util.keystr(path, simple=True): to_gymnasium(x) for path, x in children}
    if isinstance(space, tuple | list):
        return spaces.Tuple(parts.values())
    return spaces.Dict(parts)


def recorded_spaces(owner: HasSpaces) -> Spaces:
    """The spaces of a dataset, ours or Gymnasium's. It holds a `Masked` observation as a dict."""
    seen = recorded_space(owner.observation_space)
    storage = getattr(owner, "storage", None)  # A Minari dataset's.
    if layouts := storage and storage.metadata.get(LAYOUTS):
        parts, structure = flatten_space(seen)
        seen = structure.unflatten(map(with_layout, parts, json.loads(layouts)))
    return Spaces(seen, recorded_space(owner.action_space))


def recorded_space(space: Any) -> Space:
    """`space` in our form, whether it is ours or Gymnasium's."""
    leaves = jax.tree.leaves(space, is_leaf=is_leaf_space)
    gymnasium = sys.modules.get("gymnasium")
    if gymnasium is None or not all(isinstance(x, gymnasium.Space) for x in leaves):
        return space
    space = convert(space)
    has_mask = isinstance(space, dict) and space.keys() == {"obs", "legal"}
    return Masked(**space) if has_mask else space


def with_layout(space: Space, layout: str | Mapping[str, Any] | None) -> Space:
    """A converted `space` whose image has a `layout`."""
    if layout is None:
        return space
    if isinstance(space, Box) and isinstance(layout, str):
        return Box(space.low, space.high, space.shape, space.dtype, layout=layout)
    if isinstance(space, dict) and isinstance(layout, Mapping) and layout.keys() <= space.keys():
        return {name: with_layout(part, layout.get(name)) for name, part in space.items()}
    raise ValueError(
        f"`layout` must be a text for a `Box`, or a dict with some of the keys of a `Dict`. Got "
        f"{layout!r} for {describe(space)}."
    )


def _misfit(name: str, given: str, space: Any) -> ValueError:
    return ValueError(
        f"The environment gave an `{name}` with {given}, which does not fit its space {space}. "
        "Correct its `observation_space`, or what it returns."
    )


def encode(
    space: Any, value: Any, leading: tuple[int, ...], name: str = "obs", misfit: Misfit = _misfit
) -> Tree:
    """A checked copy of a Gymnasium value, in the space that `convert` gives."""
    spaces = sys.modules["gymnasium.spaces"]  # At each step, an `import` would take 2 µs.
    if isinstance(space, spaces.Dict):
        if not isinstance(value, dict) or value.keys() != space.keys():
            if isinstance(value, dict):
                given = f"the keys {sorted(value)}"
            else:
                given = "no keys"
            raise misfit(name, given, space)
        parts = {
            k: encode(part, value[k], leading, f"{name}[{k!r}]", misfit)
            for k, part in space.spaces.items()
        }
        if has_grid(space.spaces):
            parts["image"] = parts["image"].astype(_FLOAT32)
        return parts
    if isinstance(space, spaces.Tuple):
        if not isinstance(value, tuple | list) or len(value) != len(space):
            raise misfit(name, f"the value {value!r}", space)
        return tuple(
            encode(x, value[i], leading, f"{name}[{i}]", misfit) for i, x in enumerate(space)
        )
    if is_mission_space(space):
        return missions_of(space).encode_all(value, leading)
    given = np.asarray(value)
    if given.shape != (*leading, *space.shape):
        axes = len(leading) * (given.shape[: len(leading)] == leading)
        raise misfit(name, f"shape {given.shape[axes:]}", space)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _encode_discrete(space, given, leading, name, misfit)
    if given.dtype.kind not in "biuf":
        raise misfit(name, f"the value {value!r}", space)
    if given.dtype == (dtype := jax.dtypes.canonicalize_dtype(space.dtype)):
        return given.copy()
    with np.errstate(over="ignore"):
        array = given.astype(dtype)
    if array.dtype.kind == "f":
        kept = np.isinf(array) == np.isinf(given)
    else:
        kept = array == given
    if not kept.all():
        raise misfit(name, f"values of dtype {given.dtype} that {array.dtype} cannot hold", space)
    return array


def encode_each(space: Any, values: Sequence[NativeValue]) -> Tree:
    """`encode` for the values of several environments, joined along a leading axis."""
    try:
        joined = _joined(space, values)
        if space.dtype == _FLOAT32 == joined.dtype and joined.shape[1:] == space.shape:
            return joined
        return encode(space, joined, (len(values),))
    except ValueError:  # The slower way below names the value at fault.
        pass
    return jax.tree.map(lambda *xs: np.stack(xs), *(encode(space, x, ()) for x in values))


def _joined(space: Any, values: Sequence[NativeValue]) -> NativeValue:
    """`values` as a vector environment gives them, so that each part is checked only once."""
    if space.shape is not None:
        return np.array(values)
    spaces = sys.modules["gymnasium.spaces"]
    if isinstance(space, spaces.Dict):
        parts = space.spaces
        if all(isinstance(x, dict) and x.keys() == parts.keys() for x in values):
            return {name: _joined(part, [x[name] for x in values]) for name, part in parts.items()}
    elif isinstance(space, spaces.Tuple):
        if all(isinstance(x, tuple | list) and len(x) == len(space) for x in values):
            return tuple(map(_joined, space, zip(*values)))
    else:
        return values
    raise ValueError("A value lacks the parts of its space.")


def _encode_discrete(
    space: Any, given: np.ndarray, leading: tuple[int, ...], name: str, misfit: Misfit
) -> Tree:
    shifted = np.asarray(given - space.start)
    sizes = space.nvec if space.shape else space.n
    if given.dtype.kind not in "iub" or np.count_nonzero((shifted < 0) | (shifted >= sizes)):
        raise misfit(name, f"the value {np.array2string(given, threshold=20)}", space)
    array = given.astype(np.int32)
    if space.shape:
        return tuple(np.moveaxis(array.reshape(*leading, -1), -1, 0))
    return array


def decode(space: Any, value: NativeValue) -> Any:
    """The inverse of `encode`."""
    spaces = sys.modules["gymnasium.spaces"]
    match space:
        case spaces.Discrete():
            return np.asarray(value, space.dtype)[()]
        case spaces.Dict():
            return {name: decode(part, value[name]) for name, part in space.items()}
        case spaces.Tuple():
            return tuple(map(decode, space, value))
        case spaces.MultiDiscrete():
            joined = np.stack(value, -1)
            return joined.reshape(*joined.shape[:-1], *space.shape).astype(space.dtype)
        case spaces.Box() if space.dtype != value.dtype and space.dtype.kind == "f":
            # Our bounds are the space's, rounded to 32 bits, which may have moved them outwards.
            value = np.asarray(value)
            exact = np.where(value == space.high.astype(value.dtype), space.high, value)
            return np.where(value == space.low.astype(value.dtype), space.low, exact)
    return np.array(value, space.dtype)


def unbatch(values: Tree) -> Iterable[Tree]:
    """Each environment's part of the values that `decode` gave for several."""
    if isinstance(values, dict):
        return [dict(zip(values, row)) for row in zip(*map(unbatch, values.values()))]
    if isinstance(values, tuple):
        return list(zip(*map(unbatch, values)))
    return values


def row_of(info: Mapping[str, Any], i: int) -> dict[str, Any]:
    """One environment's part of a vector environment's info, where `_name` says who has `name`."""
    return {
        name: row_of(x, i) if isinstance(x, Mapping) else x[i]
        for name, x in info.items()
        if isinstance(x, Mapping) or ((isinstance(x, list) or getattr(x, "ndim", 0)) and i < len(x))
        if not (str(name).startswith("_") and name[1:] in info)
        if f"_{name}" not in info or info[f"_{name}"][i]
    }
