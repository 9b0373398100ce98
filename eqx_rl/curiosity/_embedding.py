"""The small network in which a bonus compares observations."""

from typing import final

import equinox as eqx
from jaxtyping import Array, Float

from ..backend._random import split
from ..core._spaces import Space
from ..networks._encoder import Encoder
from ..networks._mlp import MLP
from ..support._types import Count, Counts, Key, Obs


@final
class Embedding(eqx.Module):
    """An `Encoder` and an `MLP`: from an observation of any space to `size` features."""

    encoder: Encoder
    mlp: MLP

    def __init__(self, observation_space: Space, size: Count, *, hidden: Counts, key: Key):
        encoder_key, mlp_key = split(key)
        self.encoder = Encoder(observation_space, key=encoder_key)
        self.mlp = MLP(self.encoder.size, size, hidden=hidden, key=mlp_key)

    def __call__(self, obs: Obs) -> Float[Array, " size"]:
        return self.mlp(self.encoder(obs))
