"""Mapping between a box of actions and [-1, 1]."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from ..core._spaces import Box, Space, continuous_actions
from ..core._structure import conform
from ..core._types import Action, default_float


@final
class Bounds(eqx.Module):
    """The bounds of a continuous action space, as part of a network.

    They are leaves, so that members may differ in them. They are kept as the integers with the
    same bits, so that no optimiser, ours or a user's, takes them for weights and decays them.
    """

    _bits: Integer[Array, "*members 2 size"]
    shape: tuple[int, ...] = eqx.field(static=True)
    dtype: np.dtype = eqx.field(static=True)

    def __init__(self, action_space: Space, user: str):
        box: Box = continuous_actions(action_space, user)
        self.shape, self.dtype = box.shape, box.dtype
        bounds = jnp.stack([jnp.ravel(box.low), jnp.ravel(box.high)])
        self._bits = jax.lax.bitcast_convert_type(bounds, f"int{8 * box.dtype.itemsize}")

    @property
    def size(self) -> int:
        return self._bits.shape[-1]

    def _low_high(self) -> tuple[Array, Array]:
        low, high = jax.lax.bitcast_convert_type(self._bits, self.dtype).astype(default_float())
        return low, high

    def from_unit(self, unit: Float[Array, " size"]) -> Float[Array, "..."]:
        """The action at `unit`, a point of [-1, 1]. Rounding never takes it out of bounds."""
        low, high = self._low_high()
        action = (low + high) / 2 + (high - low) / 2 * unit
        action = jnp.where(action > high, high, jnp.where(action < low, low, action))
        return action.reshape(self.shape).astype(self.dtype)

    def to_unit(self, action: Action) -> Float[Array, " size"]:
        low, high = self._low_high()
        action = conform(action, jax.ShapeDtypeStruct(self.shape, default_float()), "action")
        return (2 * action.ravel() - low - high) / jnp.where(high > low, high - low, 1)
