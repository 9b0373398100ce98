"""The three networks of a model that plans on latent states."""

import math
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core._spaces import Discrete, Space
from ..support._arguments import as_count
from ..support._types import Action, Count, Counts, Initializer, Key, Obs
from ._bounds import Bounds
from ._mlp import MLP, with_small_output
from ._network import AbstractNetwork
from ._roles import BodyFunction, EncoderFunction


@final
class Representation(AbstractNetwork):
    """Maps an observation to a latent vector.

    By default `hidden` is `(64,)`, or none after a `body`.

    Args:
        observation_space: Any space.
        latent_size: The length of the vector.
        encoder: As for `QNetwork`, and so are `body` and `hidden`.
        conv_norm: Likewise, and so is `weight_init`.
        key: For the initial weights.
    """

    def __init__(
        self,
        observation_space: Space,
        *,
        latent_size: Count = 32,
        encoder: EncoderFunction | None = None,
        body: BodyFunction | None = None,
        hidden: Counts | None = None,
        conv_norm: bool = False,
        weight_init: Initializer | None = None,
        key: Key,
    ):
        size = as_count(latent_size, "latent_size")
        self._build(
            observation_space,
            size,
            encoder,
            body,
            hidden,
            key,
            usual_hidden=(64,),
            weight_init=weight_init,
            conv_norm=conv_norm,
        )

    def __call__(self, obs: Obs, *, key: Key | None = None) -> Float[Array, " latent"]:
        return self._outputs(obs, key)


@final
class LatentDynamics(eqx.Module):
    """Maps a latent vector and an action to the next vector, and logits of the reward.

    One `MLP` gives the change of the vector and the logits.

    Args:
        action_space: A `Discrete` space, or a bounded `Box` of floats.
        num_atoms: The number of logits.

    `latent_size`, `hidden` and `key` are as for `Representation`.
    """

    mlp: MLP
    _bounds: Bounds | None
    _action_size: int = eqx.field(static=True)

    def __init__(
        self,
        action_space: Space,
        *,
        latent_size: Count = 32,
        hidden: Counts = (64, 64),
        num_atoms: Count = 21,
        key: Key,
    ):
        if isinstance(action_space, Discrete):
            self._bounds = None
            self._action_size = action_space.n
        else:
            self._bounds = Bounds(action_space, "LatentDynamics")
            self._action_size = self._bounds.size
        size = as_count(latent_size, "latent_size")
        atoms = as_count(num_atoms, "num_atoms", 2)
        mlp = MLP(size + self._action_size, size + atoms, hidden=hidden, key=key)
        self.mlp = with_small_output(mlp)

    def __call__(
        self, latent: Float[Array, " latent"], action: Action
    ) -> tuple[Float[Array, " latent"], Float[Array, " atoms"]]:
        if self._bounds is None:
            code = jax.nn.one_hot(action, self._action_size, dtype=latent.dtype)
        else:
            code = self._bounds.to_unit(action)
        # The action has few entries beside the latent's many, so scale it up to equal influence.
        gain = math.sqrt(len(latent) / len(code))
        outputs = self.mlp(jnp.concatenate([latent, gain * code]))
        return latent + outputs[: len(latent)], outputs[len(latent) :]


@final
class Prediction(eqx.Module):
    """Maps a latent vector to logits of the policy and of the value, by one `MLP`.

    The policy's are `[actions]`, or `[dimensions, num_bins]` for continuous actions.

    Args:
        num_bins: Into how many evenly spaced values each dimension of a `Box` is divided.

    The other arguments are those of `LatentDynamics`.
    """

    mlp: MLP
    _policy_shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        action_space: Space,
        *,
        latent_size: Count = 32,
        hidden: Counts = (64, 64),
        num_atoms: Count = 41,
        num_bins: Count = 7,
        key: Key,
    ):
        if isinstance(action_space, Discrete):
            self._policy_shape = (action_space.n,)
        else:
            dimensions = Bounds(action_space, "Prediction").size
            self._policy_shape = dimensions, as_count(num_bins, "num_bins", 2)
        outputs = math.prod(self._policy_shape) + as_count(num_atoms, "num_atoms", 2)
        size = as_count(latent_size, "latent_size")
        self.mlp = with_small_output(MLP(size, outputs, hidden=hidden, key=key))

    def __call__(
        self, latent: Float[Array, " latent"]
    ) -> tuple[Float[Array, "..."], Float[Array, " atoms"]]:
        policy, value = jnp.split(self.mlp(latent), [math.prod(self._policy_shape)])
        return policy.reshape(self._policy_shape), value
