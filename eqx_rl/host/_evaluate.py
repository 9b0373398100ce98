"""Playing whole episodes in environments on the host."""

import collections
import itertools
import math
from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
from jaxtyping import Array

from ..agents._base import AbstractAgent
from ..agents._renumbered import renumbered
from ..backend._compile import for_our_devices, tuned_jit
from ..backend._layout import Layout
from ..backend._processes import is_single_process
from ..backend._random import split
from ..core._divergence import has_diverged
from ..core._policy import AbstractPolicy
from ..core._population import member
from ..core._spaces import zeros
from ..support._types import Key, Obs, Tree
from ._channel import Channel
from ._episodes import Episodes, seed_of
from ._fixed import AbstractFixedEnv
from ._pool import AbstractPool
from ._session import Adapter, member_shapes, statistics_on_host, with_dtypes
from ._source import Link, Status, act, first_link, step_until_complete
from ._statistics import Statistics, frozen_at, read_statistics


def play_on_host(
    policy: AbstractPolicy,
    env: Adapter,
    episodes: int,
    key: Key,
    max_steps: int,
    info: bool,
    explore: bool,
    watch: Callable[[AbstractPool, Obs], None] | None = None,
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """The returns of whole episodes `[*members, episodes]`, whether each ended, and its last info.

    In a shared world, returns and infos have a further axis for the agents.
    Each round takes the first episode of every environment. Taking episodes as they end would
    favour short ones. An entry that an episode's last info lacks is NaN. `watch` is shown the
    pool and its observations before each action, until its first environment's episode ends.
    """
    shape = policy.population_shape
    policy, env = _matched(policy, env)
    if shape and not (is_single_process() and env._why_no_copies() is None):
        each = [
            play_on_host(member(policy, i), env, episodes, key, max_steps, info, explore)
            for i in np.ndindex(shape)
        ]
        absent = {name: np.full(x.shape, np.nan) for x, _, numbers in each for name in numbers}
        each = [(*rest, absent | numbers) for *rest, numbers in each]
        return jax.tree.map(lambda *xs: np.stack(xs).reshape(shape + xs[0].shape), *each)
    layout = Layout.of(shape, spare_device=True)
    spaces = env._fixed(reads_state=False)
    like, decision = eqx.filter_eval_shape(
        for_our_devices(_first_step), member_shapes(policy, layout), spaces, env.num_envs, explore
    )
    placed = layout.place(policy, consume=False)
    diverged = layout.to_host(tuned_jit(_have_diverged)(placed, layout))
    if shape:
        pool = env._pool(layout.members, evaluation=True)
    else:
        pool = env._lone_evaluation_pool()
    on_any_thread = watch is None and pool.is_plain()  # OpenGL draws only on its own thread.
    rounds = math.ceil(episodes / env.num_envs)
    ended = np.tile(np.repeat(diverged, env.num_envs), (rounds, 1))
    returns = np.zeros(ended.shape + pool.agents)
    returns[ended] = np.nan
    infos = collections.defaultdict(lambda: np.full(returns.shape, np.nan))

    def play(turn: int, reset_key: Key, act_key: Key) -> None:
        if ended[turn].all():
            return
        playing = Episodes(pool, np.full(shape, seed_of(reset_key)), decision)
        steps = itertools.count(1)

        def answer(inputs: list[np.ndarray]) -> list[np.ndarray]:
            if watch is not None and not ended[turn, 0]:
                watch(pool, playing.obs)
            row, _ = playing.step(inputs)
            returns[turn] += np.where(ended[turn], 0, row.reward.T).T
            if info:
                for i in np.flatnonzero(row.is_over & ~ended[turn]):
                    for name, value in pool.numbers(int(i)).items():
                        infos[name][turn, i] = value
            ended[turn] |= row.is_over
            is_over = next(steps) == max_steps or ended[turn].all()
            return playing.reply(Status.STOP if is_over else Status.GO_ON)

        channel = Channel(layout, on_any_thread=on_any_thread)
        link = layout.place(with_dtypes(playing.link(channel.addresses()), like), consume=False)
        arguments = (placed, link), act_key, spaces, explore, layout
        compiled = cast(Any, tuned_jit(_play_round)).lower(*arguments).compile()
        _, error = channel.serve(compiled, arguments, {"step": answer})
        if error is not None:
            raise error

    with frozen_at(pool.env, _statistics(placed, env, layout), layout.members):
        for turn, keys in enumerate(split(key, (rounds, 2))):
            play(turn, *keys)
            if not ended[turn].all():
                break

    def by_member(x: np.ndarray) -> np.ndarray:
        agents = x.shape[2:]
        x = x.reshape(rounds, -1, env.num_envs, *agents).swapaxes(0, 1)
        x = x.reshape(len(x), -1, *agents)[:, :episodes]
        return x.reshape(*shape, episodes, *agents)

    return jax.tree.map(by_member, (returns, ended, dict(infos)))


def _statistics(placed: AbstractPolicy, env: Adapter, layout: Layout) -> Statistics:
    """The policy's own or, for one that keeps none, those that a lone run has left in `env`."""
    statistics = statistics_on_host(placed, env, layout)
    if not statistics and env._statistics_shapes and env._pool(1).is_in_use:
        statistics = read_statistics(env.env, env._statistics_shapes, 1)
        return jax.tree.map(lambda x: np.repeat(x, layout.members, 0), statistics)
    return statistics


def _matched(policy: AbstractPolicy, env: Adapter) -> tuple[AbstractPolicy, Adapter]:
    """A policy that cannot read a mask plays without it, and each plays in the right numbers."""
    if (
        env._has_found_masks
        and not _can_play(policy, env)
        and _can_play(policy, env._without_masks)
    ):
        env = env._without_masks
    if isinstance(policy, AbstractAgent):
        return renumbered(policy, env), env
    return policy._in_numbers_of(env), env


def _can_play(policy: AbstractPolicy, env: Adapter) -> bool:
    def step(policy: AbstractPolicy, key: Key) -> Tree:
        policy = member(policy, (0,) * len(policy.population_shape))
        obs = zeros(env.observation_space)
        return policy.step(obs, policy.start(key=key), key=key, explore=False)

    try:
        eqx.filter_eval_shape(step, policy, jr.key(0))
    except Exception:  # A user's function may raise anything for an input that it does not expect.
        return False
    return True


def _first_step(
    policy: AbstractPolicy, spaces: AbstractFixedEnv, num_envs: int, explore: bool
) -> Tree:
    link = first_link(policy, spaces, num_envs)
    action, memory, _ = act(policy, spaces, link, jr.key(0), explore)
    return link, (action, memory, None)


def _have_diverged(placed: AbstractPolicy, layout: Layout) -> Array:
    return layout.map(has_diverged, placed)


def _play_round(
    placed: Tree, key: Key, spaces: AbstractFixedEnv, explore: bool, layout: Layout
) -> Array:
    def play(member: tuple[AbstractPolicy, Link], key: Key) -> Array:
        policy, link = member
        link, _ = step_until_complete(
            policy, spaces, link, key, explore=explore, sends_extras=False
        )
        return link.count

    return layout.map(play, placed, key)
