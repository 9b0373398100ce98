"""The adapter for JaxMARL, which is imported on first use."""

import contextlib
import functools
import io
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, final

import equinox as eqx
import numpy as np

from ..backend._random import as_key
from ..core._data import Step
from ..core._env import AbstractEnv, HasSpaces, State
from ..core._spaces import Space, zeros
from ..core._world import by_side
from ..support._extras import import_extra, lenient
from ..support._tree import conform, describe
from ..support._types import Action, Key, Obs, Tree
from . import _jaxmarl_world as world
from ._foreign import (
    Options,
    as_options,
    constructing,
    suggest,
)

if TYPE_CHECKING:
    from jaxmarl.environments import MultiAgentEnv
else:
    MultiAgentEnv = object

_ON_BRAX = "ant_", "halfcheetah_", "hopper_", "humanoid_", "walker2d_"


@final
class JaxMARLEnv(AbstractEnv):
    """A [JaxMARL](https://github.com/FLAIROx/JaxMARL) task, as a world that a team shares.

    It needs the extra `jaxmarl`. Observations, actions and rewards have a leading axis, in the
    order of `agents`. Observations are floats, and `Masked` if the task says which actions are
    available. JaxMARL has one flag for an episode's end, which counts as truncation if only
    the time is up, and otherwise as termination. The state is the task's own.

    Args:
        name: Its registered name, such as `"MPE_simple_spread_v3"`, or an instance of
            `MultiAgentEnv`. Only adapters of the same instance stack.
        options: Arguments of its constructor, such as `num_agents`.
        pad: Whether agents whose spaces differ in size all get the largest. Observations are
            filled up with zeros, surplus discrete actions are illegal, and surplus entries of a
            continuous action are ignored. Without it, such a task is refused.
        sides: Whether it is a world with sides, for `Teams`. An agent's side is its name without
            the number, such as `"adversary"`.
    """

    _task: str | MultiAgentEnv = eqx.field(static=True)
    _options: Options = eqx.field(static=True)
    _has_sides: bool = eqx.field(static=True)

    def __init__(
        self,
        name: str | MultiAgentEnv,
        *,
        options: Mapping[str, object] | None = None,
        pad: bool = False,
        sides: bool = False,
    ):
        _check_task(name)
        self._task = name
        self._options = as_options(options, name)
        self._has_sides = sides
        if getattr(self._env, "auto_reset", False):
            raise ValueError("This task resets within its step: build it with `auto_reset=False`.")
        for agents in world.sides_of(self._env, sides).values():
            sizes = world.sizes(self._env, agents)
            if len(set(sizes)) > 1 and not pad:
                each = ", ".join(f"{agent} {size}" for agent, size in zip(agents, sizes))
                raise ValueError(
                    f"The agents of a team need equal spaces, but those of {self._env.name} "
                    f"differ: {each}. Pass `sides=True` for a team of each kind, or `pad=True` to "
                    "give them all the largest."
                )

    @property
    def _env(self) -> Any:
        if isinstance(self._task, str):
            return _make(self._task, self._options)
        return self._task

    @property
    def agents(self) -> tuple[str, ...]:
        """JaxMARL's names of the agents."""
        return tuple(map(str, world.in_order(self._env, self._has_sides)))

    @property
    def num_agents(self) -> int:
        return len(self._env.agents)

    @property
    def has_sides(self) -> bool:
        return self._has_sides

    def _for_sides(self, f: Callable[[Any, world.Names], Tree]) -> Tree:
        return world.for_sides(functools.partial(f, self._env), self._env, self._has_sides)

    @property
    def observation_space(self) -> Space:
        return self._for_sides(world.observation_space)

    @property
    def action_space(self) -> Space:
        return self._for_sides(world.action_space)

    @property
    def costly_reset(self) -> bool:
        return "MPE" not in self._env.name

    @property
    def takes_turns(self) -> bool:
        return False

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        return world.reset(self._env, self._has_sides, as_key(key))

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        def checked(own: HasSpaces, action: Action, size: int) -> Action:
            return conform(action, zeros(own.action_space), "action", (size,))

        action = by_side(checked, self, action, self._for_sides(lambda _, agents: len(agents)))
        return world.step(self._env, self._has_sides, state, action, as_key(key))

    @property
    def _agents_can_leave(self) -> bool:
        return "SMAX" in self._env.name

    def active_agents(self, state: State) -> Tree:
        """The units that are alive, in SMAX."""
        if not self._agents_can_leave:
            return None
        alive = getattr(state, "state", state).unit_alive  # Built-in enemies nest the state.
        return self._for_sides(lambda env, own: alive[np.array([env.agent_ids[x] for x in own])])

    def world_state(self, state: State) -> Tree:
        """That of the task's `get_world_state`, which SMAX has."""
        with lenient():
            return getattr(self._env, "get_world_state", lambda _: None)(state)


def _import() -> Any:
    with contextlib.redirect_stdout(io.StringIO()):  # It reports on its own optional imports.
        return import_extra("jaxmarl", "jaxmarl", "`rl.JaxMARLEnv`")


def _check_task(task: object) -> None:
    jaxmarl = _import()
    if isinstance(task, str) and task not in (known := jaxmarl.registered_envs):
        raise ValueError(f"JaxMARL has no environment {task!r}. {suggest(task, known)}")
    if not isinstance(task, str | jaxmarl.environments.MultiAgentEnv):
        raise TypeError(
            f"`name` must be a name or a JaxMARL `MultiAgentEnv` without wrappers, got "
            f"{describe(task)}."
        )


@functools.cache
def _make(name: str, options: Options) -> MultiAgentEnv:
    if name.startswith(_ON_BRAX):
        defaults = {"auto_reset": False}
    else:
        defaults = {}
    with constructing(name, options):
        env = _import().make(name, **defaults | dict(options))
    if name.startswith("MPE"):  # These take any keyword, and look up the ones that they know.
        codes = [
            vars(x)["__init__"].__code__ for x in type(env).mro()[:-1] if "__init__" in vars(x)
        ]
        known = {word for code in codes for word in (*code.co_varnames, *code.co_consts)}
        if unknown := sorted(dict(options).keys() - known):
            raise TypeError(f"{name} would ignore the options {unknown}: leave them out.")
    return env
