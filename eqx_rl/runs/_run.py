"""A run: a source of experience, and a way of learning from it."""

import abc
from typing import Generic, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..agents._base import AbstractAgent, AbstractPathwiseAgent, Collect
from ..agents._learning import scalars_in
from ..backend._kernels import for_any_backend, materialize
from ..backend._random import split
from ..core._calls import check_single
from ..core._data import Transition
from ..core._info import ended_sums, explaining_unread_info, info_read_by, named_values
from ..core._policy import AbstractPolicy
from ..core._sums import Counter
from ..losses._td import Metrics
from ..support._tree import default_float, replace
from ..support._types import Key, Self, UpdateReport
from ._source import AbstractSource
from ._summary import summarize
from ._totals import Report

AgentT = TypeVar("AgentT", bound=AbstractAgent, covariant=True)
EnvT = TypeVar("EnvT", covariant=True)
Collected: TypeAlias = tuple[Transition, AbstractSource]


class AbstractRun(eqx.Module, Generic[AgentT, EnvT]):
    """Everything that training changes, as one module. `train` drives it.

    Its `_source` collects experience, and a subclass says how the agent learns from that.

    Attributes:
        agent: The agent as trained so far.
        env: Its environment.
        steps_per_iteration: The environment steps that one iteration makes.
    """

    agent: AgentT
    env: EnvT
    _source: AbstractSource
    _key: Key
    _steps_done: Counter
    _steps_requested: Counter
    steps_per_iteration: eqx.AbstractVar[int]
    _horizon: eqx.AbstractVar[int]
    """The steps of each environment in one iteration."""
    _is_on_policy: eqx.AbstractClassVar[bool]
    """Whether it may learn only from steps of the present policy."""

    def __repr__(self) -> str:
        return summarize(self)

    @property
    def population_shape(self) -> tuple[int, ...]:
        """The leading member axes: `()` for one run."""
        return self._steps_done.words.shape[:-1]

    @property
    def steps(self) -> np.ndarray:
        """The environment steps that each member has made, as int64 on the host."""
        return self._steps_done.on_host()

    def step(self) -> tuple[Self, Report]:
        """One iteration of collecting and learning, for one member in a JAX environment.

        It is pure, so it goes under your own `jit`, `vmap` and `scan`.

        Returns:
            The new run, and a report with the `episodes` that ended, their `total_return` and
            `total_length`, the sums of their last `info`, the `updates` made, and the sums of their
            `metrics`.
        """
        check_single(self.agent, "step")
        return for_any_backend(lambda run: run._begin()._step(lockstep=False), self)

    def _begin(self) -> Self:
        """Does what must precede the first iteration. Later calls change nothing."""
        is_after_a_break = self._source.is_after_a_break
        if is_after_a_break is None:
            return self
        return self._end_episodes(is_after_a_break)

    def _keys(self) -> Array:
        """The next iteration's, and this one's for collecting and for learning."""
        return materialize(split(self._key, 3))

    def _collect(self, policy: AbstractPolicy, key: Key) -> Collected:
        for_gradients = isinstance(self.agent.unwrapped, AbstractPathwiseAgent)
        return self._source.collect(policy, self.env, self._horizon, key, for_gradients)

    @property
    def _info_names(self) -> list[str]:
        """The entries of a step's `info` that it needs."""
        return info_read_by(self.agent)

    def _step(self, *, lockstep: bool, collected: Collected | None = None) -> tuple[Self, Report]:
        """One iteration, on the steps that have been `collected` for it if there are any.

        With `lockstep`, no member needs its updates held back while the others learn.
        """
        key, collect_key, learn_key = self._keys()

        def collect(policy: AbstractPolicy) -> tuple[Transition, Collected]:
            transitions, source = collected or self._collect(policy, collect_key)
            return transitions, (transitions, source)

        with explaining_unread_info():
            run, (transitions, source), updates, metrics = self._learn(collect, learn_key, lockstep)
        source, ended = source.count_episodes(transitions)
        steps = self._steps_done.add(self.steps_per_iteration)
        run = replace(run, _source=source, _key=key, _steps_done=steps)
        collections, step_reward = _step_reward(transitions)
        report = Report(
            episodes=ended.episodes,
            total_return=ended.total_return,
            total_length=ended.total_length,
            collections=collections,
            step_reward=step_reward,
            updates=updates,
            metrics=metrics,
            info=ended_sums(transitions),
        )
        return run, report

    @abc.abstractmethod
    def _learn(
        self, collect: Collect, key: Key, lockstep: bool
    ) -> tuple[Self, UpdateReport, Array, Metrics]:
        """Calls `collect` once, and learns.

        Returns the run, the second result of `collect`, the updates made, and their summed metrics.
        """

    @abc.abstractmethod
    def _split_sizes(self) -> dict[str, int]:
        """By description, the lengths of the axes that several devices would have to share."""

    def _behaviour_policy(self) -> AbstractPolicy:
        """The policy that collects in this iteration."""
        return self.agent

    def _end_episodes(self, where: Array) -> Self:
        """Takes note, if `where` is true, that the next steps do not follow on from the last."""
        return replace(self, agent=self.agent.with_episodes_ended(where))

    def _in_lockstep(self) -> bool:
        """Whether all members of this population end their warm-up in the same iteration."""
        return False

    def _planned_updates(self, iterations: int) -> int:
        """The fewest updates that any member makes in so many further iterations."""
        return iterations

    def _warmup_steps(self) -> np.ndarray:
        """The steps at which each member begins to learn, and so to take longer over a step."""
        return np.zeros(self.population_shape, np.int64)


def _step_reward(transitions: Transition) -> tuple[Array, Array]:
    """A report's `collections` and `step_reward`."""
    rewards = [x.ravel() for x in jax.tree.leaves(transitions.reward) if x.size]
    if not rewards:
        return jnp.int32(0), jnp.zeros((), default_float())
    return jnp.int32(1), jnp.concatenate(rewards).mean(dtype=default_float())


def scalar_fields(report: UpdateReport, agent: AbstractAgent) -> Metrics:
    """The scalars in the report of an update, by name. A stack of learners gives its means."""
    scalars = agent.map_learners(lambda _, own: scalars_in(own), report)
    return {name: jnp.mean(x, dtype=default_float()) for name, x in named_values(scalars)}
