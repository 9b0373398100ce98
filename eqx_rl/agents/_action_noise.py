"""The noise of a deterministic actor, whose actions may be continuous, discrete or both."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Integer

from ..backend._random import fused, split
from ..core._data import Transition
from ..core._learner import LinearSchedule, Schedule, as_schedule, value_at
from ..networks._action_vectors import ActionVectors, Vector, refuse_without_actions
from ..support._arguments import as_coefficient
from ..support._tree import replace
from ..support._types import Coefficient, Key, Legal, Number
from ._exploration import EpsilonGreedy


@final
class ActionNoise(eqx.Module):
    """The noise that `MRQ` puts on its `actions`: to explore, and in its targets.

    The settings are as for `MRQ`. Those for a kind of action that the space lacks are refused, and
    their attributes are `None`.
    """

    exploration_noise: Schedule | None
    target_noise: Coefficient | None
    noise_clip: Coefficient | None
    exploration: EpsilonGreedy | None

    def __init__(
        self,
        actions: ActionVectors,
        *,
        exploration_noise: Schedule | None = None,
        target_noise: Number | None = None,
        noise_clip: Number | None = None,
        epsilon: Schedule | None = None,
    ):
        if actions.num_floats:
            falling = LinearSchedule(1.0, 0.2, 10_000)
            self.exploration_noise = as_schedule(
                _given_or(exploration_noise, falling), "exploration_noise"
            )
            self.target_noise = as_coefficient(_given_or(target_noise, 0.2), "target_noise")
            self.noise_clip = as_coefficient(_given_or(noise_clip, 0.3), "noise_clip")
        else:
            refuse_without_actions(
                "continuous",
                exploration_noise=exploration_noise,
                target_noise=target_noise,
                noise_clip=noise_clip,
            )
            self.exploration_noise = None
            self.target_noise = None
            self.noise_clip = None
        if actions.size > actions.num_floats:
            falling = LinearSchedule(1.0, 0.05, 5_000)
            self.exploration = EpsilonGreedy(_given_or(epsilon, falling), waits=epsilon is None)
        else:
            refuse_without_actions("discrete", epsilon=epsilon)
            self.exploration = None

    @property
    def epsilon(self) -> Schedule | None:
        """The chance that a discrete choice is random."""
        if self.exploration is None:
            return None
        return self.exploration.epsilon

    def explored(
        self,
        actions: ActionVectors,
        vector: Vector,
        legal: Legal,
        updates: Integer[Array, ""],
        key: Key,
    ) -> Vector:
        """The vector to act on, in place of the greedy `vector`."""
        choice_key, noise_key = split(key)
        if (exploration := self.exploration) is not None:

            def choose(one_hot: Array, legal: Array, key: Key) -> Array:
                return exploration(one_hot, legal, updates, key=key)

            vector = actions.with_choices(vector, legal, choose, key=choice_key)
        if self.exploration_noise is not None:
            noise = jr.normal(fused(noise_key), (actions.num_floats,), vector.dtype)
            vector = actions.perturb(vector, value_at(self.exploration_noise, updates) * noise)
        return vector

    def smoothed(self, actions: ActionVectors, vector: Vector, key: Key) -> Vector:
        """`vector` with the clipped noise of TD3's targets on its floats."""
        if self.target_noise is None or self.noise_clip is None:
            return vector
        noise = self.target_noise * jr.normal(fused(key), (actions.num_floats,), vector.dtype)
        return actions.perturb(vector, jnp.clip(noise, -self.noise_clip, self.noise_clip))

    def after_update(self, steps: Transition) -> "ActionNoise":
        """Takes note of the steps that an update learned from."""
        if self.exploration is None:
            return self
        return replace(self, exploration=self.exploration.after_update(steps, steps.active))


def _given_or(value: Any, default: Any) -> Any:
    return default if value is None else value
