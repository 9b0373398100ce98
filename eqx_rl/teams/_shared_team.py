"""One agent that plays for all the agents of a shared world."""

import dataclasses
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array

from ..agents._base import AbstractAgent, Collect
from ..agents._wrapper import AbstractAgentWrapper
from ..backend._random import split
from ..core._calls import check_single
from ..core._data import Batch, Transition, remask, unmask
from ..core._env import HasSpaces
from ..core._policy import Decision, Memory, Needs
from ..core._rollout import example_transition
from ..core._spaces import Space, zeros
from ..core._world import index_space, indices
from ..support._arguments import as_count
from ..support._tree import as_arrays, copy, replace
from ..support._types import Count, Key, Obs, Tree
from ._joint_steps import joined, packed, unpacked
from ._own_steps import update_if_active, with_ends_for_each, with_own_ends
from ._team import check_agent_axis


@final
class SharedTeam(AbstractAgentWrapper):
    """Agents in one world with shared parameters: one agent acts for each, and learns from all.

    Each has its own observation, key, memory and reward. To the agent inside, they are so many more
    environments: a buffer or a `ScaledRewards` for it has `num_envs` times `num_agents` of them.
    But an agent such as `QMIX` learns from the whole team's step, so its buffer counts worlds.

    Args:
        agent: Any agent that learns from replay or from rollouts, with its wrappers. Its
            attributes, such as `gamma`, are the team's too.
        num_agents: The length of the world's agent axis.
        agent_index: Whether it also sees which agent it acts for. Its networks are then built on
            `SharedTeam.indexed_space(env.observation_space, num_agents)`.

    Example:
        ```python
        agent = rl.PQN(rl.QNetwork(env.observation_space, env.action_space, key=key))
        actions = rl.SharedTeam(agent, 3).act(jnp.zeros((3, 4)), key=key)  # [3]
        ```
    """

    num_agents: int = eqx.field(static=True)
    agent_index: bool = eqx.field(static=True)
    can_be_wrapped = False

    def __init__(self, agent: AbstractAgent, num_agents: Count, *, agent_index: bool = False):
        self.agent = copy(agent)
        self.__check_init__()
        check_single(agent, "SharedTeam")
        if agent.needs.agents:
            raise TypeError("`SharedTeam` takes one agent, not a team: pass one of its `agents`.")
        self.num_agents = as_count(num_agents, "num_agents")
        self.agent_index = agent_index

    @staticmethod
    def indexed_space(observation_space: Space, num_agents: Count) -> Space:
        """What the agent sees with `agent_index`: a dict of its `"index"` and its `"obs"`.

        In a team of more than 32, the index is an array of its bits, the lowest first.
        """
        return _with_index(observation_space, index_space(as_count(num_agents, "num_agents")))

    @property
    def needs(self) -> Needs:
        return dataclasses.replace(self.agent.needs, agents=(self.num_agents,), whole_team=False)

    def for_num_envs(self, num_envs: int) -> "SharedTeam":
        return replace(self, agent=self.agent.for_num_envs(num_envs * self.num_agents))

    def minibatch_sizes(self, horizon: int, num_envs: int) -> list[int]:
        return self.agent.minibatch_sizes(horizon, num_envs * self.num_agents)

    def num_envs_in(self, buffer: object) -> int:
        width = self.agent.num_envs_in(buffer)
        if self.agent.needs.whole_team:
            return width
        if width % self.num_agents:
            raise ValueError(
                f"A `SharedTeam` stores the steps of its {self.num_agents} agents side by side, so "
                f"its buffer's `num_envs` must be that times the number of worlds. Got {width}."
            )
        return width // self.num_agents

    def _seen(self, obs: Obs, leading: tuple[int, ...]) -> Obs:
        if not self.agent_index:
            return obs
        index = indices(self.num_agents)
        return _with_index(obs, jnp.broadcast_to(index, leading + index.shape[1:]))

    def _as_seen(self, steps: Transition) -> Transition:
        obs, next_obs = (self._seen(x, steps.reward.shape) for x in (steps.obs, steps.next_obs))
        return replace(steps, obs=obs, next_obs=next_obs)

    def start(self, *, key: Key) -> Memory:
        keys = split(key, self.num_agents)
        return jax.vmap(lambda key: as_arrays(self.agent.start(key=key)))(keys)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        def step(obs: Obs, memory: Memory, key: Key) -> Tree:
            return as_arrays(self.agent.step(obs, memory, key=key, explore=explore))

        check_agent_axis(obs, self.num_agents)
        seen = self._seen(obs, self.needs.agents)
        return jax.vmap(step)(seen, memory, split(key, self.num_agents))

    def pool(self, transitions: Transition) -> Transition:
        """A world's steps `[..., envs, agents]` as the agent's, `[..., envs * agents]`.

        `update` and a buffer take them in this form. A run calls it for you.
        """
        steps = self._as_seen(with_own_ends(transitions))
        shape = transitions.reward.shape
        pooled = (*shape[:-2], -1)
        return jax.tree.map(lambda x: x.reshape(pooled + x.shape[len(shape) :]), steps)

    def experience(self, steps: Transition) -> Transition:
        if self.agent.needs.whole_team:
            return packed(steps)
        return self.pool(steps)

    def episodic_bonus(self, steps: Transition) -> Array | None:
        if not self.agent.needs.whole_team:
            return self.agent.episodic_bonus(steps)
        bonus = self.agent.episodic_bonus(self.pool(unpacked(steps)))
        return jax.tree.map(lambda x: x.reshape(steps.reward.shape), bonus)

    def example_step(self, step: Transition) -> Transition:
        index = zeros(index_space(self.num_agents))
        if self.agent_index:
            obs = _with_index(step.obs, index)
        else:
            obs = step.obs
        example = self.agent.example_step(replace(step, obs=obs, next_obs=obs))
        if not self.agent.needs.whole_team:
            return example
        return packed(joined(replace(example, obs=step.obs, next_obs=step.obs), self.num_agents))

    def observe(self, transitions: Transition) -> "SharedTeam":
        return replace(self, agent=self.agent.observe(self.pool(transitions)))

    def update(self, experience: Batch | Transition | Collect, *, key: Key) -> tuple[Tree, ...]:
        """Updates the agent on steps that `experience` has given, or on a batch of them."""
        if not isinstance(experience, Batch | Transition):
            raise TypeError("A team cannot differentiate through its world: use PPO or PQN.")
        inner: Tree = self.agent
        if inner.needs.whole_team and isinstance(experience, Batch):
            steps = self._as_seen(with_ends_for_each(unpacked(experience.items)))
            agent, info = inner.update(replace(experience, items=steps), key=key)
        else:
            agent, info = update_if_active(inner, experience, key)
        return replace(self, agent=agent), info

    def check_env(self, env: HasSpaces) -> None:
        AbstractAgentWrapper.check_env(self, env)
        if self.agent.needs.whole_team:  # Only an update shows whether its parts fit the team.
            step = example_transition(env, self)
            eqx.filter_eval_shape(_update_on_copies, self, step)

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        if not self.agent_index:
            return self.agent.check_spaces(observation_space, action_space)
        try:
            space = self.indexed_space(observation_space, self.num_agents)
            self.agent.check_spaces(space, action_space)
        except (TypeError, ValueError) as error:
            error.add_note("With `agent_index`, build it on `rl.SharedTeam.indexed_space(...)`.")
            raise


def _update_on_copies(team: SharedTeam, step: Transition) -> Tree:
    shape = 2, team.window
    steps = jax.tree.map(lambda x: jnp.broadcast_to(x, shape + x.shape), step)
    return team.update(Batch(steps, jnp.ones(shape, bool), jnp.ones(2), None), key=jr.key(0))


def _with_index(obs: Obs, index: Tree) -> Tree:
    return remask({"index": index, "obs": unmask(obs)[0]}, obs)
