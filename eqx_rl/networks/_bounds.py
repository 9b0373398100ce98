"""Mapping between boxes of actions and one vector in [-1, 1]."""

import math
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from ..core._spaces import Box, Space, continuous_parts, flatten_space
from ..support._tracing import is_traced
from ..support._tree import TreeDef, conform, default_float
from ..support._types import Action, Scalar, Tree


@final
class Bounds(eqx.Module):
    """The bounds of a continuous action space, as part of a network.

    They are leaves, so that members may differ in them. They are kept as the integers with the
    same bits, so that no optimiser, ours or a user's, takes them for weights and decays them.

    The boxes of a dict or tuple are joined into one vector, which `shape` and `dtype` describe.
    """

    _bits: Integer[Array, "*members 2 size"]
    shape: tuple[int, ...] = eqx.field(static=True)
    dtype: np.dtype = eqx.field(static=True)
    _parts: tuple[jax.ShapeDtypeStruct, ...] = eqx.field(static=True)
    _structure: TreeDef | None = eqx.field(static=True)

    def __init__(self, action_space: Space, user: str):
        boxes = continuous_parts(action_space, user)
        is_whole = isinstance(action_space, Box)
        if is_whole:
            self.dtype = boxes[0].dtype
        else:
            self.dtype = np.dtype(default_float())
        ends = [jnp.stack([jnp.ravel(box.low), jnp.ravel(box.high)]) for box in boxes]
        bounds = jnp.concatenate([x.astype(self.dtype) for x in ends], 1)
        self._bits = jax.lax.bitcast_convert_type(bounds, f"int{8 * self.dtype.itemsize}")
        self.shape = boxes[0].shape if is_whole else bounds.shape[1:]
        self._parts = tuple(jax.ShapeDtypeStruct(box.shape, box.dtype) for box in boxes)
        if is_whole:
            self._structure = None
        else:
            self._structure = TreeDef(flatten_space(action_space)[1])

    @property
    def size(self) -> int:
        return self._bits.shape[-1]

    def _low_high(self) -> tuple[Array, Array]:
        low, high = jax.lax.bitcast_convert_type(self._bits, self.dtype).astype(default_float())
        return low, high

    def _as_action(self, parts: list[Tree]) -> Action:
        if self._structure is None:
            return parts[0]
        return self._structure.unflatten(parts)

    def from_unit(self, unit: Float[Array, " size"]) -> Action:
        """The action at `unit`, a point of [-1, 1]. Rounding never takes it out of bounds."""
        low, high = self._low_high()
        action = (low + high) / 2 + (high - low) / 2 * unit
        action = jnp.where(action > high, high, jnp.where(action < low, low, action))
        ends = np.cumsum([math.prod(x.shape) for x in self._parts[:-1]], dtype=int)
        pairs = zip(jnp.split(action, ends), self._parts)
        return self._as_action([x.reshape(like.shape).astype(like.dtype) for x, like in pairs])

    def to_unit(self, action: Action) -> Float[Array, " size"]:
        low, high = self._low_high()
        like = [jax.ShapeDtypeStruct(x.shape, default_float()) for x in self._parts]
        parts = jax.tree.leaves(conform(action, self._as_action(like), "action"))
        joined = jnp.concatenate([x.ravel() for x in parts])
        return (2 * joined - low - high) / jnp.where(high > low, high - low, 1)

    def _known_actions(self) -> Space:
        """The space. Bounds that are traced are left open."""
        if is_traced(self._bits):
            return self._as_action([Box(-np.inf, np.inf, x.shape, x.dtype) for x in self._parts])
        ends = np.cumsum([math.prod(x.shape) for x in self._parts[:-1]], dtype=int)
        pairs = zip(np.split(np.asarray(self._bits).view(self.dtype), ends, 1), self._parts)
        return self._as_action(
            [Box(*x.reshape(2, *like.shape), dtype=like.dtype) for x, like in pairs]
        )

    def log_scale(self) -> Scalar:
        """How much more entropy an action has in its own units than in [-1, 1]."""
        low, high = self._low_high()
        return jnp.log(jnp.where(high > low, (high - low) / 2, 1)).sum()
