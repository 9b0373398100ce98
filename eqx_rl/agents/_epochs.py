"""The base of the agents that make several epochs over the lambda-returns of a rollout."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..core._arguments import as_coefficient, as_count
from ..core._calls import extra_key
from ..core._data_axis import replicate, spread
from ..core._learner import Learner
from ..core._random import shuffled, split
from ..core._tree import scan_over
from ..core._types import Coefficient, Count, Key, Number, Scalar, Tree
from ._learning import AbstractRolloutAgent


class AbstractEpochAgent(AbstractRolloutAgent):
    lambda_: Coefficient
    num_epochs: int = eqx.field(static=True)
    num_minibatches: int = eqx.field(static=True)

    def _set_epochs(self, gamma: Number, lambda_: Number, epochs: Count, parts: Count) -> None:
        self._set_rollouts(gamma)
        self.lambda_ = as_coefficient(lambda_, "lambda_", high=1.0)
        self.num_epochs = as_count(epochs, "num_epochs")
        self.num_minibatches = as_count(parts, "num_minibatches")

    @abc.abstractmethod
    def _loss(self, networks: Tree, minibatch: Tree, key: Key) -> tuple[Scalar, Tree]: ...

    def _train_on(self, learner: Learner, minibatch: Tree, key: Key) -> tuple[Learner, Tree]:
        return self._descend(learner, self._loss, minibatch, key)

    def _train_epochs(self, learner: Learner, samples: Tree, key: Key) -> tuple[Learner, Tree]:
        """Shuffles `samples` for each epoch. Also returns the mean of what `_loss` reports."""
        count, steps = len(jax.tree.leaves(samples)[0]), self.num_epochs * self.num_minibatches
        self._check_minibatches(count)
        samples = replicate(samples)  # Any device may draw any of them.
        orders = jax.vmap(lambda key: shuffled(key, count))(split(key, self.num_epochs))

        def once(learner: Learner, draws: tuple[Array, Key]) -> tuple[Learner, Tree]:
            rows, key = draws
            minibatch = jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), samples)
            return self._train_on(learner, spread(minibatch), key)

        draws = orders.reshape(steps, -1), split(extra_key(key), steps)
        learner, infos = scan_over(once, learner, draws, joined=True)
        return learner, jax.tree.map(jnp.mean, infos)

    def _check_minibatches(self, count: int) -> None:
        if count % self.num_minibatches:
            raise ValueError(
                f"Cannot split {count} steps into {self.num_minibatches} equal minibatches: choose "
                "a `num_minibatches` that divides `num_envs * horizon`."
            )
