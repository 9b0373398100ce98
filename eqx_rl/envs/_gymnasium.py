"""The adapter for Gymnasium, whose environments live on the host."""

import sys
import weakref
from typing import Any, final

import jax
import numpy as np

from ..core._arguments import as_count
from ..core._data import Step
from ..core._extras import import_extra
from ..core._types import Action, Count, Obs, Tree, default_float
from ._gymnasium_spaces import convert, decode, encode

# For each underlying environment, a mark of its latest reset. Several adapters may share one.
_LATEST_RESET: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


@final
class GymnasiumEnv:
    """A [Gymnasium](https://gymnasium.farama.org) environment, for a `GymnasiumRun` or `evaluate`.

    It has state and lives on the host, so it is no `AbstractEnv` and cannot be compiled.

    Args:
        env: A registered name, an environment, or a vector environment in any autoreset mode.
        num_envs: With a name, how many copies to step together; by default 1.

    Attributes:
        observation_space: One environment's, converted.
        action_space: Likewise.
        num_envs: How many environments are stepped together.
        env: The Gymnasium object.
    """

    def __init__(self, env: Any, *, num_envs: Count | None = None):
        gymnasium = import_extra("gymnasium", "gymnasium", "A Gymnasium environment")
        if isinstance(env, str):
            count = as_count(1 if num_envs is None else num_envs, "num_envs")
            env = gymnasium.make(env) if count == 1 else gymnasium.make_vec(env, count, "sync")
        elif num_envs is not None:
            raise TypeError("`num_envs` goes with a name. Pass a name, or a vector environment.")
        self.env: Any = env
        if isinstance(env, gymnasium.vector.VectorEnv):
            self.num_envs, self._mode = env.num_envs, _autoreset_mode(env)
            self._spaces = env.single_observation_space, env.single_action_space
        elif isinstance(env, gymnasium.Env):
            self.num_envs, self._mode = 1, "single"
            self._spaces = env.observation_space, env.action_space
        else:
            raise TypeError(f"`env` must be a Gymnasium environment or its name, got {env!r}.")
        self.observation_space, self.action_space = map(convert, self._spaces)
        self._resetting = np.zeros(self.num_envs, bool)
        self._own_reset = object()
        self._paused: tuple[Any, Any] | None = None

    def close(self) -> None:
        """Closes the Gymnasium object."""
        self.env.close()

    def _pause(self, owner: Any, episodes: Any) -> None:
        """Keeps the `episodes` under way for the object `owner`."""
        self._paused = owner, episodes

    def _resume(self, owner: Any) -> Any:
        """Hands back what `owner` paused, or `None` if anything has used the environment since."""
        (paused_by, episodes), self._paused = self._paused or (None, None), None
        untouched = _LATEST_RESET.get(self.env.unwrapped) is self._own_reset
        return episodes if untouched and paused_by is owner else None

    def _encode(self, obs: Any) -> Obs:
        """Observations with a leading axis `[num_envs]`, as in all methods below."""
        if self._mode == "single":
            return jax.tree.map(lambda x: x[None], encode(self._spaces[0], obs, ()))
        return encode(self._spaces[0], obs, (self.num_envs,))

    def _reset(self, seed: int) -> Obs:
        self._resetting, self._paused = np.zeros(self.num_envs, bool), None
        self._own_reset = _LATEST_RESET[self.env.unwrapped] = object()
        return self._encode(self.env.reset(seed=seed)[0])

    def _step(self, actions: Action) -> tuple[Step, np.ndarray, Obs]:
        """One step of all environments.

        Returns the step with its true successors, which of the environments really stepped rather
        than reset, and the observations to act on next.
        """
        if self._mode == "single":
            actions = jax.tree.map(lambda x: x[0], actions)
        obs, reward, *flags, info = self.env.step(decode(self._spaces[1], actions))
        obs = final = self._encode(obs)
        terminated, truncated = (np.array(flag, bool).reshape(self.num_envs) for flag in flags)
        reward = np.array(reward, default_float()).reshape(self.num_envs)
        done, real = terminated | truncated, ~self._resetting
        if self._mode == "next step":
            self._resetting = done
        elif done.any() and self._mode == "same step":
            final = self._with_final(obs, done, info["final_obs"])
        elif done.any():
            options = None if self._mode == "single" else {"reset_mask": done.copy()}
            obs = self._encode(self.env.reset(options=options)[0])
        return Step(final, reward, terminated, truncated), real, obs

    def _with_final(self, obs: Obs, done: np.ndarray, finals: Any) -> Tree:
        obs = jax.tree.map(np.copy, obs)
        for i in np.flatnonzero(done):
            final = encode(self._spaces[0], finals[i], (), "final_obs")
            for rows, row in zip(jax.tree.leaves(obs), jax.tree.leaves(final)):
                rows[i] = row
        return obs


def _autoreset_mode(env: Any) -> str:
    from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

    # These two share `metadata` with their environments' class, where another may overwrite it.
    is_generic = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
    declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    mode = AutoresetMode(env.unwrapped.autoreset_mode if is_generic else declared)
    if mode is AutoresetMode.SAME_STEP:
        return "same step"
    # Resetting by hand spares a wasted step, but wrappers and native vector tasks may not allow it.
    by_hand = mode is AutoresetMode.DISABLED or (is_generic and env is env.unwrapped)
    return "by hand" if by_hand else "next step"


def adapt(env: Any) -> Any:
    """`env` as a `GymnasiumEnv` if it is one of Gymnasium's own objects, and else unchanged."""
    gymnasium = sys.modules.get("gymnasium")
    is_raw = gymnasium and isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv)
    return GymnasiumEnv(env) if is_raw else env
