"""Playing whole episodes in environments on the host."""

import collections
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core._divergence import has_diverged
from ..core._layout import Layout
from ..core._policy import AbstractPolicy
from ..core._population import member
from ..core._processes import is_single_process
from ..core._random import split
from ..core._types import Key, Tree
from ..envs._gymnasium import GymnasiumEnv
from ..runs._host_acting import Acting, Signature
from ..runs._host_episodes import Episodes, seed_of


def play_on_host(
    policy: AbstractPolicy, env: GymnasiumEnv, episodes: int, key: Key, max_steps: int, info: bool
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """The returns of whole episodes `[*members, episodes]`, whether each ended, and its last info.

    Each round takes the first episode of every environment. Taking episodes as they end would
    favour short ones. An entry that an episode's last info lacks is NaN.
    """
    shape = policy.population_shape
    if shape and not (is_single_process() and env._why_no_copies() is None):
        each = [
            play_on_host(member(policy, i), env, episodes, key, max_steps, info)
            for i in np.ndindex(shape)
        ]
        absent = {name: np.full(episodes, np.nan) for *_, numbers in each for name in numbers}
        each = [(*rest, absent | numbers) for *rest, numbers in each]
        return jax.tree.map(lambda *xs: np.stack(xs).reshape(*shape, -1), *each)
    layout = Layout.of(shape)
    acting, pack, act = _compile(Signature.of(policy, env, layout))
    packed, diverged = pack(layout.place(eqx.filter(policy, eqx.is_array), consume=False))
    diverged = np.repeat(layout.to_host(diverged), env.num_envs)
    pool, rounds = env._pool(layout.members, evaluation=bool(shape)), -(-episodes // env.num_envs)
    ended = np.tile(diverged, (rounds, 1))
    returns = np.where(ended, np.nan, 0)
    send = acting.inputs.packer_on_host(layout)
    infos = collections.defaultdict(lambda: np.full(ended.shape, np.nan))
    for turn, (reset_key, act_key) in enumerate(split(key, (rounds, 2))):
        total, done = returns[turn], ended[turn]
        playing = Episodes(pool, np.full(layout.members, seed_of(reset_key)), acting)
        keys = layout.place(jnp.broadcast_to(act_key, shape), consume=False)
        for _ in range(max_steps):
            if done.all():
                break
            outputs = act(packed, send(playing.inputs), keys)
            row, _ = playing.step(acting.outputs.unpack_on_host(outputs, layout))
            total += np.where(done, 0, row.reward)
            for i in np.flatnonzero((row.terminated | row.truncated) & ~done) if info else ():
                for name, value in pool.numbers(int(i)).items():
                    infos[name][turn, i] = value
            done |= row.terminated | row.truncated
        if not done.all():
            break

    def by_member(x: np.ndarray) -> np.ndarray:
        return (
            x.reshape(rounds, -1, env.num_envs).swapaxes(0, 1).reshape(*shape, -1)[..., :episodes]
        )

    return jax.tree.map(by_member, (returns, ended, dict(infos)))


@functools.lru_cache(64)
def _compile(signature: Signature) -> tuple[Acting, Callable[..., Tree], Callable[..., Tree]]:
    weights = signature.tree
    acting = Acting(signature, weights.shapes, explore=False)

    def pack(arrays: Tree) -> Tree:
        return weights.pack(arrays), has_diverged(arrays)

    def act(packed: Tree, inputs: Tree, key: Key) -> Tree:
        return acting.act(weights.unpack(packed), acting.inputs.unpack(inputs), key)

    return acting, acting.compile(pack), acting.compile(act)
