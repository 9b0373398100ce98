"""Playing in `Discrete` spaces that do not begin at 0."""

from typing import final

import equinox as eqx

from ..core._data import Transition
from ..core._env import HasSpaces
from ..core._policy import Decision, Memory
from ..core._spaces import Discrete, Space, flatten_space, shifted, starts_of
from ..networks._encoder import reads_starts
from ..networks._network import AbstractNetwork
from ..support._tree import nodes_in, replace
from ..support._types import Key, Obs, T
from ._base import AbstractAgent
from ._wrapper import AbstractAgentWrapper, wrapper_in


@final
class Renumbered(AbstractAgentWrapper):
    """An agent that counts from 0, in the numbers of its environment.

    Attributes:
        obs_starts: What is taken from each part of an observation. It is 0 for an agent whose
            `Encoder` does that itself.
        action_starts: What is added to each part of an action.
    """

    obs_starts: tuple[int, ...] = eqx.field(static=True)
    action_starts: tuple[int, ...] = eqx.field(static=True)

    def transform(self, transitions: Transition) -> Transition:
        return replace(
            transitions,
            obs=shifted(transitions.obs, self.obs_starts, -1),
            next_obs=shifted(transitions.next_obs, self.obs_starts, -1),
            action=shifted(transitions.action, self.action_starts, -1),
        )

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        obs = shifted(obs, self.obs_starts, -1)
        action, memory, extras = self.agent.step(obs, memory, key=key, explore=explore)
        return shifted(action, self.action_starts, 1), memory, extras

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        if any(self.obs_starts):
            observation_space = _from_zero(observation_space)
        self.agent.check_spaces(observation_space, _from_zero(action_space))


def _from_zero(space: Space) -> Space:
    parts, structure = flatten_space(space)
    return structure.unflatten(Discrete(x.n) if isinstance(x, Discrete) else x for x in parts)


def renumbered(agent: AbstractAgent, spaces: HasSpaces) -> AbstractAgent:
    """`agent` as it takes and gives the numbers of `spaces`. Most need no change."""
    obs_starts = starts_of(spaces.observation_space)
    action_starts = starts_of(spaces.action_space)
    if any(obs_starts) and reads_starts(agent.unwrapped):
        obs_starts = ()
    if not any(obs_starts + action_starts) or wrapper_in(agent, Renumbered) is not None:
        return agent
    return Renumbered(agent, obs_starts, action_starts)


def with_own_actions(agent: T) -> T | Renumbered:
    """`renumbered` where there are no spaces, but our networks know those of their actions."""
    if not isinstance(agent, AbstractAgent) or wrapper_in(agent, Renumbered) is not None:
        return agent
    for network in nodes_in(agent, AbstractNetwork):
        if any(network._action_starts):
            return Renumbered(agent, (), network._action_starts)
    return agent
