"""The interface of a bonus for novelty."""

import abc

import equinox as eqx

from ..core._data import Transition
from ..core._policy import Memory
from ..core._spaces import Space
from ..support._types import Key, Scalar, Self


class AbstractBonus(eqx.Module):
    """Says how new a step is: about 1 if it is wholly new, and 0 if it is familiar.

    A lifelong bonus defines `step` and `update`. An episodic one also defines `start`, and judges a
    step by its memory of the episode so far.

    Example:
        ```python
        class FarFromCentre(rl.AbstractBonus):
            def step(self, transition, memory):
                return jnp.abs(transition.next_obs[0]), None


        run = rl.presets.ppo(env, curiosity=FarFromCentre(), key=key)
        ```
    """

    @classmethod
    def for_spaces(cls, observation_space: Space, action_space: Space, *, key: Key) -> Self:
        """How a preset builds it, if `curiosity` is the class. By default it has no arguments."""
        return cls()

    def start(self) -> Memory:
        """The memory with which an episode begins: a PyTree of arrays, by default `None`."""
        return None

    @abc.abstractmethod
    def step(self, transition: Transition, memory: Memory) -> tuple[Scalar, Memory]:
        """The novelty of one transition, and the next memory."""

    def update(self, transitions: Transition, *, key: Key) -> Self:
        """Learns from a minibatch, with one leading axis. By default it does nothing."""
        return self
