"""MuZero's model: its three networks, and what the search and the loss do with them."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..core._data import Step
from ..core._types import Action, Key, Obs, Scalar
from ..losses._two_hot import scalar_of
from ._q_learning import inputs


@final
class LatentModel(eqx.Module):
    """Networks `(representation, dynamics, prediction)`, with the ranges of their outputs."""

    networks: tuple[Callable[..., Any], ...]
    max_reward: Scalar
    max_value: Scalar

    def encode(self, obs: Obs) -> Array:
        return _normalize(self.networks[0](inputs(obs)))

    def advance(self, latent: Array, action: Action) -> tuple[Array, Array]:
        """The next latent state, and the logits of the reward."""
        latent, logits = self.networks[1](latent, action)
        return _normalize(latent), logits

    def step(self, latent: Array, action: Action, *, key: Key) -> tuple[Array, Step]:
        """As an environment's. It never ends, having learned that nothing pays after an end."""
        latent, logits = self.advance(latent, action)
        return latent, Step(latent, scalar_of(logits, self.max_reward), False, False)

    def predict(self, latent: Array) -> tuple[Array, Scalar]:
        """The logits of the policy, and the value."""
        policy, logits = self.networks[2](latent)
        return policy, scalar_of(logits, self.max_value)

    def value(self, obs: Obs) -> Scalar:
        return self.predict(self.encode(obs))[1]

    def unroll(self, obs: Obs, actions: Action) -> tuple[Array, Array, Array, Array]:
        """The latent states along `actions`, and the logits of rewards, policies and values.

        Each step halves the gradient that passes back through it.
        """

        def step(latent: Array, action: Action) -> tuple[Array, tuple[Array, Array]]:
            latent, reward = self.advance(latent, action)
            return (latent + jax.lax.stop_gradient(latent)) / 2, (latent, reward)

        first = self.encode(obs)
        _, (later, rewards) = jax.lax.scan(step, first, actions)
        policies, values = jax.vmap(self.networks[2])(jnp.concatenate([first[None], later]))
        return later, rewards, policies, values


def _normalize(latent: Array) -> Array:
    """Mean 0 and variance 1 over its entries, so that it keeps its scale however far it unrolls."""
    centred = latent - latent.mean()
    return centred * jax.lax.rsqrt(jnp.mean(centred**2) + 1e-6)
