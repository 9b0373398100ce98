"""Random network distillation."""

from typing import final

import jax
import jax.numpy as jnp

from ..backend._random import split
from ..core._data import Transition
from ..core._learner import Learner, Schedule
from ..core._policy import Memory
from ..core._spaces import Space
from ..core._sums import Moments
from ..support._arguments import as_count
from ..support._tree import replace
from ..support._types import Count, Counts, Key, Scalar
from ._bonus import AbstractBonus
from ._embedding import Embedding


@final
class RND(AbstractBonus):
    """Random network distillation (Burda et al., 2019): a lifelong bonus.

    A predictor learns the outputs of a fixed, random target network on the next observations, so
    its error is large where it has seen few. The targets are standardised, and the novelty is
    the mean squared error, but at most 1.

    The paper divides by the errors' own deviation, which keeps the bonus at one size for ever. This
    one vanishes once all is familiar.

    Args:
        observation_space: That of the agent.
        hidden: The hidden layers of both networks.
        size: The number of their outputs.
        learning_rate: The higher, the fewer visits make an observation familiar.
        key: Seeds the weights.
    """

    learner: Learner[Embedding]
    target: Embedding
    target_moments: Moments

    def __init__(
        self,
        observation_space: Space,
        *,
        hidden: Counts = (64,),
        size: Count = 16,
        learning_rate: Schedule = 2e-4,
        key: Key,
    ):
        predictor_key, target_key = split(key)
        size = as_count(size, "size")
        predictor = Embedding(observation_space, size, hidden=hidden, key=predictor_key)
        self.learner = Learner(predictor, learning_rate=learning_rate)
        self.target = Embedding(observation_space, size, hidden=hidden, key=target_key)
        self.target_moments = Moments((size,))

    @classmethod
    def for_spaces(cls, observation_space: Space, action_space: Space, *, key: Key) -> "RND":
        return cls(observation_space, key=key)

    def step(self, transition: Transition, memory: Memory) -> tuple[Scalar, Memory]:
        obs = transition.next_obs
        target = self.target_moments.standardize_input(self.target(obs))
        return jnp.minimum(jnp.mean((self.learner.model(obs) - target) ** 2), 1), None

    def update(self, transitions: Transition, *, key: Key) -> "RND":
        targets = jax.vmap(self.target)(transitions.next_obs)
        moments = self.target_moments.add(targets)
        targets = moments.standardize_input(targets)

        def loss(predictor: Embedding) -> tuple[Scalar, None]:
            return jnp.mean((jax.vmap(predictor)(transitions.next_obs) - targets) ** 2), None

        learner, _ = self.learner.step(loss)
        return replace(self, learner=learner, target_moments=moments)
