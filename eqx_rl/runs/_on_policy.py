"""The run of an agent that learns from the steps it has just taken."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..agents._base import AbstractAgent, AbstractOnPolicyAgent, AbstractPathwiseAgent
from ..agents._normalized import innermost
from ..agents._team import Team, by_agent, update_each
from ..core._arguments import as_count
from ..core._counter import Counter
from ..core._data import Transition, flatten_steps
from ..core._env import AbstractEnv
from ..core._population import refuse_list
from ..core._random import split
from ..core._rollout import Carry
from ..core._structure import describe
from ..core._tree import copy, replace
from ..core._types import SINCE_VERSION_2, Count, Key
from ._collection import begin_all, collect, count_episodes, world_shape
from ._run import AbstractPureRun, Report, check_agent, scalar_fields


@final
class OnPolicyRun(AbstractPureRun):
    """An agent that needs no buffer and its environments, ready for `train`.

    Each iteration steps all environments `horizon` times, and makes one `update` from those steps.
    Episodes go on from one iteration to the next.

    Args:
        agent: `PPO`, `PQN`, `APG`, `SHAC`, or your own `AbstractOnPolicyAgent`. In a shared world,
            a `Team` of agents that do not differentiate through it.
        env: An `AbstractEnv`.
        num_envs: How many copies of it are stepped together.
        horizon: Steps of each in one iteration.
        key: Seeds all of the run's randomness.
    """

    agent: AbstractAgent
    env: AbstractEnv
    _carry: Carry
    _returns: Float[Array, "..."]
    _returns_error: Float[Array, "..."] = eqx.field(metadata=SINCE_VERSION_2)
    _key: Key
    _made: Counter
    _asked: Counter
    num_envs: int = eqx.field(static=True)
    horizon: int = eqx.field(static=True)

    def __init__(self, agent: Any, env: Any, *, num_envs: Count, horizon: Count, key: Key):
        _check_parts(agent, env)
        self.agent, self.env = copy((agent, env))
        self.num_envs = as_count(num_envs, "num_envs")
        self.horizon = as_count(horizon, "horizon")
        self._key, begin_key = split(key)
        self._carry, self._returns = begin_all(agent, env, self.num_envs, begin_key)
        self._returns_error = jnp.zeros_like(self._returns)
        self._made, self._asked = Counter(), Counter()

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs * self.horizon

    def _step(self, *, lockstep: bool) -> tuple["OnPolicyRun", Report]:
        key, collect_key, update_key = split(self._key, 3)

        def play(policy: Any) -> tuple[Transition, tuple[Transition, Carry]]:
            played = collect(policy, self.env, self._carry, self.horizon, collect_key)
            return played[0], played

        agent: Any = self.agent
        if isinstance(innermost(agent), AbstractPathwiseAgent):
            agent, info, (transitions, carry) = agent.update(play, key=update_key)
            metrics = scalar_fields(info)
        else:
            transitions, carry = play(agent)[1]
            own = by_agent(transitions) if isinstance(agent, Team) else transitions
            agent, _, metrics = update_each(_update, agent, own, update_key)
        counted = count_episodes(self._returns, self._returns_error, transitions)
        (returns, error), episodes, total = counted
        run = replace(
            self,
            # Statistics change only now: an update must see the steps as the actor saw them.
            agent=agent.observe(flatten_steps(transitions)),
            _carry=carry,
            _returns=returns,
            _returns_error=error,
            _key=key,
            _made=self._made.add(self.steps_per_iteration),
        )
        return run, Report(episodes, total, jnp.int32(1), metrics)


def _update(agent: Any, transitions: Transition, key: Key) -> tuple[Any, None, dict[str, Array]]:
    agent, info = agent.update(transitions, key=key)
    return agent, None, scalar_fields(info)


def _check_parts(agent: Any, env: Any) -> None:
    refuse_list(agent, "OnPolicyRun")
    learner, world = innermost(agent), world_shape(env)
    if not isinstance(learner, AbstractOnPolicyAgent | AbstractPathwiseAgent):
        raise TypeError(
            f"`agent` must be an on-policy agent such as `rl.PPO`, got {describe(learner)}. An "
            "agent that learns from replay goes in an `rl.OffPolicyRun`."
        )
    if world and isinstance(learner, AbstractPathwiseAgent):
        raise TypeError("A team cannot differentiate through its world: make it of PPO or PQN.")
    check_agent("OnPolicyRun", agent, env, world)
