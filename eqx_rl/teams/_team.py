"""Independent learners in one shared world."""

import dataclasses
from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp

from ..agents._base import AbstractAgent, width_of
from ..backend._random import split
from ..core._data import Batch, Transition
from ..core._policy import Decision, Memory, Needs
from ..core._population import member, refuse_list
from ..core._spaces import Space
from ..support._tree import as_arrays, copy, describe, replace
from ..support._types import Key, Obs, Tree, UpdateReport
from ._own_steps import update_if_active, with_own_ends


@final
class Team(AbstractAgent):
    """A stack of agents that share a world, and count as one member of a population.

    Agent `i` sees row `i` of the observation, acts with a key of its own, and learns from row `i`
    of the reward. The agents share nothing else, and need not be on the same side. For agents that
    share one network, see `SharedTeam`.

    Args:
        agents: Agents with one leading axis, from `stack` or `eqx.filter_vmap`.

    Example:
        ```python
        spaces = env.observation_space, env.action_space
        make = eqx.filter_vmap(lambda key: rl.PQN(rl.QNetwork(*spaces, key=key)))
        actions = rl.Team(make(jr.split(key, 3))).act(jnp.zeros((3, 4)), key=key)  # [3]
        ```
    """

    agents: AbstractAgent
    num_agents: int = eqx.field(static=True)

    def __init__(self, agents: AbstractAgent):
        refuse_list(agents, "Team")
        if not isinstance(agents, AbstractAgent):
            raise TypeError(f"`agents` must be a stack of agents, got {describe(agents)}.")
        if len(agents.population_shape) != 1:
            raise ValueError(
                f"`agents` must have one leading axis, got {agents.population_shape}. Build them "
                "with `rl.stack`; for a population of teams, map over `rl.Team` too."
            )
        self.agents = copy(agents)
        self.num_agents = agents.population_shape[0]

    @property
    def population_shape(self) -> tuple[int, ...]:
        return self.agents.population_shape[:-1]

    @property
    def needs(self) -> Needs:
        return dataclasses.replace(self.agents.needs, agents=(self.num_agents,))

    @property
    def inner_agents(self) -> list[AbstractAgent]:
        return [self.agents]

    @property
    def unwrapped(self) -> AbstractAgent:
        """The stack of the agents, without their wrappers."""
        return self.agents.unwrapped

    def map_learners(self, f: Callable[..., Tree], *values: Tree, key: Key | None = None) -> Tree:
        if key is not None:
            values = *values, split(key, self.num_agents)
        return eqx.filter_vmap(f)(self.agents, *values)

    def num_envs_in(self, buffer: object) -> int:
        return width_of(buffer, (self.num_agents,))

    def experience(self, steps: Transition) -> Transition:
        """The steps with the agent axis first."""
        last = steps.reward.ndim - 1
        return jax.tree.map(lambda x: jnp.moveaxis(x, last, 0), with_own_ends(steps))

    @property
    def window(self) -> int:
        """That of the agents, if they learn from replay."""
        return getattr(self.agents, "window")  # noqa: B009

    def start(self, *, key: Key) -> Memory:
        each = eqx.filter_vmap(lambda agent, key: as_arrays(agent.start(key=key)))
        return each(self.agents, split(key, self.num_agents))

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        check_agent_axis(obs, self.num_agents)

        def step(agent: AbstractAgent, obs: Obs, memory: Memory, key: Key) -> UpdateReport:
            return as_arrays(agent.step(obs, memory, key=key, explore=explore))

        return eqx.filter_vmap(step)(self.agents, obs, memory, split(key, self.num_agents))

    def observe(self, transitions: Transition) -> "Team":
        each = eqx.filter_vmap(lambda agent, own: agent.observe(own))
        return replace(self, agents=each(self.agents, self.experience(transitions)))

    def update(self, experience: Batch | Transition, *, key: Key) -> tuple["Team", UpdateReport]:
        """Updates each agent on its own row of `experience`, whose first axis is the agents'."""
        agents, info = self.map_learners(update_if_active, experience, key=key)
        return replace(self, agents=agents), info

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        member(self.agents, 0).check_spaces(observation_space, action_space)

    def check_critic_space(self, critic_space: Space) -> None:
        member(self.agents, 0).check_critic_space(critic_space)


def check_agent_axis(obs: Obs, num_agents: int) -> None:
    for leaf in jax.tree.leaves(obs):
        if jnp.shape(leaf)[:1] != (num_agents,):
            raise ValueError(
                f"A team of {num_agents} needs an observation for each agent along a leading axis, "
                f"got shape {jnp.shape(leaf)}. Agents of unequal spaces go in `rl.Teams`."
            )
