"""Checking a user's environment against the interface."""

import contextlib
import functools
from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array

from ..backend._random import split
from ..core._data import Step, Transition, unmask
from ..core._env import AbstractEnv, check_is_env
from ..core._info import check_same_keys, checked_info, explaining_changed_keys
from ..core._masks import check_mask
from ..core._policy import random_action
from ..core._rollout import rollout
from ..core._spaces import flatten_space, zeros
from ..core._world import active_in, agent_axes, by_side, checked_obs, for_each_agent
from ..support._tree import (
    as_arrays,
    conform,
    default_float,
    describe,
    first_difference,
    is_key,
    replace,
)
from ..support._types import Count, Key, Tree

_EPISODES = 4


def check_env(
    env: AbstractEnv, *, key: Key | None = None, steps: Count = 200, bounds: bool = True
) -> None:
    """Tests an environment, and raises a `ValueError` that explains the first fault it finds.

    It checks what `reset` and `step` return against the spaces, that the state keeps its shapes
    and dtypes, that both work under `jit` and `vmap` and take their randomness from their key, and
    that random play gives finite numbers and always leaves a legal action. An `info` must hold
    scalars, under the same keys at every step.

    Args:
        env: An `AbstractEnv`.
        key: For the random play.
        steps: How long to play.
        bounds: Whether observations must stay within the bounds of their space.
    """
    check_is_env(env)
    if key is None:
        key = jr.key(0)
    for name in ("observation_space", "action_space"):
        with _explain_errors(f"`{name}` is not a space"):
            flatten_space(getattr(env, name))
    _check_one_step(env, key)
    play = eqx.filter_jit(eqx.filter_vmap(_random_rollout, in_axes=(None, None, 0)))
    try:
        with _explain_errors(
            "The environment fails under `jit` and `vmap`. Use `jnp.where` for an `if` on the "
            "state, `jax.numpy` for NumPy, and shapes that never change"
        ):
            transitions = play(env, int(steps), split(key, _EPISODES))
    except ValueError as error:
        if isinstance(error.__cause__, jax.errors.ConcretizationTypeError):
            _check_info_keys(env, int(steps), key)
        raise
    _check_values(env, transitions, bounds)


@contextlib.contextmanager
def _explain_errors(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        said = " ".join([str(error), *getattr(error, "__notes__", ())])
        raise ValueError(f"{what}. {type(error).__name__}: {said}") from error


def _random_rollout(env: AbstractEnv, steps: int, key: Key) -> Tree:
    policy = functools.partial(random_action, env)
    return rollout(policy, env, steps=steps, key=key, info=True)[0]


def _check_one_step(env: AbstractEnv, key: Key) -> None:
    with _explain_errors("`reset(key=key)` must return `(state, obs)`, both PyTrees of arrays"):
        first = env.reset(key=key)
        if not isinstance(first, tuple):
            raise TypeError(f"It returned {describe(first)}.")
        state, obs = as_arrays(first)
    with _explain_errors("The observation from `reset`, its second result, does not fit the space"):
        agents = agent_axes(env, obs)
        checked_obs(env, obs)
    with _explain_errors("The mask of legal actions does not fit the action space"):
        by_side(lambda own: check_mask(zeros(own.observation_space), own.action_space), env)
    with _explain_errors("`active_agents(state)` must give a boolean for each agent"):
        active_in(env, state, obs)
    with _explain_errors("`world_state(state)` must give arrays, or `None`"):
        jax.tree.map(jnp.asarray, env.world_state(state))
    action = random_action(env, obs, key=key)
    with _explain_errors("`step(state, action, key=key)` must return `(state, rl.Step(...))`"):
        with explaining_changed_keys():
            second = env.step(as_arrays(state), action, key=key)
        new_state, step = as_arrays(second)
        if not isinstance(step, Step):
            raise TypeError(f"Its second result is {describe(step)}.")
    with _explain_errors("The `Step` from `step` is malformed"):
        no = jnp.array(False)
        conform(replace(step, reward=None, info=None), Step(obs, None, no, no), "step")
        for_each_agent(env, obs, step.reward, default_float(), "step.reward")
        checked_info(step, agents)
    if difference := first_difference(state, new_state):
        path, before, after = difference
        raise ValueError(
            f"`state{path}` is {before} after `reset`, but {after} after `step`. A compiled loop "
            "needs one shape and dtype: make the two agree."
        )
    resets = first, env.reset(key=key)
    steps = second, env.step(as_arrays(state), action, key=key)
    check_same_keys(*(checked_info(x[1], agents) for x in steps))
    for name, results in {"reset": resets, "step": steps}.items():
        if not all(jax.tree.leaves(jax.tree.map(_equal, *as_arrays(results)))):
            raise ValueError(
                f"`{name}` gave two results for the same key. Draw all randomness from `key`: "
                "anything else is drawn once, at compilation, and then never again."
            )


def _check_info_keys(env: AbstractEnv, steps: int, key: Key) -> None:
    """Plays an episode uncompiled, where a Python `if` can choose the keys of the info."""
    state, obs = env.reset(key=key)
    infos = []
    for step_key in split(key, steps):
        state, step = env.step(state, random_action(env, obs, key=step_key), key=step_key)
        obs = step.obs
        infos.append(checked_info(step, agent_axes(env, obs)))
        check_same_keys(infos[0], infos[-1])
        if step.terminated or step.truncated:
            return


def _equal(a: Array, b: Array) -> bool:
    return bool(jnp.array_equal(a, b, equal_nan=not is_key(a)))


def _check_values(env: AbstractEnv, transitions: Transition, bounds: bool) -> None:
    if not np.isfinite(transitions.reward).all():
        raise ValueError(
            "Random play gave a reward that is not finite. Guard divisions and logarithms."
        )
    if transitions.active is not None and np.any(~transitions.active & transitions.next_active):
        raise ValueError(
            "In random play, an agent that had left became active again within its episode. Keep "
            "it active throughout, with a mask that leaves it one action while it is away."
        )
    ended = np.asarray(transitions.terminated | transitions.truncated)
    for name, values in (transitions.info or {}).items():
        if not np.isfinite(np.asarray(values, float)[ended]).all():
            raise ValueError(
                f"Random play ended an episode with an `info[{name!r}]` that is not finite, so its "
                "mean would not be either."
            )
    spaces, _ = flatten_space(env.observation_space)
    # Terminal observations are skipped, since leaving the bounds is often what ends an episode.
    not_terminal = ~np.asarray(transitions.terminated)
    next_obs = jax.tree.map(lambda x: np.asarray(x)[not_terminal], transitions.next_obs)
    seen = jax.tree.map(lambda a, b: np.concatenate([*np.asarray(a), b]), transitions.obs, next_obs)
    for (path, values), space in zip(jax.tree.leaves_with_path(seen), spaces):
        name = f"`obs{jax.tree_util.keystr(path)}`"
        values = values.reshape(-1, *space.shape)
        if not np.isfinite(values).all():
            raise ValueError(
                f"Random play gave an {name} that is not finite. Is the physics stable?"
            )
        inside = np.asarray(jax.vmap(space.contains)(values))
        if bounds and not inside.all():
            raise ValueError(
                f"Random play gave {name} = {values[~inside][0]}, outside its space. Widen the "
                "space, or clip the observation."
            )
    masks = by_side(lambda _, obs: unmask(obs)[1], env, seen)
    if not all(mask.any(-1).all() for mask in jax.tree.leaves(masks)):
        raise ValueError(
            "Random play reached an observation with no legal action: terminate there."
        )
