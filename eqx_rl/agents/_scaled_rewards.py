"""A scale for the rewards that travels with an agent."""

from typing import final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core._arguments import as_coefficient, as_count
from ..core._data import Batch, Transition, flatten_steps
from ..core._gradients import safe_sqrt
from ..core._kernels import unroll
from ..core._policy import check_single
from ..core._sums import Moments
from ..core._tree import copy, replace
from ..core._types import Coefficient, Count, Flag, Key, Number, Tree
from ._base import AbstractAgent, Collect
from ._wrapper import AbstractAgentWrapper, wrapper_in


@final
class ScaledRewards(AbstractAgentWrapper):
    """An agent that learns from rewards divided by the deviation of the discounted return.

    Each environment keeps `G = gamma * G + reward` through its episode, with the agent's `gamma`,
    and the deviation is that of all `G` so far (Engstrom et al., 2020). The buffer and the history
    keep the raw rewards. The agent's values are in units of `scale`.

    Args:
        agent: The agent inside, found as the attribute `agent`. In a `Team`, wrap each member.
        num_envs: That of the run; in a `SharedTeam`, times its `num_agents`.
        max_return: The scale is also large enough to keep every `G` so far within this (Lee et
            al., 2025), which matters where rewards are rare or hardly vary.

    Example:
        ```python
        agent = rl.ScaledRewards(rl.presets.ppo(env, key=key).agent, num_envs=32)
        ```
    """

    max_return: Coefficient
    _returns: Float[Array, "*members envs"]
    _largest: Float[Array, "*members"]
    _moments: Moments

    def __init__(self, agent: AbstractAgent, *, num_envs: Count, max_return: Number = 10.0):
        self.agent = copy(agent)
        self.__check_init__()
        check_single(agent, "ScaledRewards")
        if agent._team_shape:
            raise TypeError("Each agent of a team has rewards of its own: wrap them, not the team.")
        if getattr(agent, "gamma", None) is None:
            raise TypeError("`ScaledRewards` discounts by `agent.gamma`: give your agent one.")
        self.max_return = as_coefficient(max_return, "max_return", low=1e-30)
        self._returns = jnp.zeros(as_count(num_envs, "num_envs"))
        self._largest, self._moments = jnp.zeros(()), Moments(())

    @property
    def num_envs(self) -> int:
        return self._returns.shape[-1]

    @property
    def scale(self) -> Float[Array, "*members"]:
        """What the rewards are divided by: 1 until one of them has not been 0."""
        scale = jnp.maximum(safe_sqrt(self._moments.variance), self._largest / self.max_return)
        return jnp.where(self._largest == 0, 1, scale)

    def transform(self, transitions: Transition) -> Transition:
        return replace(transitions, reward=transitions.reward / self.scale)

    def observe(self, transitions: Transition) -> "ScaledRewards":
        new = self._counting(transitions)
        return replace(new, agent=self.agent.observe(new.transform(transitions)))

    def update(self, experience: Batch | Transition | Collect, *, key: Key) -> tuple[Tree, ...]:
        """A run observes a rollout after the update, but the rollout counts for its own scale."""
        is_rollout = isinstance(experience, Transition)
        seen = self._counting(flatten_steps(experience)) if is_rollout else self
        updated, *results = AbstractAgentWrapper.update(seen, experience, key=key)
        return replace(self, agent=updated.agent), *results

    def _counting(self, steps: Transition) -> "ScaledRewards":
        if len(steps.reward) % self.num_envs:
            raise ValueError(
                f"`ScaledRewards` has {self.num_envs} environments, but was given "
                f"{len(steps.reward)} steps: give it the `num_envs` that you collect with."
            )

        def add(returns: Array, step: Tree) -> tuple[Array, Array]:
            reward, ended = step
            returns = self.gamma * returns + reward
            return jnp.where(ended, 0, returns), returns

        columns = steps.reward.astype(self._returns.dtype), steps.terminated | steps.truncated
        columns = [x.reshape(-1, self.num_envs) for x in columns]
        latest, returns = jax.lax.scan(add, self._returns, columns, unroll=unroll())
        returns = returns.ravel()
        largest = jnp.maximum(self._largest, jnp.abs(returns).max(where=steps.active, initial=0))
        moments = self._moments.add(returns, steps.active)
        return replace(self, _returns=latest, _largest=largest, _moments=moments)


def check_scaled_envs(agent: AbstractAgent, num_envs: int) -> None:
    for node in jax.tree.leaves(agent, is_leaf=lambda x: isinstance(x, ScaledRewards)):
        if isinstance(node, ScaledRewards) and node.num_envs != num_envs:
            raise ValueError(
                f"The agent learns from {num_envs} environments, but its `ScaledRewards` has "
                f"{node.num_envs}: give it `num_envs={num_envs}`."
            )


def with_episodes_ended(agent: AbstractAgent, where: Flag | bool = True) -> AbstractAgent:
    """`agent` for steps that do not follow on from the last that it observed."""

    def restart(node: Tree) -> Tree:
        if not isinstance(node, ScaledRewards):
            return node
        return replace(node, _returns=jnp.where(where, 0, node._returns))

    return jax.tree.map(restart, agent, is_leaf=lambda x: isinstance(x, ScaledRewards))


def scaled_envs(agent: AbstractAgent) -> int | None:
    """How many environments' steps `observe` expects side by side, if it minds."""
    wrapper = wrapper_in(agent, ScaledRewards)
    return None if wrapper is None else wrapper.num_envs
