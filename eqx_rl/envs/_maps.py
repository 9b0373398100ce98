"""Wrappers that apply a function to each observation, reward or action."""

import functools
from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..core._data import Masked, Step, remask, unmask
from ..core._env import AbstractEnv, State, checked_reset, checked_step
from ..core._masks import is_allowed, masks_of
from ..core._spaces import Box, Discrete, Space, flatten_space, zeros
from ..core._world import agent_axes, leading_axes
from ..support._functions import as_function
from ..support._tracing import unused_inputs
from ..support._tree import conform, default_float, replace
from ..support._types import Action, Key, Legal, Obs, Tree
from ._wrapper import AbstractWrapper


def _try_out(f: Callable[[Tree], Tree], example: Tree, contract: str) -> None:
    try:
        eqx.filter_eval_shape(f, example)
    except Exception as error:
        error.add_note(contract)
        raise


@final
class MapObs(AbstractWrapper):
    """Shows `f(obs)` in place of each observation.

    Args:
        env: An `AbstractEnv`.
        f: A function of one observation; in a shared world, of one agent's. It may be a module,
            whose arrays members can differ in.
        observation_space: The space of its results. A mask of legal actions passes around `f`,
            unless this space is `Masked`: then `f` takes and gives the whole observation.

    Example:
        ```python
        positions = rl.MapObs(env, lambda obs: obs[::2], rl.Box(-5, 5, (2,)))
        ```
    """

    f: Tree
    _space: Space

    def __init__(self, env: AbstractEnv, f: Callable[[Obs], Obs], observation_space: Space):
        self._wrap(env)
        flatten_space(observation_space)
        self.f = as_function(f, "f(obs)")
        self._space = jax.tree.map(lambda x: x.copy(), observation_space)
        contract = (
            "`f(obs)` must fit `observation_space`. It is given one observation, without its mask "
            "unless `observation_space` is `rl.Masked`."
        )
        _try_out(
            lambda obs: _map_obs(self.f, self._space, obs), zeros(env.observation_space), contract
        )

    @property
    def observation_space(self) -> Space:
        is_whole = isinstance(self._space, Masked)
        if is_whole:
            return self._space
        return remask(self._space, self.env.observation_space)

    def _map(self, obs: Obs) -> Obs:
        agents = agent_axes(self.env, obs)
        one = functools.partial(_map_obs, self.f, self._space)
        obs = conform(obs, zeros(self.env.observation_space), "obs", agents)
        return jax.vmap(one)(obs) if agents else one(obs)

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        state, obs = checked_reset(self.env, key)
        return state, self._map(obs)

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        state, step = checked_step(self.env, state, action, key)
        return state, replace(step, obs=self._map(step.obs))


def _map_obs(f: Tree, space: Space, obs: Obs) -> Obs:
    if isinstance(space, Masked):
        return conform(f(obs), zeros(space), "f(obs)")
    return remask(conform(f(unmask(obs)[0]), zeros(space), "f(obs)"), obs)


@final
class MapReward(AbstractWrapper):
    """Pays `f(reward)` in place of each reward. In a shared world, `f` gets all agents' at once.

    Returns are then recorded in the new units. To change only what an agent learns from, use an
    `AbstractAgentWrapper`.

    Example:
        ```python
        scaled = rl.MapReward(env, lambda reward: reward / 10)
        ```
    """

    f: Tree

    def __init__(self, env: AbstractEnv, f: Callable[[Array], Tree]):
        self._wrap(env)
        self.f = as_function(f, "f(reward)")

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        state, step = checked_step(self.env, state, action, key)
        reward = jnp.asarray(step.reward, default_float())
        return state, replace(step, reward=conform(self.f(reward), reward, "f(reward)"))


@final
class MapAction(AbstractWrapper):
    """Takes actions of another space, and gives `f(action)` to `env`.

    If `env` has a mask, a new action is legal where `f` of it is.

    Args:
        env: An `AbstractEnv`.
        f: A function of one action; in a shared world, of one agent's. It may be a module.
        action_space: The space of what it takes.

    Example:
        ```python
        torques = jnp.array([[-2.0], [0.0], [2.0]])
        discrete = rl.MapAction(rl.GymnaxEnv("Pendulum-v1"), lambda i: torques[i], rl.Discrete(3))
        ```
    """

    f: Tree
    action_space: Space
    # For each new part, the masked parts of `env`'s action that it decides, and its size.
    _decides: tuple[tuple[tuple[int, ...], int], ...] = eqx.field(static=True)

    def __init__(self, env: AbstractEnv, f: Callable[[Action], Action], action_space: Space):
        self._wrap(env)
        self.f = as_function(f, "f(action)")
        example = zeros(action_space)
        self.action_space = jax.tree.map(lambda x: x.copy(), action_space)
        contract = "`f(action)` is given one action of `action_space`, and must fit that of `env`."
        _try_out(lambda action: _map_action(f, env, action), example, contract)
        self._decides = _masked_parts_decided(f, env, action_space)

    @property
    def observation_space(self) -> Space:
        space = self.env.observation_space
        if not isinstance(space, Masked):
            return space
        masks = [Box(False, True, n, bool) if decided else None for decided, n in self._decides]
        return Masked(space.obs, flatten_space(self.action_space)[1].unflatten(masks))

    def _translate(self, legal: Legal) -> Legal:
        """One agent's mask, found by trying each value of each new part."""
        inner = self.env.action_space
        old = list(zip(flatten_space(inner)[0], masks_of(legal, inner)))
        zero, structure = jax.tree.flatten(zeros(self.action_space))

        def allows(i: int, value: Array) -> Array:
            action = structure.unflatten([*zero[:i], value, *zero[i + 1 :]])
            parts = jax.tree.leaves(_map_action(self.f, self.env, action))
            return jnp.stack([is_allowed(*old[j], parts[j]) for j in self._decides[i][0]]).all()

        return structure.unflatten(
            jax.vmap(functools.partial(allows, i))(jnp.arange(n, dtype=jnp.int32)) if js else None
            for i, (js, n) in enumerate(self._decides)
        )

    def _with_mask(self, obs: Obs) -> Obs:
        if not isinstance(obs, Masked):
            return obs
        if agent_axes(self.env, obs):
            each = jax.vmap(self._translate)
        else:
            each = self._translate
        return Masked(obs.obs, each(obs.legal))

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        state, obs = checked_reset(self.env, key)
        return state, self._with_mask(obs)

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        like = zeros(self.action_space)
        one = functools.partial(_map_action, self.f, self.env)
        agents = leading_axes(action, self.action_space)
        action = conform(action, like, "action", agents)
        action = jax.vmap(one)(action) if agents else one(action)
        state, step = checked_step(self.env, state, action, key)
        return state, replace(step, obs=self._with_mask(step.obs))


def _map_action(f: Tree, env: AbstractEnv, action: Action) -> Action:
    return conform(f(action), zeros(env.action_space), "f(action)")


def _masked_parts_decided(
    f: Tree, env: AbstractEnv, space: Space
) -> tuple[tuple[tuple[int, ...], int], ...]:
    parts, structure = flatten_space(space)
    inner = env.action_space
    inputs = {str(i): zeros(part) for i, part in enumerate(parts)}
    decided: list[list[int]] = [[] for _ in parts]
    for j, mask in enumerate(masks_of(unmask(env.observation_space)[1], inner)):

        def part_of(inputs: dict[str, Array], j: int = j) -> Array:
            action = structure.unflatten(inputs[str(i)] for i in range(len(parts)))
            return jax.tree.leaves(_map_action(f, env, action))[j]

        if mask is None:
            continue
        sources = [int(i) for i in inputs.keys() - unused_inputs(part_of, inputs)]
        if len(sources) > 1 or any(not isinstance(parts[i], Discrete) for i in sources):
            raise ValueError(
                "`env` has a mask, which carries over only if each masked part of its action comes "
                "from one `Discrete` part of the new one. Change `f`, or give the new actions a "
                "mask yourself, in an `rl.AbstractWrapper`."
            )
        for i in sources:
            decided[i].append(j)
    return tuple((tuple(js), getattr(part, "n", 0)) for js, part in zip(decided, parts))
