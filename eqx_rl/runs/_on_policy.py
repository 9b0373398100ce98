"""Learning from the steps that the agent has just taken, or through them."""

import math
from typing import final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from ..agents._base import AbstractAgent, AbstractOnPolicyAgent, AbstractPathwiseAgent, Collect
from ..agents._epochs import AbstractEpochAgent
from ..agents._scaled_rewards import with_episodes_ended
from ..core._data import flatten_steps
from ..core._policy import AbstractPolicy
from ..core._sums import Counter
from ..host._gymnasium import GymnasiumEnv
from ..support._arguments import as_count
from ..support._structure import describe
from ..support._tree import copy, replace
from ..support._types import Count, Key, Tree
from ..teams._teams import teams_of
from ._run import AbstractRun, Metrics, scalar_fields
from ._sources import (
    Env,
    as_env,
    check_agent,
    check_num_envs,
    exploring,
    fitted,
    for_environments,
    learners_in,
    start_source,
)


@final
class OnPolicyRun(AbstractRun):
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

    def __init__(
        self, agent: AbstractAgent, env: Env, *, num_envs: Count, horizon: Count, key: Key
    ):
        env = as_env(env)
        self.num_envs, self.horizon = as_count(num_envs, "num_envs"), as_count(horizon, "horizon")
        for learner in learners_in(agent, "OnPolicyRun"):
            _check_learner(learner, agent, env)
        agent = fitted(agent, env)
        check_agent(agent, env)
        agent = for_environments(agent, self.num_envs)
        self.agent, self.env = copy((with_episodes_ended(agent), env))
        self._split_sizes()  # It refuses minibatches that do not divide a rollout.
        check_num_envs(env, self.num_envs)
        self._source, self._key = start_source(agent, env, self.num_envs, key)
        self._steps_done, self._steps_requested = Counter(), Counter()

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs * self.horizon

    @property
    def _horizon(self) -> int:
        return self.horizon

    def _split_sizes(self) -> dict[str, int]:
        sizes = {"`num_envs`": self.num_envs}
        for team in teams_of(self.agent):
            if isinstance(learner := team._innermost, AbstractEpochAgent):
                rows = learner._count_rows(self.horizon, self.num_envs * team._streams)
                name = "The size of a minibatch" + " in sequences" * learner._is_recurrent
                sizes[name] = math.gcd(sizes.get(name, 0), rows // learner._minibatches_of(rows))
        return sizes

    def _behaviour_policy(self) -> AbstractPolicy:
        return exploring(self.agent, self.agent)

    def _learn(
        self, collect: Collect, key: Key, lockstep: bool
    ) -> tuple["OnPolicyRun", Tree, Array, Metrics]:
        agent = self.agent
        if isinstance(agent._innermost, AbstractPathwiseAgent):
            agent, info, rest = agent.update(collect, key=key)
        else:
            steps, rest = collect(self._behaviour_policy())
            agent, info = agent.update(agent._experience(steps), key=key)
        # Statistics change only now: an update must see the steps as the actor saw them.
        agent = agent.observe(flatten_steps(self._for_agent(rest[0])))
        return replace(self, agent=agent), rest, jnp.int32(1), scalar_fields(info, agent)


def _check_learner(learner: object, agent: AbstractAgent, env: Env) -> None:
    if not isinstance(learner, AbstractOnPolicyAgent | AbstractPathwiseAgent):
        raise TypeError(
            f"`agent` must be an on-policy agent such as `rl.PPO`, got {describe(learner)}. An "
            "agent that learns from replay goes in an `rl.OffPolicyRun`."
        )
    if isinstance(learner, AbstractPathwiseAgent) and isinstance(env, GymnasiumEnv):
        raise TypeError(
            f"{type(learner).__name__} differentiates through its environment, and a Gymnasium one "
            "has no gradients. Use `rl.presets.ppo` or `rl.presets.sac` there, or a task from "
            "`rl.GymnaxEnv` or `rl.BraxEnv`."
        )
    if isinstance(learner, AbstractPathwiseAgent) and agent._team_shape:
        raise TypeError("A team cannot differentiate through its world: make it of PPO or PQN.")
