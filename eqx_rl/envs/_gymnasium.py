"""The adapter for Gymnasium, whose environments live on the host."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any, final

import jax
import numpy as np

from ..core._arguments import as_count
from ..core._data import Step
from ..core._extras import import_extra
from ..core._spaces import zeros
from ..core._structure import conform, describe
from ..core._types import Action, Count, Obs, Tree, default_float
from . import _gymnasium_masks as masks
from ._gymnasium_spaces import convert, decode, encode, warn_if_shifted, with_layout

_MOST_STEPS_TO_SETTLE = 8


@final
@dataclasses.dataclass
class _Usage:
    """What all adapters of one underlying environment share. It is kept on that environment.

    Attributes:
        resetting: The environments whose next step will be a reset.
        latest_reset: A mark, by which an adapter sees that another has reset them since it did.
    """

    resetting: np.ndarray
    latest_reset: object = None


@final
class GymnasiumEnv:
    """A [Gymnasium](https://gymnasium.farama.org) environment, for a `GymnasiumRun` or `evaluate`.

    It has state and lives on the host, so it is no `AbstractEnv` and cannot be compiled.

    Args:
        env: A registered name, an environment, or a vector environment in any autoreset mode.
        num_envs: With a name, how many copies to step together; by default 1.
        action_mask: Whether to make observations `Masked`, with the `action_mask` of the info or
            of a dict observation, so that agents take only legal actions. By default it is off,
            with a warning if the environment has one.
        layout: The `layout` of the `Box` of an image observation, such as `"CHW"`. For a dict
            observation, a dict of them by key.

    Attributes:
        observation_space: One environment's, converted.
        action_space: Likewise.
        num_envs: How many environments are stepped together.
        env: The Gymnasium object.
    """

    def __init__(
        self,
        env: Any,
        *,
        num_envs: Count | None = None,
        action_mask: bool | None = None,
        layout: str | Mapping[str, Any] | None = None,
    ):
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
        self.observation_space = with_layout(self.observation_space, layout)
        warn_if_shifted(self._spaces[0])
        self._hints, self._masks = action_mask is None, None
        if action_mask:
            self._masks = masks.Masks(self.observation_space, self.action_space)
            self.observation_space = self._masks.space
        elif self._hints and masks.is_in_observation(self.observation_space):
            self._hints = False
            masks.hint("observation")
        usage = _Usage(np.zeros(self.num_envs, bool))
        self._usage: _Usage = vars(env.unwrapped).setdefault("_eqx_rl_usage", usage)
        self._own_reset = object()
        self._paused: tuple[Any, Any] | None = None

    def encode(self, obs: Any, info: Mapping[str, Any] | None = None) -> Obs:
        """One observation of the Gymnasium object, as an agent takes it.

        Args:
            obs: The observation. `Discrete` values in it are shifted to start at 0.
            info: The info that came with it, if the mask of legal actions is there.
        """
        return self._encode_one(obs, info or {}, "obs", False)

    def decode(self, action: Action) -> Any:
        """One action of an agent, as the Gymnasium object takes it."""
        action = conform(action, zeros(self.action_space), "action")
        return decode(self._spaces[1], jax.tree.map(np.asarray, action))

    def close(self) -> None:
        """Closes the Gymnasium object."""
        self.env.close()

    def _pause(self, owner: Any, episodes: Any) -> None:
        """Keeps the `episodes` under way for the object `owner`."""
        self._paused = owner, episodes

    def _resume(self, owner: Any) -> Any:
        """Hands back what `owner` paused, or `None` if anything has used the environment since."""
        (paused_by, episodes), self._paused = self._paused or (None, None), None
        untouched = self._usage.latest_reset is self._own_reset
        return episodes if untouched and paused_by is owner else None

    def _encode_one(self, obs: Any, info: Any, name: str, terminated: Any) -> Obs:
        obs, needed = encode(self._spaces[0], obs, (), name), ~np.asarray(terminated)
        return obs if self._masks is None else self._masks.apply(obs, info, np.asarray(needed))

    def _encode(self, obs: Any, info: Any, needs_mask: np.ndarray) -> Obs:
        """Observations with a leading axis `[num_envs]`, as in all methods below."""
        if self._mode == "single":
            obs = self._encode_one(obs, info, "obs", ~needs_mask[0])
            return jax.tree.map(lambda x: x[None], obs)
        obs = encode(self._spaces[0], obs, (self.num_envs,))
        return obs if self._masks is None else self._masks.apply(obs, info, needs_mask)

    def _reset(self, seed: int) -> Obs:
        self._settle()
        self._own_reset = self._usage.latest_reset = object()
        self._paused, (obs, info) = None, _reset_result(self.env.reset(seed=seed))
        if self._hints and masks.KEY in info:
            self._hints = False
            masks.hint("info")
        return self._encode(obs, info, np.ones(self.num_envs, bool))

    def _settle(self) -> None:
        """Gets automatic resets that are due out of the way, if `reset` does not cancel them."""
        if not _keeps_due_resets(self.env):
            self._usage.resetting = np.zeros(self.num_envs, bool)
        for _ in range(_MOST_STEPS_TO_SETTLE if self._usage.resetting.any() else 0):
            *_, terminated, truncated, _ = self.env.step(self.env.action_space.sample())
            self._usage.resetting = terminated | truncated
            if not self._usage.resetting.any():
                break

    def _step(self, actions: Action) -> tuple[Step, np.ndarray, Obs]:
        """One step of all environments.

        Returns the step with its true successors, which of the environments really stepped rather
        than reset, and the observations to act on next.
        """
        if self._mode == "single":
            actions = jax.tree.map(lambda x: x[0], actions)
        result = self.env.step(decode(self._spaces[1], actions))
        obs, reward, terminated, truncated, info = _step_result(result, self.num_envs)
        done, real = terminated | truncated, ~self._usage.resetting
        obs = final = self._encode(obs, info, ~terminated | (self._mode == "same step"))
        if self._mode == "next step":
            self._usage.resetting = done
        elif done.any() and self._mode == "same step":
            final = self._with_final(obs, done, terminated, info)
        elif done.any():
            options = None if self._mode == "single" else {"reset_mask": done.copy()}
            fresh = self._encode(*_reset_result(self.env.reset(options=options)), done)
            obs = jax.tree.map(lambda new, old: np.where(done, new.T, old.T).T, fresh, obs)
        return Step(final, reward, terminated, truncated), real, obs

    def _with_final(self, obs: Obs, done: np.ndarray, terminated: np.ndarray, info: Any) -> Tree:
        obs, infos = jax.tree.map(np.copy, obs), info.get("final_info", {})
        for i in np.flatnonzero(done):
            has_mask = masks.KEY in infos and infos[f"_{masks.KEY}"][i]
            own = {masks.KEY: infos[masks.KEY][i]} if has_mask else {}
            final = self._encode_one(info["final_obs"][i], own, "final_obs", terminated[i])
            for rows, row in zip(jax.tree.leaves(obs), jax.tree.leaves(final)):
                rows[i] = row
        return obs


def _reset_result(result: Any) -> tuple[Any, Any]:
    if (
        not isinstance(result, tuple | list)
        or len(result) != 2
        or not isinstance(result[1], Mapping)
    ):
        raise TypeError(
            f"The environment's `reset` must return `(obs, info)`, but returned "
            f"{describe(result)}. The old Gym's interface gave the observation alone: add `{{}}`."
        )
    return result[0], result[1]


def _step_result(result: Any, num_envs: int) -> tuple[Any, ...]:
    """Checked, with the reward and the flags as arrays `[num_envs]`."""
    count = len(result) if isinstance(result, tuple | list) else 1
    if count != 5:
        raise TypeError(
            "The environment's `step` must return five values, `(obs, reward, terminated, "
            f"truncated, info)`, but returned {count}. The old Gym's interface had four: split its "
            "`done` into `terminated` and `truncated`."
        )
    names, dtypes = ("reward", "terminated", "truncated"), (default_float(), bool, bool)
    arrays = [np.asarray(x) for x in result[1:4]]
    for name, given, array in zip(names, result[1:4], arrays):
        if array.dtype.kind not in "biuf" or array.size != num_envs:
            raise TypeError(
                f"The environment's `step` gave {given!r} as its `{name}`, which must be one "
                f"{'number' if name == 'reward' else 'boolean'} for each environment at every step."
            )
    if np.isnan(arrays[0]).any():  # A vector environment turns `None` into NaN.
        raise ValueError(
            "The environment's `step` gave a `reward` of NaN or `None`: always give a number."
        )
    return result[0], *(x.astype(t).reshape(num_envs) for x, t in zip(arrays, dtypes)), result[4]


def _keeps_due_resets(env: Any) -> bool:
    """Without shared memory, an asynchronous worker resets again after it was told to reset."""
    from gymnasium.vector import AsyncVectorEnv

    return isinstance(env.unwrapped, AsyncVectorEnv) and not env.unwrapped.shared_memory


def _autoreset_mode(env: Any) -> str:
    from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

    # These two share `metadata` with their environments' class, where another may overwrite it.
    is_generic = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
    declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    mode = AutoresetMode(env.unwrapped.autoreset_mode if is_generic else declared)
    if mode is AutoresetMode.SAME_STEP:
        return "same step"
    # Resetting by hand spares a wasted step, but wrappers and native vector tasks may not allow it.
    allows_it = is_generic and env is env.unwrapped and not _keeps_due_resets(env)
    by_hand = mode is AutoresetMode.DISABLED or allows_it
    return "by hand" if by_hand else "next step"


def adapt(env: Any) -> Any:
    """`env` as a `GymnasiumEnv` if it is one of Gymnasium's own objects, and else unchanged."""
    gymnasium = sys.modules.get("gymnasium")
    is_raw = gymnasium and isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv)
    return GymnasiumEnv(env) if is_raw else env
