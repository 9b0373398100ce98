"""A head that scores each action from its own row of the observation."""

import itertools
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..backend._random import split
from ..support._types import Activation, Initializer, Key
from ._encoder import Encoder
from ._mlp import AbstractActivated, Linear

_WIDTH = 32
_FEWEST_ITEMS = 8  # Fewer are soon learned one by one, and more often match a shape by chance.


@final
class ItemHead(AbstractActivated):
    """One small network for all actions, where each picks an item that the observation describes.

    A dense layer has to learn for every action anew which inputs belong to it. This one is given
    an item's own features beside those that belong to no item, so every choice teaches it.
    """

    own: Linear
    common: Linear | None
    output: Linear
    activation: Activation = eqx.field(static=True)
    num_items: int = eqx.field(static=True)
    sizes: tuple[int, ...] = eqx.field(static=True)  # Of each part of the encoder's features.
    has_rows: tuple[bool, ...] = eqx.field(static=True)

    def __init__(
        self,
        encoder: Encoder,
        num_items: int,
        out_size: int,
        *,
        activation: Activation,
        weight_init: Initializer | None,
        key: Key,
    ):
        self.activation = activation
        self.num_items = num_items
        self.sizes = tuple(part.size for part in encoder._parts)
        self.has_rows = _parts_with_rows(encoder, num_items)
        in_rows = sum(itertools.compress(self.sizes, self.has_rows))
        own_key, common_key, output_key = split(key, 3)
        self.own = Linear(in_rows // num_items, _WIDTH, weight_init=weight_init, key=own_key)
        self.common = None
        if others := encoder.size - in_rows:
            self.common = Linear(
                others, _WIDTH, weight_init=weight_init, use_bias=False, key=common_key
            )
        output = Linear(_WIDTH, out_size, key=output_key)
        self.output = jax.tree.map(jnp.zeros_like, output)  # At first no item is preferred.

    def __call__(self, features: Float[Array, " size"]) -> Float[Array, "items out_size"]:
        rows = []
        others = []
        parts = jnp.split(features, list(itertools.accumulate(self.sizes[:-1])))
        for part, has_rows in zip(parts, self.has_rows):
            if has_rows:
                rows.append(part.reshape(self.num_items, -1))
            else:
                others.append(part)
        if self.common is None:
            common = 0
        else:
            common = self.common(jnp.concatenate(others))

        def score(row: Array) -> Array:
            return self.output(self.activation(self.own(row) + common))

        return jax.vmap(score)(jnp.concatenate(rows, axis=1))


def describes_items(encoder: Encoder, num_actions: int) -> bool:
    return num_actions >= _FEWEST_ITEMS and any(_parts_with_rows(encoder, num_actions))


def _parts_with_rows(encoder: Encoder, num_items: int) -> tuple[bool, ...]:
    return tuple(
        part.size > 0 and part.conv is None and part.shape[:1] == (num_items,)
        for part in encoder._parts
    )
