"""Learning from the steps that the agent has just taken, or through them."""

import math
from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from ..agents._base import AbstractAgent, AbstractOnPolicyAgent, AbstractPathwiseAgent, Collect
from ..core._data import flatten_steps
from ..core._policy import AbstractPolicy
from ..core._sums import Counter
from ..losses._td import Metrics
from ..networks._recall import has_memory
from ..support._arguments import as_count
from ..support._tree import copy, describe, replace
from ..support._types import Count, Key, UpdateReport
from ._environments import (
    Env,
    as_env,
    check_gives_info,
    check_num_envs,
    exploring,
    fitted,
    learner_in,
    start_source,
)
from ._run import AbstractRun, AgentT, EnvT, scalar_fields
from ._source import AbstractHostEnv


@final
class OnPolicyRun(AbstractRun[AgentT, EnvT]):
    """An agent that needs no buffer and its environments, ready for `train`.

    Each iteration steps all environments `horizon` times, and makes one `update` from those steps.
    Episodes go on from one iteration to the next.

    Args:
        agent: `PPO`, `PQN`, `APG`, `SHAC`, or your own `AbstractOnPolicyAgent`. In a shared world,
            a `SharedTeam`, a `Team` or `Teams` of agents that do not differentiate through it.
        env: An `AbstractEnv`; or a `GymnasiumEnv`, unless the agent differentiates through it.
        num_envs: How many copies of it are stepped together: for Gymnasium, `env.num_envs`.
        horizon: Steps of each in one iteration.
        key: Seeds all of the run's randomness.

    Example:
        ```python
        agent = rl.PQN(rl.QNetwork(env.observation_space, env.action_space, key=key))
        run = rl.OnPolicyRun(agent, env, num_envs=16, horizon=32, key=key)
        ```
    """

    num_envs: int = eqx.field(static=True)
    horizon: int = eqx.field(static=True)
    _is_on_policy = True

    def __init__(self, agent: AgentT, env: EnvT, *, num_envs: Count, horizon: Count, key: Key):
        # These keep the types that they came with, since a wrapper has its agent's attributes.
        adapted: Any = as_env(env)
        self.num_envs = as_count(num_envs, "num_envs")
        self.horizon = as_count(horizon, "horizon")
        _check_learner(learner_in(agent, "OnPolicyRun"), agent, adapted)
        learner: Any = fitted(agent, adapted)
        learner.check_env(adapted)
        check_gives_info(learner, adapted)
        learner = learner.for_num_envs(self.num_envs).with_episodes_ended()
        learner.minibatch_sizes(self.horizon, self.num_envs)  # They must divide a rollout.
        check_num_envs(adapted, self.num_envs)
        self.agent = copy(learner)
        self.env = copy(adapted)
        self._source, self._key = start_source(learner, adapted, self.num_envs, key)
        self._steps_done = Counter()
        self._steps_requested = Counter()

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs * self.horizon

    @property
    def _horizon(self) -> int:
        return self.horizon

    def _split_sizes(self) -> dict[str, int]:
        sizes = {"`num_envs`": self.num_envs}
        if minibatches := self.agent.minibatch_sizes(self.horizon, self.num_envs):
            unit = " in sequences" if has_memory(self.agent) else ""
            sizes[f"The size of a minibatch{unit}"] = math.gcd(*minibatches)
        return sizes

    def _behaviour_policy(self) -> AbstractPolicy:
        return exploring(self.agent, self.agent)

    def _learn(
        self, collect: Collect, key: Key, lockstep: bool
    ) -> tuple["OnPolicyRun", UpdateReport, Array, Metrics]:
        agent: Any = self.agent
        if isinstance(agent.unwrapped, AbstractPathwiseAgent):
            agent, info, rest = agent.update(collect, key=key)
        else:
            steps, rest = collect(self._behaviour_policy())
            agent, info = agent.update(agent.experience(steps), key=key)
        # Statistics change only now: an update must see the steps as the actor saw them.
        agent = agent.observe(flatten_steps(rest[0]))
        return replace(self, agent=agent), rest, jnp.int32(1), scalar_fields(info, agent)


def _check_learner(learner: object, agent: AbstractAgent, env: Env) -> None:
    if not isinstance(learner, AbstractOnPolicyAgent | AbstractPathwiseAgent):
        raise TypeError(
            f"`agent` must be an on-policy agent such as `rl.PPO`, got {describe(learner)}. An "
            "agent that learns from replay goes in an `rl.OffPolicyRun`."
        )
    if isinstance(learner, AbstractPathwiseAgent) and isinstance(env, AbstractHostEnv):
        raise env._no_gradients(type(learner).__name__)
    if isinstance(learner, AbstractPathwiseAgent) and agent.needs.agents:
        raise TypeError("A team cannot differentiate through its world: make it of PPO or PQN.")
