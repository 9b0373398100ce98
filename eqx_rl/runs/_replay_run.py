"""What runs that learn from replay have in common."""

from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from ..agents._base import AbstractReplayAgent
from ..agents._normalized import innermost
from ..agents._team import Team, by_agent, update_each
from ..buffers._base import AbstractBuffer
from ..core._data import Transition, flatten_steps
from ..core._memory import check_fits, tree_bytes
from ..core._policy import AbstractPolicy, random_action
from ..core._population import member, refuse_list
from ..core._processes import to_host
from ..core._random import split
from ..core._rollout import example_transition
from ..core._spaces import Discrete
from ..core._structure import conform, describe
from ..core._tracing import is_traced, known_values
from ..core._tree import any_member, as_arrays, loop, replace, select
from ..core._types import Action, Extras, Flag, Key, Memory, Obs, Self, Tree, default_float
from ._collection import count_episodes
from ._run import AbstractRun, Report, check_agent, scalar_fields


@final
class WarmingUp(AbstractPolicy):
    """A policy whose actions are replaced with random legal ones until it is `ready`."""

    policy: AbstractPolicy
    env: Any
    ready: Flag

    def start(self, *, key: Key) -> Memory:
        return self.policy.start(key=key)

    def step(
        self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True
    ) -> tuple[Action, Memory, Extras]:
        policy_key, random_key = split(key)
        random = random_action(self.env, obs, key=random_key)

        def act() -> tuple[Action, Memory, Extras]:
            action, *rest = self.policy.step(obs, memory, key=policy_key, explore=explore)
            return select(self.ready, conform(action, random, "action"), random), *as_arrays(rest)

        # Extras have to come from the policy, and one without memory costs less than a branch.
        # That leaves those that plan, for which warm-up is worth skipping.
        if memory is None or eqx.filter_eval_shape(act)[2] is not None:
            return act()
        idle = random, memory, None
        return jax.lax.cond(
            any_member(self.ready), lambda: select(self.ready, act(), idle), lambda: idle
        )


class AbstractReplayRun(AbstractRun):
    """What runs that learn from replay do with the steps they collect, wherever those come from."""

    buffer: eqx.AbstractVar[AbstractBuffer]
    warmup_steps: eqx.AbstractVar[Integer[Array, "*members"]]
    batch_size: eqx.AbstractVar[int]
    updates_per_step: eqx.AbstractVar[int]
    update_period: eqx.AbstractVar[int]
    _returns: eqx.AbstractVar[Float[Array, "..."]]
    _returns_error: eqx.AbstractVar[Float[Array, "..."]]

    @property
    def steps_per_iteration(self) -> int:
        return self.update_period * (self.buffer.num_envs or 1)

    def _warmup_steps(self) -> np.ndarray:
        return to_host(self.warmup_steps).astype(np.int64)

    def _behaviour(self, env: Any) -> tuple[AbstractPolicy, Key]:
        """The policy that collects in this iteration, and its key."""
        policy = WarmingUp(self.agent, env, self._made.reached(self.warmup_steps))
        return policy, split(self._key, 3)[1]

    def _absorb(self, transitions: Transition, lockstep: bool) -> tuple[Self, Report]:
        """Ends an iteration: stores its transitions `[update_period, envs]`, and learns."""
        key, _, learn_key = split(self._key, 3)
        counted = count_episodes(self._returns, self._returns_error, transitions)
        (returns, error), episodes, total = counted
        flat = flatten_steps(transitions)
        run = replace(
            self,
            agent=self.agent.observe(flat),
            buffer=self._store(flat if self.buffer.num_envs is None else transitions),
            _returns=returns,
            _returns_error=error,
            _key=key,
            _made=self._made.add(self.steps_per_iteration),
        )
        run, updates, metrics = run._learn(learn_key, lockstep)
        return run, Report(episodes, total, updates, metrics)

    def _store(self, transitions: Transition) -> AbstractBuffer:
        if isinstance(self.agent, Team):
            return eqx.filter_vmap(lambda b, x: b.extend(x))(self.buffer, by_agent(transitions))
        return self.buffer.extend(transitions)

    def _learn(self, key: Key, lockstep: bool) -> tuple[Self, Array, dict[str, Array]]:
        """The iteration's updates, how many they were, and the sums of their metrics."""
        due = self._made.reached(self.warmup_steps)
        # The count is the same for all members, so the loop really is skipped during warm-up.
        count = jnp.where(any_member(due), self.updates_per_step, 0)
        gate = True if lockstep else due

        def once(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            agent, buffer, sums, key = carry
            key, update_key = split(key)
            agent, buffer, metrics = _update(agent, buffer, self.batch_size, gate, update_key)
            return agent, buffer, select(gate, jax.tree.map(jnp.add, sums, metrics), sums), key

        names = eqx.filter_eval_shape(_update, self.agent, self.buffer, self.batch_size, gate, key)[
            2
        ]
        sums = {name: jnp.zeros((), default_float()) for name in names}
        agent, buffer, sums, _ = loop(count, once, (self.agent, self.buffer, sums, key))
        updates = jnp.where(due, jnp.int32(self.updates_per_step), 0)
        return replace(self, agent=agent, buffer=buffer), updates, sums


@eqx.filter_jit  # So that finding the names of the metrics costs no second trace.
def _update(agent: Any, buffer: Any, batch_size: int, due: Flag | bool, key: Key) -> Tree:
    """One update if it is `due`: the new agent and buffer, and the metrics."""

    def update(agent: Any, buffer: AbstractBuffer, key: Key) -> Tree:
        sample_key, update_key = split(key)
        batch = buffer.sample(batch_size, key=sample_key, window=agent.window)
        updated, info = agent.update(batch, key=update_key)
        buffer = buffer.update_priorities(batch.ids, info.priorities, where=due)
        return select(due, updated, agent), buffer, scalar_fields(info)

    return update_each(update, agent, buffer, key)


def resumed(buffer: AbstractBuffer) -> AbstractBuffer:
    """`buffer`, or a team's buffers, ready for the steps of new episodes."""
    return eqx.filter_vmap(resumed)(buffer) if buffer.size.ndim else buffer._end_episodes()


def check_parts(run: str, agent: Any, env: Any, buffer: Any, world: tuple[int, ...]) -> None:
    """Checks that the parts of a `run` fit, given the agent axes of its `world`."""
    refuse_list(agent, run)
    refuse_list(buffer, run)
    if not isinstance(innermost(agent), AbstractReplayAgent):
        raise TypeError(
            f"`agent` must be a replay agent such as `rl.DQN`, got {describe(innermost(agent))}. "
            "An agent that needs no buffer goes in an `rl.OnPolicyRun`."
        )
    if not isinstance(buffer, AbstractBuffer):
        raise TypeError(
            f"`buffer` must be a buffer such as `rl.ReplayBuffer`, got {describe(buffer)}."
        )
    check_agent(run, agent, env, world)
    if buffer.size.shape != world:
        raise ValueError(
            f"The agent axes must agree, but `agent` has {world} and `buffer` {buffer.size.shape}. "
            "A team takes a stack of as many buffers; for a population, map the run with "
            "`eqx.filter_vmap`."
        )
    agent = member(agent.agents, 0) if world else agent
    try:
        conform(example_transition(env, agent), buffer._ring.example, "transition")
    except (TypeError, ValueError) as error:
        raise ValueError(
            "The buffer cannot hold this run's transitions: build it from "
            f"`rl.example_transition(env, agent)`. {error}"
        ) from error
    _check_stored_actions(buffer, env.action_space)
    if not is_traced(buffer):
        remedy = "build the run under `eqx.filter_jit`, which needs no copy, or lower `capacity`"
        check_fits(2 * tree_bytes(buffer), "The buffer and the run's copy", remedy)
    if buffer.capacity < agent.window * (buffer.num_envs or 1):
        raise ValueError(
            f"A `capacity` of {buffer.capacity} cannot hold a window of {agent.window} steps for "
            f"each of {buffer.num_envs or 1} environments: raise it."
        )


def _check_stored_actions(buffer: AbstractBuffer, space: Any) -> None:
    if isinstance(space, Discrete) and known_values(buffer.size).any():
        actions = known_values(buffer._ring.items.action)
        if (wrong := actions[(actions < 0) | (actions >= space.n)]).size:
            raise ValueError(
                f"The buffer holds the action {wrong[0]}, but the environment's are 0 to "
                f"{space.n - 1}: renumber the recorded actions."
            )
