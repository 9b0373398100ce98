"""The base of an agent that changes how another one sees, acts or learns."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..core._data import Batch, Transition
from ..core._policy import Decision, Memory, Needs
from ..core._spaces import Space
from ..support._tree import describe, replace
from ..support._types import Experience, Key, Obs, Self, T, Tree
from ._base import AbstractAgent, Collect


class AbstractAgentWrapper(AbstractAgent):
    """An agent around another one, to which it forwards all that its subclass does not define.

    It goes in the run that the agent inside goes in, and can wrap a `Team` or be a member of one.
    Override `transform` to change what the agent learns from, `step` to change how it acts, or
    `update` and `observe` to learn something of your own. List the entries of a step's `info`
    that it reads in a class attribute `reads_info`.

    Attributes:
        agent: The agent inside. Its attributes, such as `gamma`, are the wrapper's too.

    Example:
        ```python
        class ClippedRewards(rl.AbstractAgentWrapper):
            def transform(self, transitions):
                return eqx.tree_at(lambda t: t.reward, transitions, replace_fn=jnp.sign)


        agent = ClippedRewards(rl.presets.dqn(env, capacity=100, key=key).agent)
        ```
    """

    agent: AbstractAgent

    def __check_init__(self) -> None:
        if not isinstance(self.agent, AbstractAgent):
            raise TypeError(f"`agent` must be an agent, got {describe(self.agent)}.")
        # `transform` is given a world's steps or a stack of agents' own, and nothing in between.
        if not self.agent.can_be_wrapped:
            raise TypeError(
                f"`{type(self).__name__}` goes around the agent inside a `SharedTeam` or `Teams`, "
                "not around that: wrap the agent first."
            )
        if self.agent.needs.agents and self.agent.needs.novelty:
            raise TypeError(
                f"An episodic bonus in a `Team` would not see through a `{type(self).__name__}` "
                "around that team: wrap each agent instead."
            )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "agent":
            raise AttributeError(name)
        return getattr(self.agent, name)

    @property
    def population_shape(self) -> tuple[int, ...]:
        return self.agent.population_shape

    @property
    def needs(self) -> Needs:
        return self.agent.needs

    @property
    def inner_agents(self) -> list[AbstractAgent]:
        return [self.agent]

    @property
    def unwrapped(self) -> AbstractAgent:
        return self.agent.unwrapped

    def experience(self, steps: Transition) -> Experience:
        return self.agent.experience(steps)

    def map_learners(self, f: Callable[..., Tree], *values: Tree, key: Key | None = None) -> Tree:
        if self.agent.needs.agents:
            return self.agent.map_learners(f, *values, key=key)
        return super().map_learners(f, *values, key=key)

    def episodic_bonus(self, steps: Transition) -> Array | None:
        return self.agent.episodic_bonus(self.transform(steps))

    def num_envs_in(self, buffer: object) -> int:
        return self.agent.num_envs_in(buffer)

    def transform(self, transitions: Transition) -> Transition:
        """The transitions as the agent inside sees them in `update` and `observe`.

        They have the leading axes of `transitions.reward`, of which a team's agents are the last.
        """
        return transitions

    def start(self, *, key: Key) -> Memory:
        return self.agent.start(key=key)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        return self.agent.step(obs, memory, key=key, explore=explore)

    def observe(self, transitions: Transition) -> Self:
        return replace(self, agent=self.agent.observe(self.transform(transitions)))

    def update(self, experience: Batch | Transition | Collect, *, key: Key) -> tuple[Tree, ...]:
        """Takes and returns what the `update` of the agent inside does, but keeps it wrapped."""
        inner: Tree = self.agent
        agent, *results = inner.update(self._transform_experience(experience), key=key)
        return replace(self, agent=agent), *results

    def _transform_experience(self, experience: Experience) -> Batch | Transition | Collect:
        if isinstance(experience, Batch):
            return replace(experience, items=self._transform_experience(experience.items))
        if isinstance(experience, Transition):
            if not self.needs.agents:
                return self.transform(experience)
            last = experience.reward.ndim - 1  # A team's `update` takes the agent axis first.
            steps = self.transform(jax.tree.map(lambda x: jnp.moveaxis(x, 0, last), experience))
            return jax.tree.map(lambda x: jnp.moveaxis(x, last, 0), steps)

        def collect(agent: Tree) -> tuple[Transition, Tree]:
            transitions, rest = experience(replace(self, agent=agent))
            return self.transform(transitions), rest

        return collect

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        self.agent.check_spaces(observation_space, action_space)


def wrapper_in(agent: AbstractAgent, kind: type[T]) -> T | None:
    """The wrapper of this kind among those around `agent`, if there is one."""
    while isinstance(agent, AbstractAgentWrapper):
        if isinstance(agent, kind):
            return agent
        agent = agent.agent
    return None
