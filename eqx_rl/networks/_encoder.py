"""From an observation of any space to a vector."""

import math
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..backend._random import split
from ..core._calls import call, extra_key
from ..core._data import unmask
from ..core._images import layout_of
from ..core._spaces import Box, Discrete, Space, flatten_space
from ..support._tracing import is_traced
from ..support._tree import TreeDef, conform, default_float, nodes_in
from ..support._types import ComputeDtype, Initializer, Key, Network, Networks, Obs
from ._conv import ConvEncoder
from ._mlp import as_compute_dtype


@final
class _LeafEncoder(eqx.Module):
    conv: ConvEncoder | None
    size: int = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    one_hot: bool = eqx.field(static=True)
    scale: float = eqx.field(static=True)
    start: int = eqx.field(static=True, default=0)

    def __init__(
        self,
        space: Box | Discrete,
        dtype: np.dtype | None,
        *,
        privileged: bool,
        key: Key,
        **layers: Any,
    ):
        self.shape = space.shape
        self.conv = None
        self.scale = 1.0
        self.start = 0
        self.one_hot = isinstance(space, Discrete)
        if isinstance(space, Discrete):
            self.size = space.n
            self.start = space.start
            return
        if space.privileged and not privileged:
            self.size = 0
            return
        if (layout := layout_of(space)) != "flat":
            self.conv = ConvEncoder(space.shape, layout, dtype, **layers, key=key)
        if self.conv is None:
            self.size = math.prod(space.shape)
        else:
            self.size = self.conv.size
        if space.dtype == np.uint8:
            self.scale = 1 / max(_byte_limit(space), 1)

    def expected(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, jnp.int32 if self.one_hot else default_float())

    def __call__(self, x: Array) -> Float[Array, " size"]:
        if not self.size:
            return jnp.zeros(0, default_float())
        if self.one_hot:
            if not is_traced(x) and not 0 <= int(x) - self.start < self.size:
                raise ValueError(
                    f"The observation {int(x)} is not in its `Discrete` space, which has "
                    f"{self.start} to {self.start + self.size - 1}."
                )
            return jax.nn.one_hot(x - self.start, self.size, dtype=default_float())
        x = x * self.scale
        return x.ravel() if self.conv is None else self.conv(x)


def _byte_limit(space: Box) -> int:
    if is_traced(space.high):
        limit = space._byte_limit
    else:
        limit = int(np.max(space.high))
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
    | `Box` with a `layout` | as that says; frames and channels are all input channels |
    | `Box` whose shape is that of an image, or of a stack of them | convolutions |
    | any other `Box` | flattened |
    | `Box` that is `privileged` | left out, unless `privileged=True`, as for a critic |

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
        privileged: bool = False,
        key: Key,
    ):
        spaces, structure = flatten_space(unmask(observation_space)[0])
        self._structure = TreeDef(structure)
        keys = split(key, len(spaces))
        dtype = as_compute_dtype(compute_dtype)
        layers = {"conv_norm": conv_norm, "weight_init": weight_init, "privileged": privileged}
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

    def _known_space(self) -> Space:
        """The space, with its boxes left open."""
        return self._structure.unflatten(
            Discrete(x.size, start=x.start) if x.one_hot else Box(-math.inf, math.inf, x.shape)
            for x in self._parts
        )

    def __call__(self, obs: Obs, *, key: Key | None = None) -> Float[Array, " size"]:
        expected = self._structure.unflatten([part.expected() for part in self._parts])
        leaves = jax.tree.leaves(conform(unmask(obs)[0], expected, "obs"))
        return jnp.concatenate([part(leaf) for part, leaf in zip(self._parts, leaves)])


def reads_starts(networks: Networks) -> bool:
    """Whether an encoder among `networks` counts a `Discrete` part from another number than 0."""
    return any(part.start for part in nodes_in(networks, _LeafEncoder))


def network_inputs(obs: Obs) -> Obs:
    """An observation as arrays, without its mask of legal actions."""
    return jax.tree.map(jnp.asarray, unmask(obs)[0])


def encode(encoder: Network, obs: Obs, key: Key | None) -> Array:
    if isinstance(encoder, Encoder):
        return encoder(obs)
    return call(encoder, network_inputs(obs), key=extra_key(key, "encoder"))
