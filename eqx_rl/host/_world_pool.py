"""Stepping several of PettingZoo's parallel environments together."""

from collections.abc import Mapping, Sequence
from typing import Any, final

import jax
import numpy as np

from ..support._tree import describe
from ..support._types import Action, Tree
from ._fixed import WorldView
from ._pool import AbstractPool, scalars, with_rows
from ._roster import ByAgent, Roster

_SEQUENCES = tuple, list
_MAPPINGS = dict, Mapping  # The first is far quicker to test for.


@final
class WorldPool(AbstractPool):
    """Gives `WorldView`s as its observations. An episode ends when no agent is left in it."""

    def __init__(self, envs: Sequence[Any], roster: Roster, state_shapes: Tree):
        super().__init__(envs, len(envs), (len(roster.names),))
        self._roster = roster
        self._known = frozenset(roster.names)
        self._state_shapes = state_shapes
        self._reads_state = False
        self._infos: list[dict[Any, Any]] = []  # Each agent's latest, in the episodes under way.
        self._last_infos: list[dict[Any, Any]] = []  # Those of the last step, before any reset.

    @property
    def first_env(self) -> Any:
        return self.env[0]

    def close(self) -> None:
        for env in self.env:
            env.close()

    def reset(self, seeds: list[int], reads_state: bool = False) -> WorldView:
        self.paused = None
        self._reads_state = reads_state and self._state_shapes is not None
        self._infos = [{} for _ in self.env]
        return self._start(self.env, self.seed_for_each(seeds))

    def _start(self, envs: Sequence[Any], seeds: Sequence[int | None]) -> WorldView:
        obs, infos = zip(*(checked_reset(env, seed) for env, seed in zip(envs, seeds)))
        return self._view(envs, obs, infos, [env.agents for env in envs])

    def _view(
        self,
        envs: Sequence[Any],
        obs: Sequence[ByAgent],
        infos: Sequence[ByAgent],
        present: Sequence[Sequence[Any]],
    ) -> WorldView:
        for seen, agents in zip(obs, present):
            self._check_agents(seen, agents)
        active = np.array([[name in agents for name in self._roster.names] for agents in present])
        state = None
        if self._reads_state:
            state = self._states(envs, present)
        return WorldView(self._roster.encode(obs, infos, active), active, state)

    def _states(self, envs: Sequence[Any], present: Sequence[Sequence[Any]]) -> Tree:
        """After a termination they are zeros: nothing reads those, and `state()` may fail there."""
        shapes = self._state_shapes
        blank = None
        if not all(present):
            blank = jax.tree.map(lambda x: np.zeros(x.shape), shapes)
        states = [env.state() if agents else blank for env, agents in zip(envs, present)]

        def stacked(shape: jax.ShapeDtypeStruct, *each: Any) -> np.ndarray:
            if odd := {np.shape(x) for x in each} - {shape.shape}:
                raise ValueError(
                    f"The environment's `state()` had shape {shape.shape}, and now {odd.pop()}. "
                    "Keep it the same when agents leave, or pass `use_state=False`."
                )
            return np.array(each, shape.dtype)

        if isinstance(shapes, jax.ShapeDtypeStruct):
            return stacked(shapes, *states)
        return jax.tree.map(stacked, shapes, *states)

    def _check_agents(self, obs: ByAgent, agents: Sequence[Any]) -> None:
        for name in agents:
            if name not in self._known:
                raise ValueError(
                    f"The agent {name!r} has appeared, but is not one of the environment's "
                    "`possible_agents`: list all that can appear there."
                )
            if name not in obs:
                raise ValueError(
                    f"The environment gave no observation for {name!r}, which is among its "
                    "`agents`. Give each of those one at every `reset` and `step`."
                )

    def step(self, actions: Action) -> tuple[Tree, ...]:
        envs = self.env
        names = self._roster.names
        obs = []
        infos = []
        rewards = []
        present = []
        terminated = np.zeros(self.size, bool)
        truncated = np.zeros(self.size, bool)
        decoded = self._roster.decode(actions, [env.agents for env in envs])
        # Stepping all first keeps each of the two loops' code in the processor's cache.
        results = [env.step(own) for env, own in zip(envs, decoded)]
        for i, (env, result) in enumerate(zip(envs, results)):
            seen, reward, terminations, truncations, info = _checked_step(result)
            agents = [x for x in env.agents if not (terminations.get(x) or truncations.get(x))]
            if not agents:
                # Those whose time ran out are still in the world, so that their values bootstrap.
                agents = [x for x in seen if truncations.get(x) and not terminations.get(x)]
                truncated[i] = bool(agents)
                terminated[i] = not agents
            obs.append(seen)
            infos.append(info)
            rewards.append([reward.get(name, 0) for name in names])
            present.append(agents)
            self._infos[i].update(info)
        final = view = self._view(envs, obs, infos, present)
        self._last_infos = list(self._infos)
        if (ended := (terminated | truncated).nonzero()[0]).size:
            for i in ended:
                # A reset may empty the very dicts.
                self._last_infos[i] = {name: dict(x) for name, x in self._infos[i].items()}
                self._infos[i] = {}
            over = [envs[i] for i in ended]
            view = with_rows(final, ended, self._start(over, [None] * len(over)))
        return final, _checked_rewards(rewards), terminated, truncated, None, view

    def numbers(self, i: int) -> dict[str, np.ndarray]:
        each = [scalars(self._last_infos[i].get(name, {})) for name in self._roster.names]
        keys = sorted(set().union(*each))
        return {key: np.array([own.get(key, np.nan) for own in each]) for key in keys}


def checked_reset(env: Any, seed: int | None) -> tuple[ByAgent, ByAgent]:
    result = env.reset(seed=seed)
    if not _are_dicts(result, 2):
        raise TypeError(
            "The environment's `reset` must return two dicts by agent, `(observations, infos)`, "
            f"but returned {describe(result)}."
        )
    return result


def _checked_step(result: Any) -> tuple[ByAgent, ...]:
    if not _are_dicts(result, 5):
        raise TypeError(
            "The environment's `step` must return five dicts by agent, `(observations, rewards, "
            f"terminations, truncations, infos)`, but returned {describe(result)}."
        )
    return result


def _are_dicts(result: Any, count: int) -> bool:
    if not isinstance(result, _SEQUENCES) or len(result) != count:
        return False
    return all(isinstance(x, _MAPPINGS) for x in result)


def _checked_rewards(rewards: list[list[Any]]) -> np.ndarray:
    try:
        array = np.array(rewards, float)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if array.ndim != 2 or np.isnan(array).any():
        raise ValueError(
            f"The environment's `step` must give each agent one number as reward, got {rewards}."
        )
    return array
