"""A network that chooses discrete actions."""

from typing import final

import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, Integer

from ..core._random import fused
from ..core._spaces import mask_logits, num_actions, unmask
from ..core._types import Activation, Counts, Key, Obs, Scalar, Space
from ._mlp import with_small_output
from ._network import AbstractNetwork, DefaultWidths
from ._roles import BodyFunction, EncoderFunction


@final
class CategoricalActor(AbstractNetwork):
    """A softmax over discrete actions, at first nearly uniform. Illegal ones get no probability.

    Args:
        observation_space: Any space. If it is `Masked`, the mask is respected.
        action_space: A `Discrete` space.
        encoder: As for `QNetwork`, and so are `body` and `hidden`.
        activation: Applied after each hidden layer.
        key: For the initial weights.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        encoder: EncoderFunction | None = None,
        body: BodyFunction | None = None,
        hidden: Counts = DefaultWidths((64, 64)),
        activation: Activation = jax.nn.relu,
        key: Key,
    ):
        actions = num_actions(action_space, "CategoricalActor")
        self._build(observation_space, actions, encoder, body, hidden, key, activation=activation)
        self.mlp = with_small_output(self.mlp)

    def log_probs(self, obs: Obs, *, key: Key | None = None) -> Float[Array, " actions"]:
        """The log-probability of each action."""
        return jax.nn.log_softmax(mask_logits(self._outputs(obs, key), unmask(obs)[1]))

    def __call__(self, obs: Obs, *, key: Key | None = None) -> Integer[Array, ""]:
        """The likeliest action. It ignores `key`."""
        return jnp.argmax(self.log_probs(obs)).astype(jnp.int32)

    def propose(self, obs: Obs, *, key: Key) -> tuple[Array, Integer[Array, ""], Scalar]:
        """A drawn action, the same again as the draw for `assess`, and its log-probability."""
        log_probs = self.log_probs(obs)
        action = jr.categorical(fused(key), log_probs).astype(jnp.int32)
        return action, action, _of_action(log_probs, action)

    def assess(
        self, obs: Obs, draw: Integer[Array, ""], *, key: Key | None = None
    ) -> tuple[Scalar, Scalar]:
        """The log-probability of an earlier `draw`, and the entropy. A key turns dropout on."""
        log_probs = self.log_probs(obs, key=key)
        return _of_action(log_probs, draw), -jnp.sum(jnp.exp(log_probs) * log_probs)


def _of_action(log_probs: Array, action: Array) -> Scalar:
    return jnp.where(jnp.arange(len(log_probs)) == action, log_probs, 0).sum()
