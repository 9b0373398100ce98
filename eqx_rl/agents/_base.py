"""The interfaces of agents."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ClassVar, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Integer

from ..buffers._base import AbstractBuffer
from ..core._calls import check_single
from ..core._data import Batch, Transition
from ..core._env import HasSpaces, check_is_env, check_takes_turns, refuse_turns, traceable
from ..core._policy import AbstractPolicy
from ..core._spaces import Space
from ..core._world import check_agent_axes, critic_space, world_axes
from ..support._tree import describe
from ..support._types import Action, Experience, Flag, Key, Node, Obs, Self, Tree, UpdateReport

Collect: TypeAlias = Callable[[AbstractPolicy], tuple[Transition, Tree]]
"""Collects transitions `[steps, envs]` and a new carry with a policy. Gradients flow through it."""


class AbstractAgent(AbstractPolicy):
    """A policy that learns. It has no loop of its own: a run, or your code, feeds it."""

    value_networks: ClassVar[tuple[str, ...]] = ()
    """The attributes that are networks whose call gives values. `ScaledRewards` scales those."""
    can_be_wrapped: ClassVar[bool] = True
    """False for a team whose members have to be wrapped in its place."""

    @property
    @abc.abstractmethod
    def population_shape(self) -> tuple[int, ...]:
        """The leading member axes: the shape of any leaf that is a scalar in one agent."""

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

    def check_critic_space(self, critic_space: Space) -> None:
        """Likewise for a central critic, if `needs` asks for one."""
        for agent in self.inner_agents:
            agent.check_critic_space(critic_space)

    def held_steps(self) -> int | Integer[Array, "..."]:
        """The most steps for which a run now gives `step` the same key; see `HeldNoise`.

        An agent that ever holds its noise must give more than a Python 1 from the start, since the
        run then makes room for it. The agents inside one share a key, so the shortest applies.
        """
        steps = [agent.held_steps() for agent in self.inner_agents]
        if not steps or any(isinstance(x, int) and x == 1 for x in steps):
            return 1
        return functools.reduce(jnp.minimum, map(jnp.min, steps))

    # A run learns all else through the methods below. Their defaults are for one learner, and an
    # agent that is made of several overrides them.

    @property
    def unwrapped(self) -> "AbstractAgent":
        """The agent that does the learning, inside any wrappers."""
        return self

    @property
    def inner_agents(self) -> list["AbstractAgent"]:
        """The agents that it acts and learns through."""
        return []

    def experience(self, steps: Transition) -> Experience:
        """A rollout `[steps, envs]` in the form that `update` and this agent's buffers take."""
        return steps

    def map_learners(self, f: Callable[..., Tree], *values: Tree, key: Key | None = None) -> Tree:
        """`f(learner, *values)` for each learner that has experience of its own.

        The `values` and the result have the form of `experience`, with an entry for each learner.
        With a `key`, `f` is given one for each as its last argument.
        """
        if key is None:
            return f(self, *values)
        return f(self, *values, key)

    def for_num_envs(self, num_envs: int) -> Self:
        """This agent, for observing the steps of so many environments side by side."""
        return self._map_inner(lambda agent: agent.for_num_envs(num_envs))

    def with_episodes_ended(self, where: Flag | bool = True) -> Self:
        """This agent for steps that, if `where`, do not follow on from the last it observed."""
        return self._map_inner(lambda agent: agent.with_episodes_ended(where))

    def _map_inner(self, f: Callable[[Node], Node]) -> Self:
        def is_inner(node: object) -> bool:
            return isinstance(node, AbstractAgent) and node is not self

        return jax.tree.map(lambda x: f(x) if is_inner(x) else x, self, is_leaf=is_inner)

    def episodic_bonus(self, steps: Transition) -> Array | None:
        """For a learner's new `experience`, the `novelty` that its buffer is to store, if any."""
        return None

    def minibatch_sizes(self, horizon: int, num_envs: int) -> list[int]:
        """The sizes of the minibatches that it makes of such a rollout. It raises if it cannot."""
        sizes = []
        for agent in self.inner_agents:
            sizes += agent.minibatch_sizes(horizon, num_envs)
        return sizes

    def check_env(self, env: HasSpaces) -> None:
        """Raises if the agent cannot play in `env`."""
        check_players(self, env)
        self.check_spaces(env.observation_space, env.action_space)
        if self.needs.central_critic:
            check_is_env(traceable(env))
            with explaining_critic_space():
                self.check_critic_space(critic_space(env))

    def num_envs_in(self, buffer: object) -> int:
        """How many environments fill `buffer`. It raises if that cannot be this agent's."""
        return width_of(buffer, ())


class AbstractReplayAgent(AbstractAgent):
    """An agent that learns from samples of a buffer.

    Attributes:
        window: The `window` to sample its batches with.
    """

    window: eqx.AbstractVar[int]
    has_cheap_update: ClassVar[bool] = False
    """Whether an accelerator does best to compute a lone update, and drop it if it is not due."""

    @abc.abstractmethod
    def update(self, batch: Batch, *, key: Key) -> tuple[Self, UpdateReport]:
        """Learns from one batch.

        Returns the new agent and a module or named tuple that reports on the update. Its field
        `priorities` is `[batch]`, and `train` records the means of its scalar fields.
        """


class AbstractOnPolicyAgent(AbstractAgent):
    """An agent that learns from the steps that it has just taken."""

    @abc.abstractmethod
    def update(self, transitions: Transition, *, key: Key) -> tuple[Self, UpdateReport]:
        """Learns from consecutive steps of several environments, with leading axes `[steps, envs]`.

        Returns the new agent and a report, of whose scalar fields `train` records the means.
        """


class AbstractPathwiseAgent(AbstractAgent):
    """An agent that learns by differentiating through the environment."""

    @abc.abstractmethod
    def update(self, collect: Collect, *, key: Key) -> tuple[Self, UpdateReport, Tree]:
        """Calls `collect(policy) -> (transitions, rest)` once, and learns from its gradient.

        Returns the new agent, a report, and `rest`, which is typically the rollouts' carry.
        """


def check_method(module: object, method: str, name: str, example: str) -> None:
    """Refuses an argument `name` that lacks `method`. The error names an `example` that has it."""
    if not callable(getattr(module, method, None)):
        raise TypeError(
            f"`{name}` must have a method `{method}`, as `{example}` does, got a "
            f"{type(module).__name__}."
        )


def check_players(agent: AbstractAgent, env: HasSpaces, axes: Tree = None) -> None:
    """Checks that `agent` plays for as many as `env` has. `axes` are its own, if it has sides."""
    name = type(agent.unwrapped).__name__
    if agent.needs.whole_team:
        raise TypeError(
            f"{name} learns from the steps of a whole team in a shared world. Put one such agent "
            "in an `rl.SharedTeam`, as its preset does. For a lone player, use `rl.DQN`."
        )
    if agent.needs.position:
        check_takes_turns(env, name)
    else:
        refuse_turns(env, name)
    if agent.needs.position and world_axes(env):
        raise TypeError(
            f"{name} is for two players in turn, not agents that act at once: use MAPPO."
        )
    check_agent_axes(env, axes or agent.needs.agents)


@contextlib.contextmanager
def explaining_critic_space() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        error.add_note("Build a central critic on `rl.critic_space(env)`.")
        raise


def width_of(buffer: object, stack: tuple[int, ...]) -> int:
    """How many sequences of steps `buffer` holds side by side, if it has the axes `stack`."""
    if not isinstance(buffer, AbstractBuffer):
        raise TypeError(
            f"`buffer` must be a buffer such as `rl.ReplayBuffer`, got {describe(buffer)}."
        )
    if buffer.size.shape != stack:
        raise ValueError(
            f"The agent axes must agree, but `agent` has {stack} and `buffer` "
            f"{buffer.size.shape}. A `Team` takes a stack of as many buffers, and a `SharedTeam` "
            "one; for a population, map the run with `eqx.filter_vmap`."
        )
    return buffer.num_envs or 1
