"""MuZero's model: its three networks, and what the search and the loss do with them."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..backend._random import split
from ..core._calls import call
from ..core._data import Step
from ..core._weights import detach
from ..losses._two_hot import from_two_hot
from ..networks._encoder import network_inputs
from ..support._types import Action, Key, Network, Obs, Scalar


@final
class LatentModel(eqx.Module):
    """Networks `(representation, dynamics, prediction)`, with the ranges of their outputs."""

    networks: tuple[Network, ...]
    max_reward: Scalar
    max_value: Scalar

    def encode(self, obs: Obs, key: Key | None = None) -> Array:
        return _normalize(call(self.networks[0], network_inputs(obs), key=key))

    def advance(self, latent: Array, action: Action, key: Key | None = None) -> tuple[Array, Array]:
        """The next latent state, and the logits of the reward."""
        latent, logits = call(self.networks[1], latent, action, key=key)
        return _normalize(latent), logits

    def step(self, latent: Array, action: Action, *, key: Key) -> tuple[Array, Step]:
        """Steps like an environment. It never ends: it learns a reward of 0 after an end."""
        latent, logits = self.advance(latent, action)
        return latent, Step(latent, from_two_hot(logits, self.max_reward), False, False)

    def predict(self, latent: Array) -> tuple[Array, Scalar]:
        """The logits of the policy, and the value."""
        policy, logits = call(self.networks[2], latent)
        return policy, from_two_hot(logits, self.max_value)

    def value(self, obs: Obs) -> Scalar:
        return self.predict(self.encode(obs))[1]

    def unroll(self, obs: Obs, actions: Action, key: Key) -> tuple[Array, Array, Array, Array]:
        """The latent states along `actions`, and the logits of rewards, policies and values.

        Each step halves the gradient that passes back through it.
        """

        def step(latent: Array, given: tuple[Action, Key]) -> tuple[Array, tuple[Array, Array]]:
            latent, reward = self.advance(latent, *given)
            return (latent + detach(latent)) / 2, (latent, reward)

        keys = split(key, (2, len(actions) + 1))
        first = self.encode(obs, keys[0, 0])
        _, (later, rewards) = jax.lax.scan(step, first, (actions, keys[0, 1:]))
        predict = jax.vmap(lambda latent, key: call(self.networks[2], latent, key=key))
        policies, values = predict(jnp.concatenate([first[None], later]), keys[1])
        return later, rewards, policies, values


def _normalize(latent: Array) -> Array:
    """Mean 0 and variance 1 over its entries, so that it keeps its scale however far it unrolls."""
    centred = latent - latent.mean()
    return centred * jax.lax.rsqrt(jnp.mean(centred**2) + 1e-6)
