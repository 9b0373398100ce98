"""Translating Gymnasium's spaces, and values in them. Gymnasium is imported by the caller."""

from typing import Any

import jax
import numpy as np

from ..core._spaces import Box, Discrete
from ..core._types import Space, Tree


def convert(space: Any) -> Space:
    """Our form of a Gymnasium space. Discrete values are shifted to start at 0."""
    from gymnasium import spaces

    match space:
        case spaces.Box():
            return Box(space.low, space.high, space.shape, space.dtype)
        case spaces.Discrete():
            return Discrete(space.n)
        case spaces.MultiBinary():
            return Box(0, 1, space.shape, space.dtype)
        case spaces.MultiDiscrete():
            return tuple(Discrete(n) for n in space.nvec.ravel())
        case spaces.Dict():
            return {name: convert(part) for name, part in space.items()}
        case spaces.Tuple():
            return tuple(map(convert, space))
    raise TypeError(
        f"Gymnasium's {type(space).__name__} space is not supported, since its values are not "
        "arrays of one shape. Wrap the environment so that it uses Box, Discrete, MultiDiscrete, "
        "MultiBinary, Dict or Tuple."
    )


def encode(space: Any, value: Any, leading: tuple[int, ...], name: str = "obs") -> Tree:
    """A checked copy of a Gymnasium value, in the space that `convert` gives."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        if not isinstance(value, dict) or value.keys() != space.keys():
            given = f"the keys {sorted(value)}" if isinstance(value, dict) else "no keys"
            raise _misfit(name, given, space)
        return {k: encode(part, value[k], leading, f"{name}[{k!r}]") for k, part in space.items()}
    if isinstance(space, spaces.Tuple):
        if not isinstance(value, tuple | list) or len(value) != len(space):
            raise _misfit(name, f"the value {value!r}", space)
        return tuple(encode(x, value[i], leading, f"{name}[{i}]") for i, x in enumerate(space))
    given = np.asarray(value)
    if given.shape != (*leading, *space.shape):
        raise _misfit(name, f"shape {given.shape[len(leading) :]}", space)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _encode_discrete(space, given, leading, name)
    array = given.astype(jax.dtypes.canonicalize_dtype(space.dtype))
    if array.dtype.kind != "f" and not np.array_equal(array, given):
        raise _misfit(name, f"values of dtype {given.dtype} that {array.dtype} cannot hold", space)
    return array


def _encode_discrete(space: Any, given: np.ndarray, leading: tuple[int, ...], name: str) -> Tree:
    shifted = np.asarray(given - space.start)
    sizes = space.nvec if space.shape else space.n
    if given.dtype.kind not in "iub" or not np.all((shifted >= 0) & (shifted < sizes)):
        raise _misfit(name, f"the value {given}", space)
    array = shifted.astype(np.int32)
    return tuple(np.moveaxis(array.reshape(*leading, -1), -1, 0)) if space.shape else array


def decode(space: Any, value: Tree) -> Any:
    """The inverse of `encode`."""
    from gymnasium import spaces

    match space:
        case spaces.Dict():
            return {name: decode(part, value[name]) for name, part in space.items()}
        case spaces.Tuple():
            return tuple(map(decode, space, value))
        case spaces.MultiDiscrete():
            joined = np.stack(value, -1)
            return joined.reshape(*joined.shape[:-1], *space.shape) + space.start
        case spaces.Discrete():
            return np.asarray(value) + space.start
    return np.array(value, space.dtype)


def _misfit(name: str, given: str, space: Any) -> ValueError:
    return ValueError(
        f"The environment gave an `{name}` with {given}, which does not fit its space {space}. "
        "Correct its `observation_space`, or what it returns."
    )
