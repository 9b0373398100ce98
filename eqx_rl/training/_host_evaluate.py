"""Playing whole episodes in environments on the host."""

import collections
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np

from ..agents._base import AbstractAgent
from ..agents._renumbered import renumbered
from ..backend._layout import Layout
from ..backend._processes import is_single_process
from ..backend._random import split
from ..core._divergence import has_diverged
from ..core._policy import AbstractPolicy
from ..core._population import member
from ..core._spaces import zeros
from ..files._export import ExportedPolicy
from ..host._gymnasium import GymnasiumEnv
from ..host._statistics import Statistics, frozen_at, read_statistics
from ..runs._host_acting import Acting, Signature
from ..runs._host_engine import statistics_on_host
from ..runs._host_episodes import Episodes, seed_of
from ..support._types import Key, Tree


def play_on_host(
    policy: AbstractPolicy,
    env: GymnasiumEnv,
    episodes: int,
    key: Key,
    max_steps: int,
    info: bool,
    explore: bool,
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """The returns of whole episodes `[*members, episodes]`, whether each ended, and its last info.

    Each round takes the first episode of every environment. Taking episodes as they end would
    favour short ones. An entry that an episode's last info lacks is NaN.
    """
    shape = policy.population_shape
    policy, env = _matched(policy, env)
    if shape and not (is_single_process() and env._why_no_copies() is None):
        each = [
            play_on_host(member(policy, i), env, episodes, key, max_steps, info, explore)
            for i in np.ndindex(shape)
        ]
        absent = {name: np.full(episodes, np.nan) for *_, numbers in each for name in numbers}
        each = [(*rest, absent | numbers) for *rest, numbers in each]
        return jax.tree.map(lambda *xs: np.stack(xs).reshape(*shape, -1), *each)
    layout = Layout.of(shape)
    acting, pack, act = _compile(Signature.of(policy, env, layout), explore)
    placed = layout.place(policy, consume=False)
    packed, diverged = pack(eqx.filter(placed, eqx.is_array))
    diverged = np.repeat(layout.to_host(diverged), env.num_envs)
    pool = env._pool(layout.members, evaluation=True) if shape else env._lone_evaluation_pool()
    rounds = -(-episodes // env.num_envs)
    ended = np.tile(diverged, (rounds, 1))
    returns = np.where(ended, np.nan, 0)
    send = acting.inputs.packer_on_host(layout)
    infos = collections.defaultdict(lambda: np.full(ended.shape, np.nan))

    def play(turn: int, reset_key: Key, act_key: Key) -> None:
        total, done = returns[turn], ended[turn]
        playing = Episodes(pool, np.full(layout.members, seed_of(reset_key)), acting)
        keys = layout.place(jnp.broadcast_to(act_key, shape), consume=False)
        for _ in range(max_steps):
            if done.all():
                break
            outputs = act(packed, send(playing.inputs), keys)
            row, _ = playing.step(acting.outputs.unpack_on_host(outputs, layout))
            total += np.where(done, 0, row.reward)
            for i in np.flatnonzero(row.is_over & ~done) if info else ():
                for name, value in pool.numbers(int(i)).items():
                    infos[name][turn, i] = value
            done |= row.is_over

    with frozen_at(pool.env, _statistics(placed, env, layout), layout.members):
        for turn, keys in enumerate(split(key, (rounds, 2))):
            play(turn, *keys)
            if not ended[turn].all():
                break

    def by_member(x: np.ndarray) -> np.ndarray:
        return (
            x.reshape(rounds, -1, env.num_envs).swapaxes(0, 1).reshape(*shape, -1)[..., :episodes]
        )

    return jax.tree.map(by_member, (returns, ended, dict(infos)))


def _statistics(placed: AbstractPolicy, env: GymnasiumEnv, layout: Layout) -> Statistics:
    """The policy's own or, for one that keeps none, those that a lone run has left in `env`."""
    statistics = statistics_on_host(placed, env, layout)
    if not statistics and env._statistics_shapes and env._pool(1).is_in_use:
        statistics = read_statistics(env.env, env._statistics_shapes, 1)
        return jax.tree.map(lambda x: np.repeat(x, layout.members, 0), statistics)
    return statistics


def _matched(policy: AbstractPolicy, env: GymnasiumEnv) -> tuple[AbstractPolicy, GymnasiumEnv]:
    """A policy that cannot read a mask plays without it, and each plays in the right numbers."""
    if (
        env._has_found_masks
        and not _can_play(policy, env)
        and _can_play(policy, env._without_masks)
    ):
        env = env._without_masks
    if isinstance(policy, AbstractAgent):
        return renumbered(policy, env), env
    if isinstance(policy, ExportedPolicy):
        return policy._renumbered(env), env
    return policy, env


def _can_play(policy: AbstractPolicy, env: GymnasiumEnv) -> bool:
    def step(policy: AbstractPolicy, key: Key) -> Tree:
        policy = member(policy, (0,) * len(policy.population_shape))
        obs = zeros(env.observation_space)
        return policy.step(obs, policy.start(key=key), key=key, explore=False)

    try:
        eqx.filter_eval_shape(step, policy, jr.key(0))
    except Exception:  # A user's function may raise anything for an input that it does not expect.
        return False
    return True


@functools.lru_cache(64)
def _compile(
    signature: Signature, explore: bool
) -> tuple[Acting, Callable[..., Tree], Callable[..., Tree]]:
    weights = signature.tree
    acting = Acting(signature, weights.shapes, explore)

    def pack(arrays: Tree) -> Tree:
        return weights.pack(arrays), has_diverged(arrays)

    def act(packed: Tree, inputs: Tree, key: Key) -> Tree:
        return acting.act(weights.unpack(packed), acting.inputs.unpack(inputs), key)

    return acting, acting.compile(pack), acting.compile(act)
