"""Learning from replay."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Generic, TypeVar, cast, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Integer

from ..agents._base import AbstractAgent, Collect
from ..backend._data_axis import replicate
from ..backend._kernels import on_cpu
from ..backend._loops import any_member, branchless, repeat_if
from ..backend._processes import to_host
from ..backend._random import split
from ..backend._shared import reshared, unshared
from ..buffers._base import AbstractBuffer
from ..core._data import Transition, flatten_steps
from ..core._env import HasSpaces
from ..core._info import info_read_by, with_info_only
from ..core._policy import AbstractPolicy, Decision, Memory, Needs, random_action
from ..core._sums import Counter
from ..losses._td import Metrics
from ..support._arguments import as_coefficient, as_count, as_int32_leaf
from ..support._tracing import concrete_values
from ..support._tree import as_arrays, conform, copy, default_float, nodes_in, replace, select
from ..support._types import Coefficient, Count, Flag, Key, Number, Obs, Self, Tree, UpdateReport
from ._dataset import Dataset, Recorded, as_shared, observe_stored
from ._environments import as_env, exploring, fitted, start_source
from ._replay import update
from ._replay_checks import check_data, check_replay_parts
from ._run import AbstractRun, AgentT, EnvT

BufferT = TypeVar("BufferT", bound=AbstractBuffer | Mapping[str, AbstractBuffer], covariant=True)


@final
class WarmingUp(AbstractPolicy):
    """A policy whose actions are replaced with random legal ones until it is `ready`."""

    policy: AbstractPolicy
    env: HasSpaces
    ready: Flag

    @property
    def needs(self) -> Needs:
        # It draws its random actions from the observation, so it cannot take a position instead.
        return dataclasses.replace(self.policy.needs, position=False)

    def start(self, *, key: Key) -> Memory:
        return self.policy.start(key=key)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        policy_key, random_key = split(key)
        random = random_action(self.env, obs, key=random_key)

        def act() -> Decision:
            action, *rest = self.policy.step(obs, memory, key=policy_key, explore=explore)
            return select(self.ready, conform(action, random, "action"), random), *as_arrays(rest)

        # Skip the policy only if it has a memory, as a planner does: any other costs less than a
        # branch. One that stores extras must run all the same.
        if memory is None or eqx.filter_eval_shape(act)[2] is not None:
            return act()
        idle = random, memory, None
        return jax.lax.cond(
            any_member(self.ready), lambda: select(self.ready, act(), idle), lambda: idle
        )


@final
class OffPolicyRun(AbstractRun[AgentT, EnvT], Generic[AgentT, EnvT, BufferT]):
    """An agent, its environments and its replay buffer, ready for `train`.

    Each iteration steps all environments `update_period` times, stores the transitions, and makes
    `updates_per_step` updates, each on a fresh batch whose priorities it then refreshes.

    Args:
        agent: An `AbstractReplayAgent` such as `DQN`, or in a shared world a `SharedTeam`, a
            `Team` or `Teams` of them.
        env: An `AbstractEnv`, of which as many copies are stepped as the buffer has `num_envs`; or
            a `GymnasiumEnv` with that many.
        buffer: Built from `example_transition(env, agent)`. It may already hold experience,
            which the agent is then given to `observe`.
            A `SharedTeam` has one buffer, whose `num_envs` counts each agent of each environment. A
            `Team` has a stack with one for each agent, and `Teams` a dict by side.
        batch_size: The number of windows in one update.
        warmup_steps: Environment steps made with uniformly random legal actions before the first
            update, rounded up to whole iterations.
        updates_per_step: Updates in each iteration.
        update_period: Steps of all environments in each iteration.
        data: A buffer of recorded steps, which stays as it is and which a population shares, as in
            `OfflineRun`. The agent observes them before its first step's update.
        data_share: The share of each batch that is drawn from `data`; by default a half.
        key: Seeds all of the run's randomness.

    Example:
        ```python
        agent = rl.DQN(rl.QNetwork(env.observation_space, env.action_space, key=key))
        buffer = rl.ReplayBuffer(rl.example_transition(env), 10_000, num_envs=8)
        run = rl.OffPolicyRun(agent, env, buffer, batch_size=64, warmup_steps=1_000, key=key)
        ```
    """

    buffer: BufferT
    warmup_steps: Integer[Array, "*members"]
    batch_size: int = eqx.field(static=True)
    updates_per_step: int = eqx.field(static=True)
    update_period: int = eqx.field(static=True)
    _data: Recorded
    data_share: Coefficient | None
    _is_on_policy = False

    def __init__(
        self,
        agent: AgentT,
        env: EnvT,
        buffer: BufferT,
        *,
        batch_size: Count,
        warmup_steps: Number,
        updates_per_step: Count = 1,
        update_period: Count = 1,
        data: AbstractBuffer | None = None,
        data_share: Number | None = None,
        key: Key,
    ):
        # These keep the types that they came with, since a wrapper has its agent's attributes.
        adapted: Any = as_env(env)
        learner: Any = fitted(agent, adapted)
        stored: Any = buffer
        check_replay_parts(type(self).__name__, learner, adapted, stored)
        self._data = None
        self.data_share = None
        if data is not None:
            check_data(learner, adapted, data, "data", online=stored)
            self._data = as_shared(data)
            share = 0.5 if data_share is None else data_share
            self.data_share = as_coefficient(share, "data_share", high=1.0)
        elif data_share is not None:
            raise ValueError("`data_share` is the share of `data` in each batch: give `data` too.")
        num_envs = learner.num_envs_in(stored)
        learner = learner.for_num_envs(num_envs).with_episodes_ended()
        # Several agents' steps are stored in another form than they are observed in.
        if not learner.needs.agents:
            learner, stored = _with_prefilled(learner, stored)
        self.agent = copy(learner)
        self.env = copy(adapted)
        self.buffer = copy(learner.map_learners(lambda _, own: own._end_episodes(), stored))
        self.batch_size = as_count(batch_size, "batch_size")
        self.warmup_steps = as_int32_leaf(warmup_steps, "warmup_steps", minimum=0)
        self.updates_per_step = as_count(updates_per_step, "updates_per_step")
        self.update_period = as_count(update_period, "update_period")
        self._source, self._key = start_source(learner, adapted, num_envs, key)
        self._steps_done = Counter()
        self._steps_requested = Counter()

    @property
    def data(self) -> Tree:
        """The recorded steps that are mixed into each batch, if any."""
        return unshared(self._data)

    @property
    def _buffers(self) -> list[AbstractBuffer]:
        return nodes_in(self.buffer, AbstractBuffer)

    @property
    def _info_names(self) -> list[str]:
        return sorted({name for buffer in self._buffers for name in buffer._ring.info_names})

    @property
    def steps_per_iteration(self) -> int:
        return self.update_period * self._source.num_envs

    @property
    def _horizon(self) -> int:
        return self.update_period

    def _split_sizes(self) -> dict[str, int]:
        return {"`batch_size`": self.batch_size}

    def _warmup_steps(self) -> np.ndarray:
        return to_host(self.warmup_steps).astype(np.int64)

    def _planned_updates(self, iterations: int) -> int:
        waiting = max(int(np.max(self._warmup_steps() - self.steps)), 0) // self.steps_per_iteration
        return max(iterations - waiting, 0) * self.updates_per_step

    def _in_lockstep(self) -> bool:
        return np.ptp(self.steps - np.asarray(self.warmup_steps)).item() == 0

    def _behaviour_policy(self) -> AbstractPolicy:
        is_ready = self._steps_done.reached(self.warmup_steps)
        return exploring(WarmingUp(self.agent, cast(HasSpaces, self.env), is_ready), self.agent)

    def _end_episodes(self, where: Array) -> Self:
        agent = self.agent.with_episodes_ended(where)
        buffer = agent.map_learners(lambda _, own: own._end_episodes(where), self.buffer)
        return replace(self, agent=agent, buffer=buffer)

    def _learn(
        self, collect: Collect, key: Key, lockstep: bool
    ) -> tuple[Self, UpdateReport, Array, Metrics]:
        transitions, rest = collect(self._behaviour_policy())
        new = self.agent.experience(rest[0])
        buffer = self.agent.map_learners(_extended, self.buffer, new)
        agent: Tree = self.agent
        if self._data is not None:  # A constructor under `jit` would compile the data in.
            agent = observe_stored(agent, self.data._ring, ~self._steps_done.reached(1))
        agent = agent.observe(flatten_steps(transitions))
        due = self._steps_done.add(self.steps_per_iteration).reached(self.warmup_steps)
        is_lone = self.updates_per_step == 1 and agent.unwrapped.has_cheap_update and not on_cpu()
        gate = True if lockstep and not is_lone else due

        def once(carry: Tree) -> Tree:
            agent, buffer, sums, key = carry
            key, update_key = split(key)
            agent, buffer, metrics = update(agent, buffer, self.batch_size, gate, update_key)
            return agent, buffer, select(gate, jax.tree.map(jnp.add, sums, metrics), sums), key

        if self._data is not None:
            buffer = Dataset(self.data, buffer, self.data_share)
        with branchless(is_lone):
            *_, names = eqx.filter_eval_shape(update, agent, buffer, self.batch_size, gate, key)
            carry = agent, buffer, {name: jnp.zeros((), default_float()) for name in names}, key
            agent, buffer, sums, _ = repeat_if(due, self.updates_per_step, once, carry)
        updates = jnp.where(due, jnp.int32(self.updates_per_step), 0)
        data = None
        if isinstance(buffer, Dataset):
            data = reshared(buffer.data, self._data)
            buffer = buffer.online
        return replace(self, agent=agent, buffer=buffer, _data=data), rest, updates, sums


def _with_prefilled(agent: AbstractAgent, buffer: Tree) -> tuple[Any, Any]:
    """Marks the breaks among the steps that `buffer` holds already, and shows them to `agent`."""
    if not concrete_values(buffer.size).any():
        return agent, buffer
    buffer = buffer._with_breaks()
    return observe_stored(agent, buffer._ring, True), buffer


def _extended(learner: AbstractAgent, buffer: AbstractBuffer, steps: Transition) -> AbstractBuffer:
    stored = buffer._ring.info_names
    if missing := sorted(set(info_read_by(learner)) - set(stored)):
        raise ValueError(
            f"The agent reads `info[{missing[0]!r}]`, which the run's buffer does not store. Build "
            "a new run around it, with a buffer from `rl.example_transition(env, agent)`."
        )
    if learner.needs.novelty:
        steps = replace(steps, novelty=learner.episodic_bonus(steps))
    steps = with_info_only(steps, stored)
    if buffer.num_envs is None:
        steps = flatten_steps(steps)
    return buffer.extend(replicate(steps))
