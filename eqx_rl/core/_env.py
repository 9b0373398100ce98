"""The interface of an environment."""

import abc
from pathlib import Path
from typing import Any, Protocol, TypeAlias, final, runtime_checkable

import equinox as eqx

from ..support._tree import describe
from ..support._types import Action, Key, Obs, Tree
from ._data import Step
from ._info import explaining_changed_keys
from ._spaces import Space

State: TypeAlias = Any
_STEP_FIELDS = "obs", "reward", "terminated", "truncated"


@runtime_checkable
class HasSpaces(Protocol):
    """An environment of any kind."""

    @property
    def observation_space(self) -> Space: ...

    @property
    def action_space(self) -> Space: ...


@final
class Spaces(eqx.Module):
    """An environment's spaces alone, which is all that compiled code may see of one on the host."""

    observation_space: Space
    action_space: Space


class AbstractEnv(eqx.Module):
    """An environment as two pure functions. Subclass it, then try it with `check_env`.

    Give `observation_space` and `action_space` as fields or properties. Keep physical parameters
    as array fields, and a population can differ in them.

    In a world that several agents share, observations, actions and rewards have a leading agent
    axis, the spaces are those of one agent, and `terminated` and `truncated` are for all at once.
    """

    observation_space: eqx.AbstractVar[Space]
    action_space: eqx.AbstractVar[Space]

    @abc.abstractmethod
    def reset(self, *, key: Key) -> tuple[State, Obs]:
        """Starts an episode. The state is any PyTree of arrays."""

    @abc.abstractmethod
    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        """Takes one action. It never resets: at an episode's end it returns the final state."""

    @property
    def costly_reset(self) -> bool:
        """Whether `rollout` should branch around `reset` in steps in which no episode ends.

        By default it computes a reset at every step, which for a small task is the faster way.
        """
        return False

    @property
    def takes_turns(self) -> bool | None:
        """Whether this is a zero-sum game in which two players move in turn; `None` if unsaid.

        The observation is then that of the player to move, and the reward that of the one who
        moved. An agent for one player refuses such a game, and `AlphaZero` refuses `False`.
        """
        return None

    def _position(self, state: State, obs: Obs) -> "Position":
        return Position(self, state, obs, self.takes_turns)

    @property
    def has_sides(self) -> bool:
        """Whether this is a shared world of unlike agents, for `Teams`.

        Its spaces, observations, actions and rewards are then dicts with an entry for each side.
        """
        return False

    def active_agents(self, state: State) -> Tree:
        """Override it if agents can leave a shared world: booleans `[agents]`, true until they do.

        Leaving is a termination for that agent, and its later steps teach it nothing.
        """
        return None

    @property
    def _agents_can_leave(self) -> bool:
        return type(self).active_agents is not AbstractEnv.active_agents

    def world_state(self, state: State) -> Tree:
        """What a central critic sees of a shared world: arrays, or `None` for all observations."""
        return None

    def draw(self, states: list[State], path: Path) -> None:
        """Writes a video of an episode's states. To make `render` work, override it.

        `write_video` does so, given a picture of each state.
        """
        raise TypeError(f"{type(self).__name__} cannot be drawn: give it `draw(states, path)`.")


class AbstractHostWorld:
    """A shared world that lives on the host.

    Attributes:
        _outline: An `AbstractEnv` with its shapes, in which to find by tracing what that has.
    """

    _outline: Any


def traceable(env: Tree) -> Tree:
    """`env`, or the outline of a shared world on the host."""
    if isinstance(env, AbstractHostWorld):
        return env._outline
    return env


@final
class Position(eqx.Module):
    """What a policy that searches the true rules is given in the place of an observation."""

    env: AbstractEnv
    state: State
    obs: Obs
    takes_turns: bool | None = eqx.field(static=True)


def refuse_turns(env: object, user: str) -> None:
    if isinstance(env, AbstractEnv) and env.takes_turns:
        raise TypeError(
            f"{user} is for one player, but in this game two take turns, and it would add up the "
            "rewards of both. Use `rl.presets.alphazero` and `rl.match`, or give it a fixed "
            "opponent with `rl.Against(env, opponent)`."
        )


def check_takes_turns(env: object, user: str) -> None:
    if not isinstance(env, AbstractEnv) or env.takes_turns is False:
        raise TypeError(
            f"{user} is for a game in which two players take turns, and this "
            f"{type(env).__name__} is none. Use one such as `rl.PgxEnv('connect_four')`, or an "
            "`rl.AbstractEnv` of your own."
        )


def check_suffix(path: Path, suffix: str, library: str) -> None:
    if path.suffix.lower() != suffix:
        raise ValueError(
            f"{library} draws into a {suffix} file, so {path.name} must end with that."
        )


def check_is_env(env: object) -> None:
    if not isinstance(env, AbstractEnv):
        if isinstance(env, str):
            remedy = f"`rl.GymnaxEnv({env!r})`"
        else:
            remedy = "`rl.GymnaxEnv(name)`"
        raise TypeError(
            f"`env` must be one `rl.AbstractEnv`, got a {type(env).__name__}. Use {remedy}, or "
            "subclass `rl.AbstractEnv`. A Gymnasium environment cannot be compiled, nor can "
            "PettingZoo's, so only runs and `rl.evaluate` take one."
        )


def checked_reset(env: AbstractEnv, key: Key) -> tuple[State, Obs]:
    result: Tree = env.reset(key=key)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"`{type(env).__name__}.reset` must return two values, `(state, obs)`, but returned "
            f"{describe(result)}."
        )
    return result[0], result[1]


def checked_step(env: AbstractEnv, state: State, action: Action, key: Key) -> tuple[State, Step]:
    with explaining_changed_keys():
        result: Tree = env.step(state, action, key=key)
    name = f"`{type(env).__name__}.step`"
    values = result if isinstance(result, tuple | list) else ()
    if len(values) != 2 or not all(field in dir(values[1]) for field in _STEP_FIELDS):
        raise TypeError(
            f"{name} must return two values, `(state, rl.Step(obs, reward, terminated, "
            f"truncated))`, but returned {len(values) or 1}: {describe(result)}."
        )
    for field in _STEP_FIELDS:
        if getattr(values[1], field) is None:
            raise TypeError(f"{name} gave `None` as its `{field}`: give a value at every step.")
    return values[0], values[1]
