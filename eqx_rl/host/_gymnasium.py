"""The adapter for Gymnasium, whose environments live on the host."""

import contextlib
import copy
import dataclasses
import functools
import multiprocessing
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, final

import jax
import numpy as np

from ..agents._base import AbstractAgent
from ..agents._renumbered import renumbered
from ..buffers._base import AbstractBuffer
from ..core._data import Masked, Transition
from ..core._env import HasSpaces, Spaces
from ..core._policy import AbstractPolicy
from ..core._spaces import Space, zeros
from ..envs._observe_previous import first_action, space_with_previous
from ..runs._source import AbstractHostEnv
from ..support._arguments import as_count
from ..support._extras import import_extra
from ..support._tracing import known_members
from ..support._tree import conform
from ..support._types import Action, Count, Key, Number, Obs, Tree
from . import _masks as masks, _minigrid as minigrid, _pools as pools
from ._camera import PICTURES, film, first_picture
from ._env_statistics import with_env_statistics
from ._evaluate import play_on_host
from ._fixed import FixedSpaces
from ._objects import (
    LIFE_OPTIONS,
    copy_of,
    has_plain_entry_point,
    is_vector,
    layers_of,
    restarts_at_lost_life,
    singles_in,
)
from ._session import HostSource
from ._settings import comparable, settings_of, snapshot
from ._spaces import NativeValue, convert, decode, recorded_spaces, with_layout
from ._statistics import read_statistics, statistics_shapes

_ATARI_FPS = 15  # An action lasts for 4 of the 60 frames in a second.
_NATIVE = "envpool", "ale"
# Options of the native vector environments that the adapter has to decide.
_TAKEN_OPTIONS = {
    "batch_size": "All environments are stepped together, and `num_envs=` says how many.",
    "num_envs": "Pass `num_envs=` to `rl.GymnasiumEnv` itself.",
    "seed": "The seeds come from the `key` of the run, or of `evaluate`.",
}


@final
class GymnasiumEnv(AbstractHostEnv):
    """A [Gymnasium](https://gymnasium.farama.org) environment, for a run or for `evaluate`.

    It has state and lives on the host, so it is no `AbstractEnv` and cannot be compiled. A later
    `train` goes on with the episodes under way. If anything else has used the environment since,
    it ends them as truncated and starts new ones.

    Args:
        env: A registered name, or a function that makes an environment. Each member of a
            population then gets copies of its own. For a lone run it may also be an environment,
            or a vector environment in any autoreset mode.
        num_envs: With a name or a function, how many copies a member steps together; by default 1.
        vectorization: How the copies of all members are stepped: `"sync"` one after another,
            `"async"` each in a process, `"envpool"` as EnvPool's own task of that name, or `"ale"`
            in ale-py's vector environment, which preprocesses and stacks an Atari game's frames.
        options: With a name, arguments of the environment's constructor. With `"ale"`, rewards are
            the game's score unless this has `reward_clipping`.
        action_mask: Whether to make observations `Masked`, so that agents take only legal actions.
            By default they are if the environment has an `action_mask` in its info or its dict
            observation, or a method `action_masks()`. Finding that out may reset it once.
        layout: The `layout` of the `Box` of an image observation, such as `"CHW"`. For a dict
            observation, a dict of them by key.
        observe_previous: Whether observations also show the previous action and reward, as those
            of `ObservePrevious` do.

    Attributes:
        observation_space: One environment's, converted.
        action_space: Likewise.
        num_envs: How many environments a member steps together.
        env: The Gymnasium object, which a lone run steps. While a run has episodes under way in it,
            `evaluate` plays in a copy.

    Example:
        ```python
        cartpoles = rl.GymnasiumEnv("CartPole-v1", num_envs=8)
        run = rl.presets.ppo(cartpoles, key=key)
        ```
    """

    def __init__(
        self,
        env: str | Callable[[], HasSpaces] | HasSpaces,
        *,
        num_envs: Count | None = None,
        vectorization: str = "sync",
        options: Mapping[str, Any] | None = None,
        action_mask: bool | None = None,
        layout: str | Mapping[str, Any] | None = None,
        observe_previous: bool = False,
    ):
        gymnasium = import_extra("gymnasium", "gymnasium", "A Gymnasium environment")
        kinds = gymnasium.Env, gymnasium.vector.VectorEnv
        is_maker = isinstance(env, str) or (callable(env) and not isinstance(env, kinds))
        self._maker: Any = env if is_maker else None
        self._vectorization = _as_vectorization(vectorization, env)
        self._makes_vectors = False
        if options and not isinstance(env, str):
            raise TypeError(f"{sorted(options)} go with a name: pass them to your own constructor.")
        self._options = dict(options or {})
        if vectorization in _NATIVE:
            for name in self._options.keys() & _TAKEN_OPTIONS:
                raise ValueError(f"Leave `{name}` out of `options`. {_TAKEN_OPTIONS[name]}")
        count = as_count(1 if num_envs is None else num_envs, "num_envs")
        self.env: Any = self._make(count) if is_maker else env
        if not isinstance(self.env, kinds):
            raise TypeError(
                "`env` must be a Gymnasium environment, its name, or a function that makes one. "
                f"Got {self.env!r}."
            )
        if (not is_maker or self._makes_vectors) and (num_envs or vectorization != "sync"):
            raise TypeError(
                "`num_envs` and `vectorization` go with a name, or with a function that makes one "
                "environment. Pass one of those, or leave them out."
            )
        if any(type(layer).__name__ == "DictInfoToList" for layer in layers_of(self.env)):
            raise TypeError(
                "`DictInfoToList` hides the dict in which a vector environment gives its last "
                "observations and its masks: leave that wrapper out."
            )
        if vectorization not in _NATIVE and restarts_at_lost_life(self.env):
            raise ValueError(
                "This vector environment ends the game at each lost life, so returns would not be "
                'those of whole games. Use `rl.GymnasiumEnv(name, vectorization="ale", options='
                '{"episodic_life": True})`, or `vectorization="sync"` with your own wrappers.'
            )
        prefix = "single_" if is_vector(self.env) else ""
        spaces = [getattr(self.env, f"{prefix}{x}_space") for x in ("observation", "action")]
        self.num_envs: int = self.env.num_envs if prefix else 1
        self._is_given_layout = layout is not None
        if vectorization == "ale" and layout is None:
            layout = "THWC"[: len(spaces[0].shape)]
        self._plain_space = with_layout(convert(spaces[0]), layout)
        self.action_space = convert(spaces[1])
        self._codec = codec = pools.Codec(spaces[0], spaces[1], None, False)
        if vectorization in _NATIVE:
            codec.ends_at_lost_life = any(map(self._options.get, LIFE_OPTIONS))
        if observe_previous:
            with jax.ensure_compile_time_eval():
                codec.first_action = jax.device_get(first_action(self.action_space))
        self._finds_masks = action_mask is None
        if action_mask is None and masks.can_be_masked(self.action_space):
            action_mask = self._has_masks()
            codec.expects_no_mask = not action_mask
        if action_mask:
            by_method = masks.has_method(self.env)
            codec.masks = masks.Masks(self._plain_space, self.action_space, by_method=by_method)
        self._statistics_shapes = statistics_shapes(self.env)
        self._first_statistics = read_statistics(self.env, self._statistics_shapes, 1)
        self._pools: dict[str, pools.AbstractGymnasiumPool] = {}
        self._as_made = snapshot(self._settings()) if is_maker else None
        if is_maker and isinstance(self.env, gymnasium.vector.AsyncVectorEnv):
            vars(self.env)["set_attr"] = self._set_attr_in_workers
        shown = bool(action_mask), layout, bool(observe_previous)
        self._arguments = self.num_envs, vectorization, *shown, comparable(self._options)

    def _has_masks(self) -> bool:
        if masks.is_in_observation(self._plain_space):
            return True
        is_native = self._vectorization in _NATIVE
        return not is_native and (masks.has_method(self.env) or masks.is_in_info(self.env))

    @functools.cached_property
    def observation_space(self) -> Space:  # pyright: ignore[reportIncompatibleVariableOverride]
        codec = self._codec
        if codec.masks is None:
            space = self._plain_space
        else:
            space = codec.masks.space
        if codec.first_action is None:
            return space
        return space_with_previous(space, self.action_space)

    @property
    def _has_found_masks(self) -> bool:
        """Whether observations are `Masked` by default, and not at the user's request."""
        return self._finds_masks and isinstance(self.observation_space, Masked)

    @functools.cached_property
    def _without_masks(self) -> "GymnasiumEnv":
        """The same environments as `action_mask=False` shows them."""
        twin = copy.copy(self)
        vars(twin).pop("observation_space", None)
        twin._codec = dataclasses.replace(self._codec, masks=None, expects_no_mask=False)
        twin._arguments = *self._arguments, "without masks"
        twin._finds_masks = False
        return twin

    def __repr__(self) -> str:
        name = getattr(self._maker, "__name__", None) or repr(self._maker or self.env.unwrapped)
        return f"GymnasiumEnv({name}, num_envs={self.num_envs})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts new episodes, and makes its own environments for a population."""
        return vars(self) | {"_pools": {}}

    def encode(
        self,
        obs: NativeValue,
        info: Mapping[str, Any] | None = None,
        *,
        previous: tuple[Action, Number] | None = None,
    ) -> Obs:
        """One observation of the Gymnasium object, as an agent takes it.

        Args:
            obs: The observation.
            info: The info that came with it, if the mask of legal actions is there.
            previous: With `observe_previous`, the agent's action and the reward that led to it, or
                `None` at an episode's start.
        """
        codec = self._codec
        if previous is not None and codec.first_action is None:
            raise TypeError("`previous` is for `observe_previous=True`: leave it out.")
        if codec.masks and codec.masks.by_method and masks.KEY not in (info or {}):
            if self._maker is not None or is_vector(self.env):  # Which one gave `obs` is unknown.
                raise ValueError('Pass the mask: `info={"action_mask": env.action_masks()}`.')
            info = {masks.KEY: masks.from_method(self.env)[0]}
        obs = codec.encode(obs, {} if codec.masks is None else info or {}, np.array(True))
        if previous is None:
            action = codec.first_action
            reward = 0
        else:
            action, reward = previous
        return codec.with_previous(obs, action, reward, np.array(False))

    def decode(self, action: Action) -> NativeValue:
        """One action of an agent, as the Gymnasium object takes it."""
        action = conform(action, zeros(self.action_space), "action")
        return decode(self._codec.action_space, jax.tree.map(np.asarray, action))

    def close(self) -> None:
        """Closes the Gymnasium object, and the copies that were made for populations."""
        self.env.close()
        for name in self._pools.keys() - {"own"}:
            self._pools.pop(name).close()

    @classmethod
    def _accepts(cls, env: object) -> bool:
        gymnasium = sys.modules.get("gymnasium")  # Without it, there can be none of its objects.
        if gymnasium is None:
            return False
        return isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv)

    @classmethod
    def _recorded_spaces(cls, owner: HasSpaces) -> Spaces:
        return recorded_spaces(owner)

    def _for_data(self, data: AbstractBuffer) -> "GymnasiumEnv":
        steps = data._ring.example
        has_masks = isinstance(steps, Transition) and isinstance(steps.obs, Masked)
        if self._has_found_masks and not has_masks:
            return self._without_masks
        return self

    def _fitted(self, agent: AbstractAgent) -> AbstractAgent:
        return with_env_statistics(renumbered(agent, self), self._statistics_shapes)

    def _check_num_envs(self, num_envs: int, name: str) -> None:
        if num_envs != self.num_envs:
            raise ValueError(
                f"{name} is {num_envs}, but the Gymnasium environment brings {self.num_envs}. Pass "
                f"`num_envs=env.num_envs`, or use `rl.GymnasiumEnv(name, num_envs={num_envs})`."
            )

    def _no_gradients(self, user: str) -> TypeError:
        return TypeError(
            f"{user} differentiates through its environment, and a Gymnasium one has no gradients. "
            "Use `rl.presets.ppo` or `rl.presets.sac` there, or a task from `rl.GymnaxEnv` or "
            "`rl.BraxEnv`."
        )

    def _source(self) -> HostSource:
        self._check_members(known_members())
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
        if self._vectorization == "ale":
            film(policy, self, _newest_frame, _ATARI_FPS, path, key, max_steps)
            return
        with contextlib.ExitStack() as stack:
            env = self
            is_nameless = not isinstance(self._maker, str) and self._vectorization == "sync"
            if not is_nameless and self._why_no_copies() is None:
                env = self._one_that_renders()
                stack.callback(env.close)
            fps = env.env.metadata.get("render_fps")
            film(policy, env, first_picture, fps, path, key, max_steps)

    def _one_that_renders(self) -> "GymnasiumEnv":
        """A new environment like these, in this process."""
        twin = copy.copy(self)
        vars(twin).pop("_without_masks", None)
        twin.num_envs = 1
        if self._vectorization == "async":
            twin._vectorization = "sync"
        modes = self.env.metadata.get("render_modes", [])
        if isinstance(self._maker, str) and (PICTURES in modes or self._vectorization == "envpool"):
            twin._options = self._options | {"render_mode": PICTURES}
        twin.env = twin._make(1)
        twin._as_made = snapshot(twin._settings())
        return twin

    def _fixed(self, reads_state: bool) -> FixedSpaces:
        return FixedSpaces(self)

    def _settings(self) -> dict[str, Any]:
        mode = self._vectorization
        if mode in _NATIVE:
            settings = {mode: self._maker, "options": self._options}
        else:
            settings = settings_of(self.env)
        masks = self._codec.masks
        first = self._codec.first_action
        return settings | {"action_mask": masks is not None, "observe_previous": first is not None}

    @property
    def _may_use_jax(self) -> bool:
        """It is alike for "sync" and "async", whose results other devices would round apart."""
        if self._vectorization in _NATIVE:
            return False
        return not (isinstance(self._maker, str) and has_plain_entry_point(self.env))

    @property
    def _spec(self) -> Any:
        """Gymnasium's recipe for one such environment, if it has one."""
        first = getattr(self.env, "envs", [self.env])[0]
        return None if is_vector(first) else first.spec

    @property
    def _recipe(self) -> object:
        """Equal for adapters that would give members the same environments, so that they stack."""
        if self._why_no_copies():
            return self
        return (self._maker, *self._arguments)

    def _make(self, count: int) -> Any:
        try:
            return self._call_maker(count)
        except (ConnectionError, EOFError) as error:
            if self._vectorization != "async" or multiprocessing.get_start_method() == "fork":
                raise
            raise RuntimeError(
                "A worker process ended as it started. Here each one imports your script again, so "
                'put all that the script does under `if __name__ == "__main__":`, or use '
                '`vectorization="sync"`. The worker\'s own error is printed above.'
            ) from error

    @property
    def _native_options(self) -> dict[str, Any]:
        """Those for EnvPool or ALE. The pool itself ends an episode at a lost life."""
        return {name: x for name, x in self._options.items() if name not in LIFE_OPTIONS}

    def _call_maker(self, count: int) -> Any:
        import gymnasium

        maker = self._maker
        mode = self._vectorization
        native = self._native_options
        if mode == "envpool":
            return pools.make_envpool(maker, count, native)
        if mode == "ale" or (isinstance(maker, str) and maker.startswith("ALE/")):
            import_extra("ale_py", "atari", "An Atari game")  # It registers them.
        is_minigrid = isinstance(maker, str) and maker.startswith(minigrid.PREFIXES)
        if is_minigrid:
            import_extra("minigrid", "minigrid", "A MiniGrid task")  # Likewise.
        if mode == "ale":
            options: Any = {"reward_clipping": False} | native
            return gymnasium.make_vec(maker, count, "vector_entry_point", **options)
        is_lone = count == 1 and mode == "sync"
        if isinstance(maker, str):
            quick: Any = {"disable_env_checker": True}  # Each step is checked here anyway.
            quick |= self._options
            if is_lone:
                return gymnasium.make(maker, **quick)
            if is_minigrid and mode == "async":  # Shared memory holds no text.
                quick["vector_kwargs"] = {"shared_memory": False}
            return gymnasium.make_vec(maker, count, mode, **quick)
        first = maker()
        if is_vector(first) and not self._makes_vectors:
            self._makes_vectors = True
            return first
        if is_lone or not isinstance(first, gymnasium.Env | gymnasium.vector.VectorEnv):
            return first
        if mode == "async":
            has_text = minigrid.has_mission(first.observation_space)
            first.close()
            return gymnasium.vector.AsyncVectorEnv([maker] * count, shared_memory=not has_text)
        made = [first, *(maker() for _ in range(count // getattr(first, "num_envs", 1) - 1))]
        envs = [env for x in made for env in (x.envs if self._makes_vectors else [x])]
        if len({id(env.unwrapped) for env in envs}) < count:
            raise ValueError("`env` gave the same environment twice: make a new one in each call.")
        return gymnasium.vector.SyncVectorEnv([lambda env=env: env for env in envs])

    def _set_attr_in_workers(self, name: str, values: Tree) -> None:
        """A snapshot cannot see into other processes, so note the change here."""
        self._as_made = None
        type(self.env).set_attr(self.env, name, values)

    def _why_no_copies(self) -> str | None:
        from gymnasium.vector import SyncVectorEnv

        if self._maker is None:
            return "this one was given as an object, which cannot be copied"
        if self._makes_vectors and type(self.env) is not SyncVectorEnv:
            return (
                f"its function makes a {type(self.env).__name__}, which cannot be joined to others"
            )
        if snapshot(self._settings()) != self._as_made:
            return "`env.env` has been changed since it was made, which copies would not be"
        return None

    def _check_members(self, members: int) -> None:
        if members > 1 and (cause := self._why_no_copies()):
            raise ValueError(
                f"Each member of a population needs environments of its own, but {cause}. Use "
                "`rl.GymnasiumEnv(name, num_envs=n)`, or `rl.GymnasiumEnv(make, num_envs=n)` with "
                "a function that makes and sets up one environment. To change the task in "
                "training, let a callback return the run with another `env`."
            )

    def _pool(self, members: int, evaluation: bool = False) -> pools.AbstractGymnasiumPool:
        """The environments of all members."""
        if evaluation:
            name = "evaluation"
        else:
            name = "own" if members == 1 else "training"
        pool = self._pools.get(name)
        size = members * self.num_envs
        if name == "own" and self._vectorization == "async" and pools.has_lost_a_worker(self.env):
            self.env.close(terminate=True)
            self.env = self._make(size)
        if pool and (pool.env is self.env if name == "own" else pool.can_serve(size)):
            return pool
        if pool and name != "own":
            self._pools.pop(name).close()
        self._pools[name] = self._as_pool(self.env if name == "own" else self._make(size))
        return self._pools[name]

    def _as_pool(self, env: Any) -> pools.AbstractGymnasiumPool:
        from gymnasium.vector import SyncVectorEnv

        if self._vectorization == "envpool":
            return pools.EnvPool(env, self._codec, self._maker, self._native_options)
        if type(env) is SyncVectorEnv or not is_vector(env):
            return pools.SequentialPool(env, self._codec)
        return pools.VectorPool(env, self._codec)

    def _lone_evaluation_pool(self) -> pools.AbstractGymnasiumPool:
        """The Gymnasium object itself, unless a run has episodes under way in it."""
        own = self._pool(1)
        if not own.is_in_use:
            return own
        if self._why_no_copies() is None:
            pool = self._pool(1, evaluation=True)
            if singles_in(pool.env)[0] is not singles_in(self.env)[0]:
                return pool
            del self._pools["evaluation"]  # The function gives one object again and again.
        twin = copy_of(self.env)
        return own if twin is None else self._as_pool(twin)

    def _paused(self, members: int) -> Any:
        """The episodes under way for so many members, unless anything has reset them since."""
        pool = self._pools.get("own" if members == 1 else "training")
        return pool.paused if pool and pool.is_undisturbed else None


def _newest_frame(pool: Any, obs: Obs) -> np.ndarray:
    """ale-py's vector environment cannot render, so its video shows what the agent sees."""
    stacks = max(jax.tree.leaves(obs), key=np.ndim)
    return stacks[0, -1]


def _as_vectorization(vectorization: str, env: object) -> str:
    if vectorization not in ("sync", "async", *_NATIVE):
        raise ValueError(
            f'`vectorization` must be "sync", "async", "envpool" or "ale", got {vectorization!r}.'
        )
    if vectorization == "envpool" and not isinstance(env, str):
        raise TypeError('`vectorization="envpool"` needs the name of one of EnvPool\'s tasks.')
    if vectorization == "ale" and not (isinstance(env, str) and env.startswith("ALE/")):
        raise TypeError('`vectorization="ale"` needs the name of a game, such as "ALE/Pong-v5".')
    return vectorization
