"""Stepping many Gymnasium environments together, with the true successor at each episode's end."""

import abc
import copy
import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, final

import jax
import numpy as np

from ..envs._observe_previous import with_previous
from ..support._code import is_from
from ..support._extras import import_extra
from ..support._tree import default_float, describe
from ..support._types import Action, Obs, Tree
from . import _masks as masks
from ._masks import Masks
from ._objects import is_plain, is_vector
from ._pool import AbstractPool, scalars, with_rows
from ._spaces import NativeValue, decode, encode, encode_each, row_of, unbatch
from ._usage import usage_of

_MOST_STEPS_TO_SETTLE = 8
# Waking a second thread takes longer than these tasks do: 8 CartPoles step in 41 µs, not 63.
_CHEAP_IN_ENVPOOL = "envpool.classic_control", "envpool.toy_text"
_MOST_FOR_ONE_THREAD = 256


@final
@dataclasses.dataclass
class Codec:
    """One environment's Gymnasium spaces, and how its legal actions are read.

    Attributes:
        expects_no_mask: Whether masks were looked for and not found, so that one is a fault.
        ends_at_lost_life: Whether a lost life terminates, while the game goes on.
        first_action: If observations show the previous action and reward, the action at a start.
    """

    observation_space: Any
    action_space: Any
    masks: Masks | None
    expects_no_mask: bool
    ends_at_lost_life: bool = False
    first_action: Action | None = None

    def with_mask(self, obs: Obs, info: Mapping[str, Any], needed: np.ndarray) -> Obs:
        if self.expects_no_mask and any(x is not None for x in info.get(masks.KEY, ())):
            raise masks.unnoticed_mask()
        if self.masks is None:
            return obs
        return self.masks.apply(obs, info, needed)

    def encode(self, obs: NativeValue, info: Mapping[str, Any], needed: np.ndarray) -> Obs:
        """Observations with the leading axes of `needed`, which says where a mask must be."""
        return self.with_mask(encode(self.observation_space, obs, needed.shape), info, needed)

    def with_previous(self, obs: Obs, action: Action, reward: Tree, is_first: np.ndarray) -> Obs:
        """`obs` as `ObservePrevious` shows it. All have the leading axes of `is_first`."""

        def shown(x: Tree, first: np.ndarray) -> np.ndarray:
            where = is_first.reshape(is_first.shape + (1,) * first.ndim)
            return np.where(where, first, x).astype(first.dtype)

        if self.first_action is None:
            return obs
        firsts = self.first_action, np.zeros((), default_float())
        return with_previous(obs, *jax.tree.map(shown, (action, reward), firsts))


class AbstractGymnasiumPool(AbstractPool):
    """The pool of one Gymnasium object, which other pools may step too."""

    _infos: Any

    def __init__(self, env: Any, codec: Codec):
        self._is_vector = is_vector(env)
        super().__init__(env, env.num_envs if self._is_vector else 1)
        self._codec = codec
        self._usage = usage_of(env)
        self._own_reset = object()
        self._lives = np.zeros(self.size, int)

    def pause(self, episodes: Any) -> None:
        self.paused = episodes
        self._usage.is_paused = True

    @property
    def is_in_use(self) -> bool:
        """Whether a run, of this pool or of another, would lose its episodes at a reset."""
        return self._usage.is_paused

    @property
    def is_undisturbed(self) -> bool:
        return self._usage.latest_reset is self._own_reset

    @property
    def first_env(self) -> Any:
        if not self._is_vector:
            return self.env
        return getattr(self.env.unwrapped, "envs", [self.env])[0]

    def is_plain(self) -> bool:
        return is_plain(self.env)

    def can_serve(self, size: int) -> bool:
        return self.size == size and not has_lost_a_worker(self.env)

    def close(self) -> None:
        self.env.close(**{"terminate": True} if has_lost_a_worker(self.env) else {})

    def reset(self, seeds: list[int], reads_state: bool = False) -> Obs:
        self._own_reset = self._usage.latest_reset = object()
        self.paused = None
        self._usage.is_paused, self._lives = False, np.zeros(self.size, int)
        obs = self._reset(self.seed_for_each(seeds), len(seeds) == 1)
        return self._codec.with_previous(obs, self._codec.first_action, 0, np.ones(self.size, bool))

    @abc.abstractmethod
    def _reset(self, seeds: list[int], are_consecutive: bool) -> Obs: ...

    def step(self, actions: Action) -> tuple[Tree, ...]:
        final, reward, terminated, truncated, real, obs = self._step(actions)
        if self._codec.ends_at_lost_life:
            terminated = terminated | self._note_lives(np.logical_or(terminated, truncated))
        if self._codec.first_action is None:
            return final, reward, terminated, truncated, real, obs
        is_first = terminated | truncated | (False if real is None else ~real)
        final = self._codec.with_previous(final, actions, reward, np.zeros(self.size, bool))
        obs = self._codec.with_previous(obs, actions, reward, is_first)
        return final, reward, terminated, truncated, real, obs

    def _note_lives(self, is_over: np.ndarray) -> np.ndarray:
        """The libraries' own options for this restart the game, or spend a step on a reset."""
        lives = np.array(self._infos["lives"])
        self.plays_on = ~is_over & (lives > 0) & (lives < self._lives)
        self._lives = np.where(is_over, 0, lives)
        return self.plays_on

    @abc.abstractmethod
    def _step(self, actions: Action) -> tuple[Tree, ...]: ...

    def numbers(self, i: int) -> dict[str, float]:
        return scalars(self._info_of(i))

    @abc.abstractmethod
    def _info_of(self, i: int) -> Mapping[str, Any]: ...


@final
class SequentialPool(AbstractGymnasiumPool):
    """One environment, or those of a `SyncVectorEnv`, which are cheaper to step without it."""

    @functools.cached_property
    def _envs(self) -> Sequence[Any]:
        return self.env.envs if self._is_vector else [self.env]

    @functools.cached_property
    def _plays_atari(self) -> bool:
        return is_atari(self._envs[0])

    def _encode(
        self,
        envs: Sequence[Any],
        obs: Sequence[NativeValue],
        infos: Sequence[Any],
        terminated: np.ndarray,
    ) -> Obs:
        codec = self._codec
        encoded = encode_each(codec.observation_space, obs)
        if codec.masks and codec.masks.by_method:
            info = {masks.KEY: [masks.from_method(env)[0] for env in envs]}
        elif codec.masks or (codec.expects_no_mask and masks.KEY in infos[0]):
            info = {masks.KEY: [x.get(masks.KEY) for x in infos]}
            info[f"_{masks.KEY}"] = [masks.KEY in x for x in infos]
        else:
            return encoded
        return codec.with_mask(encoded, info, ~terminated)

    def _encode_resets(self, envs: Sequence[Any], results: list[Any]) -> Obs:
        obs, infos = zip(*map(_reset_result, results))
        return self._encode(envs, obs, infos, np.zeros(len(obs), bool))

    def _reset(self, seeds: list[int], are_consecutive: bool) -> Obs:
        results = [env.reset(seed=x) for env, x in zip(self._envs, seeds)]
        return self._encode_resets(self._envs, results)

    def _step(self, actions: Action) -> tuple[Tree, ...]:
        envs = self._envs
        space = self._codec.action_space
        results = [env.step(x) for env, x in zip(envs, unbatch(decode(space, actions)))]
        obs, numbers, infos = _columns(results)
        flags = numbers.astype(bool)
        reward = numbers[0]
        terminated = flags[1]
        truncated = flags[2]
        obs = final = self._encode(envs, obs, infos, terminated)
        self._infos = infos
        is_over = terminated | truncated
        if self._plays_atari:  # A wrapper such as `AtariPreprocessing` may terminate at each life.
            is_alive = [not env.unwrapped.ale.game_over() for env in envs]
            lives = np.array([env.unwrapped.ale.lives() for env in envs])
            self.plays_on = terminated & ~truncated & is_alive & (lives < self._lives)
            self._lives = lives
            is_over = is_over & ~self.plays_on
        if (ended := is_over.nonzero()[0]).size:
            self._infos = list(infos)
            over = []
            for i in ended.tolist():
                self._infos[i] = copy.copy(infos[i])  # A reset may empty the same dict.
                over.append(envs[i])
            obs = with_rows(obs, ended, self._encode_resets(over, [env.reset() for env in over]))
        return final, reward, terminated, truncated, None, obs

    def _info_of(self, i: int) -> Mapping[str, Any]:
        if isinstance(self._infos[i], Mapping):
            return self._infos[i]
        return {}


@final
class VectorPool(AbstractGymnasiumPool):
    """Any other vector environment, in any autoreset mode."""

    @functools.cached_property
    def _mode(self) -> str:
        return _autoreset_mode(self.env)

    def _reset(self, seeds: list[int], are_consecutive: bool) -> Obs:
        self._settle()
        each = np.array(seeds) if is_atari(self.env) else seeds
        obs, info = _reset_result(self.env.reset(seed=seeds[0] if are_consecutive else each))
        return self._encode(obs, info, np.ones(self.size, bool))

    def _encode(self, obs: NativeValue, info: Mapping[str, Any], needed: np.ndarray) -> Obs:
        if self._codec.masks and self._codec.masks.by_method:
            info = {masks.KEY: masks.from_method(self.env)}
        return self._codec.encode(obs, info, needed)

    def _settle(self) -> None:
        """Gets automatic resets that are due out of the way, if `reset` does not cancel them."""
        if not _keeps_due_resets(self.env):
            self._usage.resetting = np.zeros(self.size, bool)
        for _ in range(_MOST_STEPS_TO_SETTLE if self._usage.resetting.any() else 0):
            *_, terminated, truncated, _ = self.env.step(self.env.action_space.sample())
            self._usage.resetting = terminated | truncated
            if not self._usage.resetting.any():
                break

    def _step(self, actions: Action) -> tuple[Tree, ...]:
        codec = self._codec
        mode = self._mode
        result = self.env.step(decode(codec.action_space, actions))
        obs, reward, terminated, truncated, info = _step_result(result, self.size)
        done = terminated | truncated
        real = ~self._usage.resetting
        self._infos = info
        self._was_reset = done & (mode == "same step")
        obs = final = self._encode(obs, info, ~terminated | (mode == "same step"))
        ended = done.nonzero()[0]
        if mode == "next step":
            self._usage.resetting = done
        elif ended.size and mode == "same step":
            finals = [self._final(info, i, terminated[i]) for i in ended]
            final = with_rows(obs, ended, jax.tree.map(lambda *xs: np.stack(xs), *finals))
        elif ended.size:
            fresh = _reset_result(self.env.reset(options={"reset_mask": done.copy()}))
            obs = with_rows(
                obs, ended, jax.tree.map(lambda x: x[ended], self._encode(*fresh, done))
            )
        return final, reward, terminated, truncated, None if real.all() else real, obs

    def _info_of(self, i: int) -> Mapping[str, Any]:
        return row_of(self._infos.get("final_info", {}) if self._was_reset[i] else self._infos, i)

    def _final(self, info: Mapping[str, Any], i: np.integer, terminated: np.bool_) -> Obs:
        codec = self._codec
        obs = encode(codec.observation_space, info["final_obs"][i], (), "final_obs")
        if codec.masks is None:
            return obs
        # After such a reset, a method can no longer tell the last mask. All actions then count.
        is_needed = np.asarray(~terminated & (not codec.masks.by_method))
        return codec.with_mask(obs, self._info_of(int(i)), is_needed)


@final
class EnvPool(AbstractGymnasiumPool):
    """EnvPool's C++ environments. They take seeds only when made, so a reset remakes them."""

    def __init__(self, env: Any, codec: Codec, name: str, options: Mapping[str, Any]):
        super().__init__(env, codec)
        self._name = name
        self._options = options

    def _reset(self, seeds: list[int], are_consecutive: bool) -> Obs:
        options = dict(self._options)
        is_cheap = any(is_from(kind, *_CHEAP_IN_ENVPOOL) for kind in type(self.env).__mro__)
        if is_cheap and self.size <= _MOST_FOR_ONE_THREAD:
            options.setdefault("num_threads", 1)
        self._seeded = make_envpool(self._name, self.size, options, seed=seeds)
        obs, info = self._seeded.reset()
        return self._codec.encode(obs, info, np.ones(self.size, bool))

    @property
    def first_env(self) -> Any:
        return self._seeded

    def _step(self, actions: Action) -> tuple[Tree, ...]:
        codec = self._codec
        env = self._seeded
        obs, reward, terminated, truncated, info = env.step(decode(codec.action_space, actions))
        obs = final = codec.encode(obs, info, ~terminated)
        self._infos = info
        if (ended := (terminated | truncated).nonzero()[0]).size:
            fresh, info = env.reset(ended.astype(np.int32))
            obs = with_rows(
                obs, info["env_id"], codec.encode(fresh, info, np.ones(ended.size, bool))
            )
        return final, reward, terminated, truncated, None, obs

    def _info_of(self, i: int) -> Mapping[str, Any]:
        return row_of(self._infos, i)


def make_envpool(name: str, count: int, options: Mapping[str, Any], **seed: Any) -> Any:
    envpool = import_extra("envpool", "envpool", '`vectorization="envpool"`')
    if name not in envpool.list_all_envs():
        raise ValueError(f"EnvPool has no task {name!r}: see `envpool.list_all_envs()`.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*precision lowered")
        env = envpool.make_gymnasium(name, num_envs=count, **options, **seed)
        _ = env.single_observation_space, env.single_action_space
    return env


def has_lost_a_worker(env: Any) -> bool:
    """An error or a Ctrl-C ends a process of an `AsyncVectorEnv` for good."""
    workers = zip(vars(env).get("parent_pipes", ()), vars(env).get("processes", ()))
    return any(pipe is None or not process.is_alive() for pipe, process in workers)


def is_atari(env: Any) -> bool:
    return is_from(type(env.unwrapped), "ale_py")


def _columns(results: list[Any]) -> tuple[Sequence[Tree], np.ndarray, Sequence[Any]]:
    """The observations, the rewards and flags as `[3, envs]`, and the infos of single steps."""
    try:
        obs, rewards, terminated, truncated, infos = zip(*results, strict=True)
        # One flat tuple converts several times faster than nested ones.
        array = np.array(rewards + terminated + truncated, float).reshape(3, len(results))
        if not np.count_nonzero(np.isnan(array)):
            return obs, array, infos
    except (TypeError, ValueError):
        pass
    obs, *numbers, infos = zip(*(_step_result(result, 1) for result in results))  # It names a slip.
    return obs, np.array(numbers, float).reshape(3, -1), infos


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
    names = ("reward", "terminated", "truncated")
    dtypes = (float, bool, bool)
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

    # These and Atari's share `metadata` with a class, where another may overwrite it.
    is_generic = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
    declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    mode = AutoresetMode(env.unwrapped.autoreset_mode if is_generic or is_atari(env) else declared)
    if mode is AutoresetMode.SAME_STEP:
        return "same step"
    # Resetting by hand spares a wasted step, but wrappers and native vector tasks may not allow it.
    allows_it = is_generic and env is env.unwrapped and not _keeps_due_resets(env)
    by_hand = mode is AutoresetMode.DISABLED or allows_it
    return "by hand" if by_hand else "next step"
