"""From the values of a team's agents to the value of the team."""

import abc
from typing import Any, ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..backend._random import split
from ..core._images import has_image
from ..core._spaces import Space
from ..support._arguments import as_count
from ..support._types import ComputeDtype, Count, Counts, Initializer, Key, Obs, Scalar
from ._encoder import Encoder
from ._mlp import MLP


class AbstractMixer(eqx.Module):
    """The `mixer` of `QMIX`. Its result must never fall as an agent's value rises.

    Each agent's best action is then its part of the team's best.
    """

    reads_world: ClassVar[bool] = True
    """If not, it is given `None` as the world, and the buffer stores none."""

    @abc.abstractmethod
    def __call__(self, values: Float[Array, " agents"], world: Obs) -> Scalar:
        """The team's value. `world` is a value of `critic_space(env)["world"]`."""


@final
class SumMixer(AbstractMixer):
    """The sum of the agents' values, as in VDN (Sunehag et al., 2018)."""

    reads_world = False

    def __call__(self, values: Float[Array, " agents"], world: Obs) -> Scalar:
        return values.sum()


@final
class MonotonicMixer(AbstractMixer):
    """QMIX's mixing network (Rashid et al., 2018): `|w2| . elu(values @ |w1| + b1) + b2`.

    Two hypernetworks compute the weights and the biases from the world's state. Unlike the paper's,
    they have layer norm, and `|w2|` is scaled to a sum of 1. Otherwise the value grows with the
    cube of an unfamiliar input, and training diverges where episodes end by a time limit.

    Args:
        world_space: That of the state: `critic_space(env)["world"]`.
        num_agents: How many values it mixes.
        width: The length of `b1`.
        hidden: The hidden layers of the hypernetworks.
        conv_norm: As for `QNetwork`, if the state has an image.
        weight_init: As for `QNetwork`.
        compute_dtype: Likewise.
        key: Seeds the weights.
    """

    encoder: Encoder
    weights: MLP
    biases: MLP
    num_agents: int = eqx.field(static=True)

    def __init__(
        self,
        world_space: Space,
        num_agents: Count,
        *,
        width: Count = 32,
        hidden: Counts = (64,),
        conv_norm: bool = False,
        weight_init: Initializer | None = None,
        compute_dtype: ComputeDtype = None,
        key: Key,
    ):
        encoder_key, weights_key, biases_key = split(key, 3)
        width = as_count(width, "width")
        layers: dict[str, Any] = {"weight_init": weight_init, "compute_dtype": compute_dtype}
        self.num_agents = as_count(num_agents, "num_agents")
        conv_norm = conv_norm and has_image(world_space)
        self.encoder = Encoder(
            world_space, conv_norm=conv_norm, privileged=True, **layers, key=encoder_key
        )
        size = self.encoder.size
        layers |= {"hidden": hidden, "layer_norm": True}
        num_weights = (self.num_agents + 1) * width
        self.weights = MLP(size, num_weights, **layers, key=weights_key)
        self.biases = MLP(size, width + 1, **layers, key=biases_key)

    def __call__(self, values: Float[Array, " agents"], world: Obs) -> Scalar:
        if len(values) != self.num_agents:
            raise ValueError(
                f"The mixer was built for {self.num_agents} agents, but the team has "
                f"{len(values)}: give it that `num_agents`."
            )
        features = self.encoder(world)
        weights = jnp.abs(self.weights(features)).reshape(self.num_agents + 1, -1)
        biases = self.biases(features)
        hidden = jax.nn.elu(jnp.sum(values[:, None] * weights[:-1], 0) + biases[:-1])
        return jnp.sum(hidden * weights[-1]) / (weights[-1].sum() + 1e-8) + biases[-1]
