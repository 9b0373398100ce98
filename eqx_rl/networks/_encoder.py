"""From an observation of any space to a vector."""

import math
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..core._images import layout_of
from ..core._precision import as_compute_dtype
from ..core._random import split
from ..core._spaces import Box, Discrete, Space, flatten_space, unmask
from ..core._structure import conform
from ..core._tracing import is_traced
from ..core._tree import TreeDef
from ..core._types import ComputeDtype, Initializer, Key, Obs, Tree, default_float
from ._conv import ConvEncoder


@final
class _LeafEncoder(eqx.Module):
    conv: ConvEncoder | None
    size: int = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    one_hot: bool = eqx.field(static=True)
    scale: float = eqx.field(static=True)

    def __init__(self, space: Box | Discrete, dtype: np.dtype | None, *, key: Key, **layers: Tree):
        self.shape = space.shape
        self.one_hot = isinstance(space, Discrete)
        layout = "flat" if isinstance(space, Discrete) else layout_of(space)
        is_flat = layout == "flat"
        self.conv = None if is_flat else ConvEncoder(space.shape, layout, dtype, **layers, key=key)
        if isinstance(space, Discrete):
            self.size, self.scale = space.n, 1.0
        else:
            self.size = math.prod(space.shape) if self.conv is None else self.conv.size
            self.scale = 1 / max(_byte_limit(space), 1) if space.dtype == np.uint8 else 1.0

    def expected(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, jnp.int32 if self.one_hot else default_float())

    def __call__(self, x: Array) -> Float[Array, " size"]:
        if self.one_hot:
            if not is_traced(x) and not 0 <= int(x) < self.size:
                raise ValueError(
                    f"The observation {int(x)} is not in `Discrete({self.size})`, which starts at "
                    "0. Convert one that comes straight from Gymnasium with `env.encode(obs)`."
                )
            return jax.nn.one_hot(x, self.size, dtype=default_float())
        x = x * self.scale
        return x.ravel() if self.conv is None else self.conv(x)


def _byte_limit(space: Box) -> int:
    limit = space._byte_limit if is_traced(space.high) else int(np.max(space.high))
    if limit is None:
        raise TypeError(
            "The scale of a uint8 observation comes from its upper bound, which is traced here. "
            "Give the `Box` a plain number or a NumPy array as `high`."
        )
    return limit


@final
class Encoder(eqx.Module):
    """Turns one observation into one vector, by joining an encoding of each part of its space.

    | Part | Encoding |
    |---|---|
    | `Discrete` | one-hot |
    | `Box` of shape `[height, width, channels]`, at least 3 by 3 | convolutions |
    | `Box` of up to 16 frames `[channels, height, width]`, at least 36 by 36 | convolutions |
    | `Box` with a `layout` | as that says; frames and channels are all input channels |
    | any other `Box` | flattened |

    uint8 values are first divided by their upper bound. Dicts are read in the order of their
    sorted keys. The legal actions of a `Masked` observation are left out. `conv_norm`,
    `weight_init` and `compute_dtype` are as for `QNetwork`, and apply to the convolutions.
    """

    _parts: tuple[_LeafEncoder, ...]
    _structure: TreeDef = eqx.field(static=True)

    def __init__(
        self,
        observation_space: Space,
        *,
        conv_norm: bool = False,
        weight_init: Initializer | None = None,
        compute_dtype: ComputeDtype = None,
        key: Key,
    ):
        spaces, structure = flatten_space(unmask(observation_space)[0])
        self._structure = TreeDef(structure)
        keys, dtype = split(key, len(spaces)), as_compute_dtype(compute_dtype)
        layers = {"conv_norm": conv_norm, "weight_init": weight_init}
        self._parts = tuple(_LeafEncoder(x, dtype, **layers, key=k) for x, k in zip(spaces, keys))
        if conv_norm and not self._convolves:
            raise ValueError("`conv_norm` is for images, and the space has none: leave it out.")

    @property
    def _convolves(self) -> bool:
        return any(part.conv is not None for part in self._parts)

    @property
    def size(self) -> int:
        """The length of the vector."""
        return sum(part.size for part in self._parts)

    def __call__(self, obs: Obs, *, key: Key | None = None) -> Float[Array, " size"]:
        expected = self._structure.unflatten([part.expected() for part in self._parts])
        leaves = jax.tree.leaves(conform(unmask(obs)[0], expected, "obs"))
        return jnp.concatenate([part(leaf) for part, leaf in zip(self._parts, leaves)])
