"""The interfaces of agents."""

import abc
from collections.abc import Callable
from typing import ClassVar, TypeAlias

import equinox as eqx

from ..core._data import Batch, Transition
from ..core._policy import AbstractPolicy, check_single
from ..core._spaces import Space
from ..support._types import Action, Key, Obs, Self, Tree

Collect: TypeAlias = Callable[[AbstractPolicy], tuple[Transition, Tree]]
"""Collects transitions `[steps, envs]` and a new carry with a policy. Gradients flow through it."""


class AbstractAgent(AbstractPolicy):
    """A policy that learns. It has no loop of its own: a run, or your code, feeds it."""

    _value_networks: ClassVar[tuple[str, ...]] = ()
    """The attributes that are networks whose call gives values, in units of reward."""

    @property
    @abc.abstractmethod
    def population_shape(self) -> tuple[int, ...]:
        """The leading member axes: the shape of any leaf that is a scalar in one agent."""

    @property
    def _innermost(self) -> "AbstractAgent":
        """The agent, or stack of agents, that does the learning inside any wrappers and teams."""
        return self

    @property
    def _learners_shape(self) -> tuple[int, ...]:
        """The axes of the stack of agents that learn apart: `(agents,)` for a `Team`."""
        return ()

    @property
    def _streams(self) -> int:
        """How many agents' steps each of those learns from."""
        return 1

    def _experience(self, steps: Transition) -> Tree:
        """A rollout `[steps, envs]` in the form that `update` and this agent's buffers take."""
        return steps

    def act(self, obs: Obs, *, key: Key, explore: bool = True) -> Action:
        """The action for one observation. An agent that needs memory raises: use `step`."""
        check_single(self, "act")
        if self.start(key=key) is not None:
            raise TypeError(
                f"{type(self).__name__} keeps a memory through each episode, so `act` is not "
                "enough. Begin each episode with `memory = agent.start(key=key)`, and then call "
                "`action, memory, _ = agent.step(obs, memory, key=key)` for each observation. "
                "`rl.rollout` and `rl.evaluate` do that for you."
            )
        return self.step(obs, None, key=key, explore=explore)[0]

    def observe(self, transitions: Transition) -> Self:
        """Takes note of newly collected steps, which have one leading axis.

        A run calls it once for each step, replayed or not. By default it does nothing.
        """
        return self

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        """Raises if the agent does not fit these spaces. A run calls it when it is built."""


class AbstractReplayAgent(AbstractAgent):
    """An agent that learns from samples of a buffer.

    Attributes:
        window: The `window` to sample its batches with.
    """

    window: eqx.AbstractVar[int]
    _is_branchless: ClassVar[bool] = False
    """Whether an accelerator does best to compute a lone update, and drop it if it is not due."""

    @abc.abstractmethod
    def update(self, batch: Batch, *, key: Key) -> tuple[Self, Tree]:
        """Learns from one batch.

        Returns the new agent and a module or named tuple that reports on the update. Its field
        `priorities` is `[batch]`, and `train` records the means of its scalar fields.
        """


class AbstractOnPolicyAgent(AbstractAgent):
    """An agent that learns from the steps that it has just taken."""

    @abc.abstractmethod
    def update(self, transitions: Transition, *, key: Key) -> tuple[Self, Tree]:
        """Learns from consecutive steps of several environments, with leading axes `[steps, envs]`.

        Returns the new agent and a report, of whose scalar fields `train` records the means.
        """


class AbstractPathwiseAgent(AbstractAgent):
    """An agent that learns by differentiating through the environment."""

    @abc.abstractmethod
    def update(self, collect: Collect, *, key: Key) -> tuple[Self, Tree, Tree]:
        """Calls `collect(policy) -> (transitions, rest)` once, and learns from its gradient.

        Returns the new agent, a report, and `rest`, which is typically the rollouts' carry.
        """


def check_method(module: object, method: str, name: str, example: str) -> None:
    if not callable(getattr(module, method, None)):
        raise TypeError(
            f"`{name}` must have a method `{method}`, as `{example}` does, got a "
            f"{type(module).__name__}."
        )
