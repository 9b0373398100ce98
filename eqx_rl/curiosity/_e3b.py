"""The episodic bonus of E3B."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..backend._random import split
from ..core._data import Transition
from ..core._learner import Learner, Schedule
from ..core._spaces import Space
from ..networks._action_vectors import ActionVectors
from ..networks._mlp import MLP
from ..support._arguments import as_coefficient, as_count
from ..support._tree import default_float, replace
from ..support._types import Coefficient, Count, Counts, Key, Number, Scalar
from ._bonus import AbstractBonus
from ._embedding import Embedding


@final
class E3B(AbstractBonus):
    """Exploration by elliptical episodic bonuses (Henaff et al., 2022).

    With `x` the features of the next observation, `b = x . C^-1 x`, where `C` is `ridge` times the
    identity plus the sum of `x x^T` over the episode so far. For one-hot features that is about 1
    over the count of visits. The features learn to tell which action led from one observation to
    the next, so that they leave out what the agent does not control.

    The bonus is `b / (1 + b)`, which stays below 1. The features have length 1, and the action
    is predicted by least squares, as an `ActionVectors` vector, so that any space will do.

    Args:
        observation_space: That of the agent.
        action_space: Likewise.
        hidden: The hidden layers of the features' network, and of the one that predicts the action.
        size: The number of features. An episode's memory is a matrix of this side.
        ridge: The larger, the smaller the bonus of a direction that has not been seen.
        learning_rate: For the features. Beside a replay agent they stay as they are; see
            `Curiosity`.
        key: Seeds the weights.
    """

    learner: Learner[tuple[Embedding, MLP]]
    actions: ActionVectors
    ridge: Coefficient
    size: int = eqx.field(static=True)

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        hidden: Counts = (64,),
        size: Count = 32,
        ridge: Number = 0.1,
        learning_rate: Schedule = 2e-4,
        key: Key,
    ):
        embedding_key, inverse_key = split(key)
        self.size = as_count(size, "size")
        self.ridge = as_coefficient(ridge, "ridge", low=1e-6)
        self.actions = ActionVectors(action_space)
        embedding = Embedding(observation_space, size, hidden=hidden, key=embedding_key)
        inverse_model = MLP(2 * self.size, self.actions.size, hidden=hidden, key=inverse_key)
        self.learner = Learner((embedding, inverse_model), learning_rate=learning_rate)

    @classmethod
    def for_spaces(cls, observation_space: Space, action_space: Space, *, key: Key) -> "E3B":
        return cls(observation_space, action_space, key=key)

    def start(self) -> Float[Array, "size size"]:
        return jnp.eye(self.size, dtype=default_float()) / self.ridge

    def step(
        self, transition: Transition, memory: Float[Array, "size size"]
    ) -> tuple[Scalar, Float[Array, "size size"]]:
        embedding, _ = self.learner.model
        features = embedding(transition.next_obs)
        # At length 1, the bonus does not depend on how large the network makes its outputs.
        features = features * jax.lax.rsqrt(jnp.sum(features**2) + 1e-12)
        direction = jnp.sum(memory * features[None], 1)
        distance = jnp.maximum(jnp.sum(features * direction), 0)
        # The memory is the inverse of `C`, which gains a term of rank one (Sherman and Morrison).
        memory = memory - jnp.outer(direction, direction) / (1 + distance)
        return distance / (1 + distance), memory

    def update(self, transitions: Transition, *, key: Key) -> "E3B":
        def loss(networks: tuple[Embedding, MLP]) -> tuple[Scalar, None]:
            embedding, inverse_model = networks

            def error(step: Transition) -> Scalar:
                features = jnp.concatenate([embedding(step.obs), embedding(step.next_obs)])
                return jnp.sum((inverse_model(features) - self.actions.encode(step.action)) ** 2)

            return jax.vmap(error)(transitions).mean(), None

        learner, _ = self.learner.step(loss)
        return replace(self, learner=learner)
