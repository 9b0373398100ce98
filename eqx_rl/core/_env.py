"""The interface of an environment."""

import abc
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from ._data import Step
from ._spaces import flatten_space
from ._types import Action, Key, Obs, Space, State


class AbstractEnv(eqx.Module):
    """An environment as two pure functions. Subclass it, then try it with `check_env`.

    Give `observation_space` and `action_space` as fields or properties. Keep physical parameters
    as array fields, and a population can differ in them.

    In a world that several agents share, observations, actions and rewards have a leading agent
    axis, the spaces are those of one agent, and the episode ends for all at once.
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

    def draw(self, states: list[State], path: Path) -> None:
        """Writes a picture of an episode's states. Override it to make `render` work."""
        raise TypeError(f"{type(self).__name__} cannot be drawn: give it `draw(states, path)`.")


def check_suffix(path: Path, suffix: str, library: str) -> None:
    if path.suffix.lower() != suffix:
        raise ValueError(
            f"{library} draws into a {suffix} file, so {path.name} must end with that."
        )


def check_is_env(env: object) -> None:
    if not isinstance(env, AbstractEnv):
        remedy = f"`rl.GymnaxEnv({env!r})`" if isinstance(env, str) else "`rl.GymnaxEnv(name)`"
        raise TypeError(
            f"`env` must be one `rl.AbstractEnv`, got a {type(env).__name__}. Use {remedy}, or "
            "subclass `rl.AbstractEnv`. A Gymnasium environment goes in an `rl.GymnasiumRun`."
        )


def agent_axes(env: Any, obs: Obs) -> tuple[int, ...]:
    """`(agents,)` if `obs` comes from a world that several agents share, and otherwise `()`."""
    space = flatten_space(env.observation_space)[0][0]
    shape = jnp.shape(jax.tree.leaves(obs)[0])
    return shape[:1] if shape and shape[1:] == space.shape else ()
