"""The adapter for PettingZoo, whose shared worlds live on the host."""

import contextlib
import copy
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, final

import jax
import numpy as np

from ..core._env import AbstractHostWorld
from ..core._policy import AbstractPolicy
from ..core._spaces import Space
from ..runs._source import AbstractHostEnv
from ..support._arguments import as_count
from ..support._extras import import_extra
from ..support._tree import default_float
from ..support._types import Action, Count, Key, Obs, Tree
from ._camera import film, first_picture
from ._evaluate import play_on_host
from ._fixed import FixedWorld, Outline
from ._roster import ByAgent, Roster
from ._session import HostSource
from ._settings import comparable
from ._world_pool import WorldPool, checked_reset

_TURNS = (
    "This is a turn-based (AEC) environment, but `rl.PettingZooEnv` is for agents that act at "
    "once. Pass the task's `parallel_env` if it has one. For a board game, use `rl.PgxEnv` with "
    "`rl.presets.alphazero`."
)


@final
class PettingZooEnv(AbstractHostEnv, AbstractHostWorld):
    """A parallel environment of [PettingZoo](https://pettingzoo.farama.org), as a shared world.

    It needs the extra `pettingzoo`. Like a `GymnasiumEnv`, it is for a run or for `evaluate`, and a
    later `train` goes on with the episodes under way. An episode ends when no agent is left. Until
    then, an agent that is terminated or truncated has left the world. Observations are `Masked` if
    they or the infos have an `action_mask`.

    Args:
        make: A function that makes a `ParallelEnv`, such as `simple_spread_v4.parallel_env`. Each
            member of a population, and `evaluate`, gets copies of its own.
        num_envs: How many copies a member steps together.
        options: Arguments of `make`.
        pad: Whether agents whose spaces differ in size all get the largest, as in `JaxMARLEnv`.
        sides: Whether it is a world with sides, for `Teams`. An agent's side is its name without
            the number, such as `"adversary"`.
        use_state: Whether a central critic or a mixer sees the environment's `state()`, and not all
            agents' observations. By default it does if there is one, and that is no image.

    Attributes:
        agents: PettingZoo's names, in the order of the agent axis.
        observation_space: One agent's, or a dict of those by side.
        action_space: Likewise.
        num_envs: How many environments a member steps together.
    """

    # What a session asks of any adapter, and only Gymnasium's have a use for.
    _may_use_jax = True
    _has_found_masks = False
    _statistics_shapes = _first_statistics = property(lambda _: {})

    def __init__(
        self,
        make: Callable[..., Any],
        *,
        num_envs: Count = 1,
        options: Mapping[str, Any] | None = None,
        pad: bool = False,
        sides: bool = False,
        use_state: bool | None = None,
    ):
        pettingzoo = import_extra("pettingzoo", "pettingzoo", "`rl.PettingZooEnv`")
        if isinstance(make, pettingzoo.AECEnv):
            raise TypeError(_TURNS)
        if not callable(make):
            raise TypeError(
                "A run and `evaluate` each need copies of their own, so `rl.PettingZooEnv` takes a "
                "function that makes the environment, such as `simple_spread_v4.parallel_env` "
                f"without brackets. Got {make!r}."
            )
        self.num_envs: int = as_count(num_envs, "num_envs")
        self._maker = make
        self._options = dict(options or {})
        env = self._make_one()
        _, infos = checked_reset(env, 0)
        self._roster = roster = Roster(env, infos, pad=pad, has_sides=sides)
        state_shapes = _state_shapes(env, use_state)
        self._name = getattr(env, "metadata", {}).get("name")
        env.close()
        self.agents: tuple[Hashable, ...] = roster.names
        self.action_space = roster.for_sides(lambda side: side.action_space)
        observation_space = roster.for_sides(lambda side: side.observation_space)
        sizes = roster.for_sides(lambda side: len(side.players))
        self._outline: Outline = Outline(observation_space, self.action_space, sizes, state_shapes)
        self._arguments = {
            "pad": bool(pad),
            "sides": bool(sides),
            "state": state_shapes is not None,
        }
        self._pools: dict[str, WorldPool] = {}

    @property
    def observation_space(self) -> Space:
        return self._outline.observation_space

    @property
    def num_agents(self) -> int:
        return len(self.agents)

    def __repr__(self) -> str:
        return f"PettingZooEnv({self.num_agents} agents, num_envs={self.num_envs})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own environments."""
        return vars(self) | {"_pools": {}}

    def encode(self, observations: ByAgent, infos: ByAgent, agents: Sequence[Hashable]) -> Obs:
        """The dicts of a `reset` or a `step` as a team takes them, given the present `agents`."""
        active = np.array([[name in agents for name in self.agents]])
        return jax.tree.map(lambda x: x[0], self._roster.encode([observations], [infos], active))

    def decode(self, action: Action, agents: Sequence[Hashable]) -> dict[Hashable, Any]:
        """A team's action as the dict for `step`, for the environment's present `agents`."""
        actions = jax.tree.map(lambda x: np.asarray(x)[None], action)
        return dict(self._roster.decode(actions, [agents])[0])

    def close(self) -> None:
        """Closes the environments that have been made."""
        while self._pools:
            self._pools.popitem()[1].close()

    def _make_one(self) -> Any:
        from pettingzoo import AECEnv, ParallelEnv
        from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper

        env = self._maker(**self._options)
        if isinstance(env, AECEnv | turn_based_aec_to_parallel_wrapper):
            raise TypeError(_TURNS)
        if not isinstance(env, ParallelEnv):
            raise TypeError(f"`make` must give a `pettingzoo.ParallelEnv`, but gave {env!r}.")
        if not getattr(env, "possible_agents", None):
            raise TypeError(
                "The environment has no `possible_agents`, but arrays need a row for each agent "
                "that can appear: list them there."
            )
        return env

    @classmethod
    def _accepts(cls, env: object) -> bool:
        """Its objects are refused by the constructor, which says what to pass."""
        pettingzoo = sys.modules.get("pettingzoo")
        if pettingzoo is None:
            return False
        return isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv)

    def _check_num_envs(self, num_envs: int, name: str) -> None:
        if num_envs != self.num_envs:
            raise ValueError(
                f"{name} is {num_envs}, but the PettingZoo environment brings {self.num_envs}. "
                f"Leave it out, or use `rl.PettingZooEnv(make, num_envs={num_envs})`."
            )

    def _no_gradients(self, user: str) -> TypeError:
        return TypeError(
            f"{user} differentiates through its environment, and a PettingZoo one has no "
            "gradients. Use `rl.presets.mappo` there."
        )

    def _source(self) -> HostSource:
        return HostSource(self.num_envs)

    def _play(
        self,
        policy: AbstractPolicy,
        episodes: int,
        key: Key,
        max_steps: int,
        info: bool,
        explore: bool,
    ) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        return play_on_host(policy, self, episodes, key, max_steps, info, explore)

    def _film(self, policy: AbstractPolicy, path: Path, key: Key, max_steps: int) -> None:
        twin = copy.copy(self)
        twin.num_envs = 1
        with contextlib.closing(twin):
            metadata = getattr(twin._lone_evaluation_pool().first_env, "metadata", {})
            film(policy, twin, first_picture, metadata.get("render_fps"), path, key, max_steps)

    def _fixed(self, reads_state: bool) -> FixedWorld:
        return FixedWorld(self._outline, reads_state)

    def _settings(self) -> dict[str, Any]:
        # A library's function counts by its name, which PettingZoo's own tasks all share.
        task = {"name": self._name, "agents": list(map(str, self.agents))}
        return {"make": self._maker, "options": self._options, **task, **self._arguments}

    @property
    def _recipe(self) -> object:
        """Equal for adapters that would give members the same environments, so that they stack."""
        return self._maker, self.num_envs, comparable(self._options), self._arguments

    def _why_no_copies(self) -> None:
        return None

    def _check_members(self, members: int) -> None:
        """Any number can have environments of their own."""

    def _pool(self, members: int, evaluation: bool = False) -> WorldPool:
        """The environments of all members."""
        name = "evaluation" if evaluation else "training"
        size = members * self.num_envs
        if name in self._pools and self._pools[name].size != size:
            self._pools.pop(name).close()
        if name not in self._pools:
            envs = [self._make_one() for _ in range(size)]
            others = [env for pool in self._pools.values() for env in pool.env]
            if len({id(env.unwrapped) for env in envs + others}) < size + len(others):
                raise ValueError("`make` gave the same environment twice: make one in each call.")
            self._pools[name] = WorldPool(envs, self._roster, self._outline.state_shapes)
        return self._pools[name]

    def _lone_evaluation_pool(self) -> WorldPool:
        return self._pool(1, evaluation=True)

    def _paused(self, members: int) -> Any:
        """The episodes under way for so many members."""
        pool = self._pools.get("training")
        if pool is None or pool.size != members * self.num_envs:
            return None
        return pool.paused


def _state_shapes(env: Any, use_state: bool | None) -> Tree:
    if use_state is False:
        return None
    state = _state_of(env)
    if state is None and use_state:
        raise ValueError("The environment has no `state()`: leave `use_state` out.")
    # A picture of the whole world, for each agent and step, would not fit in memory.
    if use_state is None and any(np.ndim(x) > 2 for x in jax.tree.leaves(state)):
        return None
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), default_float()), state)


def _state_of(env: Any) -> Tree:
    if not callable(env.unwrapped.state):  # Some keep their own variables under that name.
        return None
    try:
        return env.state()
    except NotImplementedError:
        return None
    except Exception as error:
        # PettingZoo's own `state` fails in writing its message, if the class has no `metadata`.
        if isinstance(error, AttributeError) and error.name == "metadata":
            return None
        error.add_note("To do without the environment's `state()`, pass `use_state=False`.")
        raise
