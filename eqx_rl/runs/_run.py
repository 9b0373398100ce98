"""The interface between a run and the driver."""

import abc
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from ..agents._normalized import Normalized
from ..agents._team import Team, team_shape
from ..core._counter import Counter
from ..core._policy import check_single
from ..core._types import Key, Self, default_float


@final
class Report(eqx.Module):
    """Sums over one iteration of a run.

    Attributes:
        episodes: The number of episodes that ended.
        total_return: The sum of their returns.
        updates: The number of updates made.
        metrics: For each scalar that the agent reports, its sum over those updates.
    """

    episodes: Int32[Array, "*members"]
    total_return: Float[Array, "*members"]
    updates: Int32[Array, "*members"]
    metrics: dict[str, Float[Array, "*members"]]


class AbstractRun(eqx.Module):
    """Everything that training changes, as one module. `train` drives it.

    Attributes:
        agent: The agent as trained so far.
        env: Its environment.
        steps_per_iteration: The environment steps that one iteration makes.
    """

    agent: eqx.AbstractVar[Any]
    env: eqx.AbstractVar[Any]
    steps_per_iteration: eqx.AbstractVar[int]
    _key: eqx.AbstractVar[Key]
    _made: eqx.AbstractVar[Counter]
    _asked: eqx.AbstractVar[Counter]

    @property
    def population_shape(self) -> tuple[int, ...]:
        """The leading member axes: `()` for one run."""
        return self._made.words.shape[:-1]

    @property
    def steps(self) -> np.ndarray:
        """The environment steps that each member has made, as int64 on the host."""
        return self._made.on_host()

    def _in_lockstep(self) -> bool:
        """Whether all members of this population end their warm-up in the same iteration."""
        return False

    def _warmup_steps(self) -> np.ndarray:
        """The steps at which each member begins to learn, and so to take longer over a step."""
        return np.zeros(self.population_shape, np.int64)


class AbstractPureRun(AbstractRun):
    """A run whose environment is in JAX, so that a whole iteration is a pure function."""

    def step(self) -> tuple[Self, Report]:
        """One iteration of collecting and learning, for one member.

        It is pure, so it goes under your own `jit`, `vmap` and `scan`.

        Returns:
            The new run, and a report with the `episodes` that ended, their `total_return`, the
            `updates` made, and the sums of their `metrics`.
        """
        check_single(self.agent, "step")
        return self._step(lockstep=False)

    @abc.abstractmethod
    def _step(self, *, lockstep: bool) -> tuple[Self, Report]:
        """With `lockstep`, no member needs its updates held back while the others learn."""


def check_agent(run: str, agent: Any, env: Any, world: tuple[int, ...]) -> None:
    """Checks that the agent of a `run` fits `env`, whose agent axes are `world`."""
    check_single(agent, run)
    if isinstance(agent, Normalized) and isinstance(agent.agent, Team):
        raise TypeError(
            "`Normalized` cannot wrap a `Team` in a run. Wrap each agent in it, and then make a "
            "team of those."
        )
    if team_shape(agent) != world:
        raise ValueError(
            f"The agent axes must agree, but `agent` has {team_shape(agent)} and the environment's "
            f"observations {world}. A shared world takes `rl.Team(agents)`."
        )
    agent.check_spaces(env.observation_space, env.action_space)


def scalar_fields(info: Any) -> dict[str, Any]:
    """The scalars in an agent's report of an update, by name."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): jnp.asarray(leaf, default_float())
        for path, leaf in jax.tree.leaves_with_path(info)
        if eqx.is_array(leaf) and leaf.shape == ()
    }
