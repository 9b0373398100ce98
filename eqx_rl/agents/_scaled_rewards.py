"""A scale for the rewards that travels with an agent."""

from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..backend._kernels import safe_sqrt, unroll
from ..core._calls import check_single
from ..core._data import Batch, Transition, flatten_steps
from ..core._sums import Moments
from ..core._weights import Frozen
from ..support._arguments import as_coefficient, as_count
from ..support._tree import copy, replace
from ..support._types import Coefficient, Count, Flag, Key, Number, Tree
from ._base import AbstractAgent, Collect
from ._learning import ValueMetrics
from ._task_units import VALUE_METHODS, InRawRewards
from ._wrapper import AbstractAgentWrapper, wrapper_in

_COSTS_IN_A_PRIZE = 64


@final
class ScaledRewards(AbstractAgentWrapper):
    """An agent that learns from rewards divided by the size of the discounted return.

    Each environment keeps `G = gamma * G + reward`, with the agent's `gamma`. The buffer and the
    history keep the raw rewards. `q_values`, `value`, the networks that give values, and the values
    in a report are scaled back to the task's units. Losses and the temperature are not.

    Args:
        agent: The agent inside, found as the attribute `agent`. In a `Team`, wrap each member.
        num_envs: How many environments' steps `observe` is given side by side; in a `SharedTeam`,
            times its `num_agents`. By default a run fills it in, and until then it is 1.
        max_return: The scale keeps every `G` so far within this (Lee et al., 2025).
        by: With `"deviation"`, the scale is also at least the deviation of all `G` so far
            (Engstrom et al., 2020), and `G` begins afresh with each episode. With `"largest"` it is
            not, and `G` goes on through a time limit, as a value does. So the largest values are
            then near `max_return` in any task. With `"prize"`, the largest single reward becomes
            `max_return`. Until one has been positive, a prize is taken to be worth 64 of the
            largest cost, so that an agent which is optimistic by that much keeps searching.

    Example:
        ```python
        agent = rl.DQN(rl.QNetwork(env.observation_space, env.action_space, key=key))
        agent = rl.ScaledRewards(agent, max_return=5, by="largest")
        ```
    """

    max_return: Coefficient
    _returns: Float[Array, "*members envs"]
    _largest: Float[Array, "*members"]
    _moments: Moments
    by: str = eqx.field(static=True, default="deviation")
    _has_own_num_envs: bool = eqx.field(static=True, default=False)
    _has_gained: Bool[Array, "*members"] | None = None

    def __init__(
        self,
        agent: AbstractAgent,
        *,
        num_envs: Count | None = None,
        max_return: Number = 10.0,
        by: str = "deviation",
    ):
        self.agent = copy(agent)
        self.__check_init__()
        check_single(agent, "ScaledRewards")
        if agent.needs.agents:
            raise TypeError("Each agent of a team has rewards of its own: wrap them, not the team.")
        if getattr(agent, "gamma", None) is None:
            raise TypeError("`ScaledRewards` discounts by `agent.gamma`: give your agent one.")
        if by not in ("deviation", "largest", "prize"):
            raise ValueError(f'`by` must be "deviation", "largest" or "prize", got {by!r}.')
        self.by = by
        self.max_return = as_coefficient(max_return, "max_return", low=1e-30)
        self._has_own_num_envs = num_envs is not None
        self._returns = jnp.zeros(1 if num_envs is None else as_count(num_envs, "num_envs"))
        self._largest = jnp.zeros(())
        self._moments = Moments(())
        self._has_gained = jnp.array(False) if by == "prize" else None

    def __getattr__(self, name: str) -> Any:
        value = AbstractAgentWrapper.__getattr__(self, name)
        if callable(value) and (name in VALUE_METHODS or name in self.unwrapped.value_networks):
            return InRawRewards(value, Frozen(replace(self, agent=None)))
        return value

    @property
    def num_envs(self) -> int:
        return self._returns.shape[-1]

    @property
    def scale(self) -> Float[Array, "*members"]:
        """What the rewards are divided by: 1 until one of them has not been 0."""
        scale = self._largest / self.max_return
        if self.by == "deviation":
            scale = jnp.maximum(safe_sqrt(self._moments.variance), scale)
        if self._has_gained is not None:
            scale = jnp.where(self._has_gained, scale, _COSTS_IN_A_PRIZE * scale)
        return jnp.where(self._largest == 0, 1, scale)

    def for_num_envs(self, num_envs: int) -> "ScaledRewards":
        """With a running return for each of so many environments."""
        wrapper = replace(self, agent=self.agent.for_num_envs(num_envs))
        if self.num_envs == num_envs:
            return wrapper
        if self._has_own_num_envs:
            raise ValueError(
                f"The agent learns from {num_envs} environments, but its `ScaledRewards` has "
                f"{self.num_envs}: leave its `num_envs` out, or give it `num_envs={num_envs}`."
            )
        return replace(wrapper, _returns=jnp.zeros((*self._returns.shape[:-1], num_envs)))

    def with_episodes_ended(self, where: Flag | bool = True) -> "ScaledRewards":
        agent = self.agent.with_episodes_ended(where)
        return replace(self, agent=agent, _returns=jnp.where(where, 0, self._returns))

    def transform(self, transitions: Transition) -> Transition:
        return replace(transitions, reward=transitions.reward / self.scale)

    def observe(self, transitions: Transition) -> "ScaledRewards":
        new = self._counting(transitions)
        return replace(new, agent=self.agent.observe(new.transform(transitions)))

    def update(self, experience: Batch | Transition | Collect, *, key: Key) -> tuple[Tree, ...]:
        """A run observes a rollout after the update, but the rollout counts for its own scale."""
        if not isinstance(experience, Batch | Transition):
            return self._update_through(experience, key)
        is_rollout = isinstance(experience, Transition)
        if is_rollout:
            seen = self._counting(flatten_steps(experience))
        else:
            seen = self
        updated, info, *rest = AbstractAgentWrapper.update(seen, experience, key=key)
        if isinstance(info, ValueMetrics):
            info = info.times(seen.scale)
        return replace(self, agent=updated.agent), info, *rest

    def _update_through(self, collect: Collect, key: Key) -> tuple[Tree, ...]:
        """For an agent that collects its own rollout, so as to differentiate it."""

        def scaled(agent: Tree) -> tuple[Transition, Tree]:
            steps, rest = collect(replace(self, agent=agent))
            seen = self._counting(flatten_steps(jax.lax.stop_gradient(steps)))
            return seen.transform(steps), rest

        inner: Tree = self.agent
        agent, *results = inner.update(scaled, key=key)
        return replace(self, agent=agent), *results

    def _counting(self, steps: Transition) -> "ScaledRewards":
        is_uneven = len(steps.reward) % self.num_envs != 0
        if is_uneven and self._has_own_num_envs:
            raise ValueError(
                f"`ScaledRewards` has {self.num_envs} environments, but was given "
                f"{len(steps.reward)} steps: give it the `num_envs` that you collect with."
            )
        if self._has_gained is None:
            return self._counting_returns(steps, is_uneven)
        largest = jnp.abs(steps.reward).max(where=steps.active, initial=0)
        return replace(
            self,
            _largest=jnp.maximum(self._largest, largest.astype(self._largest.dtype)),
            _has_gained=self._has_gained | (steps.reward > 0).any(where=steps.active),
        )

    def _counting_returns(self, steps: Transition, is_uneven: bool) -> "ScaledRewards":
        def add(returns: Array, step: Tree) -> tuple[Array, Array]:
            reward, ended = step
            returns = self.gamma * returns + reward
            return jnp.where(ended, 0, returns), returns

        ended = steps.terminated
        if self.by == "deviation":
            ended |= steps.truncated
        columns = steps.reward.astype(self._returns.dtype), ended
        # Steps from elsewhere than the agent's run count as those of one environment.
        width = 1 if is_uneven else self.num_envs
        columns = [x.reshape(-1, width) for x in columns]
        latest, returns = jax.lax.scan(add, self._returns[:width], columns, unroll=unroll())
        if is_uneven:
            latest = self._returns.at[:1].set(latest)
        returns = returns.ravel()
        largest = jnp.maximum(self._largest, jnp.abs(returns).max(where=steps.active, initial=0))
        moments = self._moments
        if self.by == "deviation":
            moments = moments.add(returns, steps.active)
        return replace(self, _returns=latest, _largest=largest, _moments=moments)


def scaled_envs(agent: AbstractAgent) -> int | None:
    """How many environments' steps `observe` expects side by side, if it minds."""
    wrapper = wrapper_in(agent, ScaledRewards)
    return None if wrapper is None else wrapper.num_envs
