"""Learning from recorded steps alone."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ..agents._base import Collect
from ..agents._renumbered import with_own_actions
from ..backend._random import as_key
from ..backend._shared import reshared, unshared
from ..buffers._base import AbstractBuffer
from ..core._data import Transition
from ..core._env import HasSpaces
from ..core._sums import Counter
from ..losses._td import Metrics
from ..support._arguments import as_count
from ..support._tree import copy, default_float, replace
from ..support._types import Count, Key, Self, Tree, UpdateReport
from ._dataset import Dataset, Recorded, as_shared, observe_stored
from ._environments import as_env_of_data, fitted
from ._replay import update
from ._replay_checks import check_data
from ._run import AbstractRun, AgentT
from ._source import AbstractSource
from ._totals import Ended


@final
class _NoSource(AbstractSource):
    num_envs = 0

    def __init__(self):
        """It has no state."""

    def collect(self, *_: object) -> tuple[Transition, "_NoSource"]:
        none = jnp.zeros((0, 0), bool)
        return Transition(None, None, none.astype(default_float()), None, none, none), self

    def count_episodes(self, *_: object) -> tuple["_NoSource", Ended]:
        zero = jnp.zeros((), default_float())
        return self, Ended(jnp.zeros((), jnp.int32), zero, zero)


@final
class OfflineRun(AbstractRun[AgentT, Any]):
    """An agent and a fixed buffer, ready for `train`, whose `steps` then count updates.

    No episodes are played, so follow its progress with `train(..., evaluate=...)`. Before its
    first update the agent is given all the steps to `observe`, as a `Normalized` needs.

    The steps are not copied, and all members of a population share them, unless `buffer` is traced
    by `jit` or `vmap`. A checkpoint holds only their SHA-256, so keep the data itself.

    Args:
        agent: An `AbstractReplayAgent`, such as `IQL` or `DQN`.
        buffer: The recorded steps, as from `from_arrays`. If they lack the `extras` that the
            agent stores, its `step` makes them for each batch.
        batch_size: The number of windows in one update.
        env: Optional. The data is checked against its spaces, and `PBT` scores in it by default.
            It may also be a Minari dataset, or anything else that has the two spaces.
        key: Seeds all of the run's randomness.

    Example:
        ```python
        steps, _ = rl.rollout(lambda obs, key: jnp.int32(obs[3] > 0), env, steps=500, key=key)
        buffer = rl.ReplayBuffer(rl.example_transition(env), 500).extend(steps)
        agent = rl.BC(rl.CategoricalActor(env.observation_space, env.action_space, key=key))
        run = rl.OfflineRun(agent, buffer, batch_size=64, key=key)
        ```
    """

    _buffer: Recorded
    _has_observed: Bool[Array, "*members"]
    batch_size: int = eqx.field(static=True)
    steps_per_iteration = _horizon = 1
    _is_on_policy = False

    def __init__(
        self,
        agent: AgentT,
        buffer: AbstractBuffer,
        *,
        batch_size: Count = 256,
        env: HasSpaces | None = None,
        key: Key,
    ):
        env = None if env is None else as_env_of_data(env, buffer)
        learner: Any = with_own_actions(agent) if env is None else fitted(agent, env)
        check_data(learner, env, buffer, "buffer")
        self._has_observed = jnp.array(False)
        self.agent = copy(learner.for_num_envs(buffer.num_envs or 1))
        self.env = copy(env)
        self.batch_size = as_count(batch_size, "batch_size")
        self._buffer = as_shared(buffer)
        self._key = copy(as_key(key))
        self._source = _NoSource()
        self._steps_done = Counter()
        self._steps_requested = Counter()

    @property
    def buffer(self) -> Tree:
        """The recorded steps. In a population, only priorities have the member axes."""
        return unshared(self._buffer)

    def _begin(self) -> Self:
        """A constructor under `jit` would compile the data in, so observing waits until here."""
        agent = observe_stored(self.agent, self.buffer._ring, ~self._has_observed)
        return replace(self, agent=agent, _has_observed=jnp.ones_like(self._has_observed))

    def _split_sizes(self) -> dict[str, int]:
        return {"`batch_size`": self.batch_size}

    def _learn(
        self, collect: Collect, key: Key, lockstep: bool
    ) -> tuple[Self, UpdateReport, Array, Metrics]:
        agent, dataset, metrics = update(
            self.agent, Dataset(self.buffer), self.batch_size, True, key
        )
        run = replace(self, agent=agent, _buffer=reshared(dataset.data, self._buffer))
        return run, collect(agent)[1], jnp.int32(1), metrics
