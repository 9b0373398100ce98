"""A network that values observations."""

from typing import final

import jax

from ..core._types import Activation, Counts, Key, Obs, Scalar, Space
from ._network import AbstractNetwork, DefaultWidths
from ._roles import BodyFunction, EncoderFunction


@final
class ValueNetwork(AbstractNetwork):
    """The value of one observation, as a scalar.

    Args:
        observation_space: Any space.
        encoder: As for `QNetwork`, and so are `body` and `hidden`.
        layer_norm: Whether the hidden layers are normalised.
        activation: Applied after each hidden layer.
        key: For the initial weights.
    """

    def __init__(
        self,
        observation_space: Space,
        *,
        encoder: EncoderFunction | None = None,
        body: BodyFunction | None = None,
        hidden: Counts = DefaultWidths((64, 64)),
        layer_norm: bool = False,
        activation: Activation = jax.nn.relu,
        key: Key,
    ):
        layers = {"layer_norm": layer_norm, "activation": activation}
        self._build(observation_space, 1, encoder, body, hidden, key, **layers)

    def __call__(self, obs: Obs, *, key: Key | None = None) -> Scalar:
        return self._outputs(obs, key)[0]
