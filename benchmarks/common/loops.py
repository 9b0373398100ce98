"""Compiled loops for the contenders that are JAX without eqx_rl."""

import functools
import importlib

import jax
import jax.numpy as jnp
import jax.random as jr
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from common.sizes import LARGE_PPO, SMALL_SAC

_MODULES = {
    "gru": "recurrent_ppo",
    "lstm": "recurrent_ppo",
    "large_ppo": "ppo",
    "small_ppo": "gaussian_ppo",
    "small_sac": "sac",
}


def hand_written(algorithm):
    """The `begin` and `step` of a loop in `by_hand/`."""
    loop = importlib.import_module(f"by_hand.{_MODULES.get(algorithm, algorithm)}")
    if algorithm in ("gru", "lstm"):
        return loop.BEGIN[algorithm], loop.step
    settings = {}
    if algorithm == "small_sac":
        settings = {"sizes": SMALL_SAC}
    elif algorithm == "large_ppo":
        settings = {"sizes": LARGE_PPO, "envs": loop.Envs(LARGE_PPO.env, LARGE_PPO.envs)}
    return functools.partial(loop.begin, **settings), functools.partial(loop.step, **settings)


def repeating(advance, state, units):
    """The `work` of a contender whose `state = advance(state)` does so many units."""

    def work(count):
        nonlocal state
        for _ in range(count):
            state = advance(state)
        jax.block_until_ready(state)
        return count * units

    return work


def iterate(step, state, length):
    """A loop of known length, which a GPU runs without reporting back after each step."""
    return jax.lax.scan(lambda state, _: (step(state), None), state, length=length)[0]


def shared_counters(begin, advance):
    """Both functions for a population, on the leaves of its state, and the leaves' member axes.

    The members share their counters, as they would under one `vmap` of a whole training function:
    with a counter for each member, `cond` would run both its branches and a write to a buffer
    would become a scatter.
    """
    leaves, structure = jax.tree.flatten(jax.eval_shape(begin, jr.PRNGKey(0)))
    axes = [None if x.ndim == 0 and x.dtype.kind in "bi" else 0 for x in leaves]

    def mapped(f, in_axes):
        def flat(x):  # With the dtypes given, no weak type makes the second call compile again.
            return [jnp.asarray(y, like.dtype) for y, like in zip(jax.tree.leaves(f(x)), leaves)]

        return jax.vmap(flat, (in_axes,), axes)

    return mapped(begin, 0), mapped(lambda state: advance(structure.unflatten(state)), axes), axes


def population(begin, advance, members, *, sharded=True, seed=0, options=None):
    """`advance` compiled for all members, with donation, and the leaves of their first states.

    `sharded` spreads the members over as many devices as divide them. `options` are XLA's.
    """
    begin, step, axes = shared_counters(begin, advance)
    specs = [PartitionSpec() if axis is None else PartitionSpec("members") for axis in axes]
    devices = max(n for n in range(1, jax.device_count() + 1) if members % n == 0)
    # On one device: sharded over the CPU's cores, jaxnasium's initialisation can hang.
    first = jax.jit(begin)(jr.split(jr.PRNGKey(seed), members))
    if sharded and devices > 1:
        mesh = jax.make_mesh((devices,), ("members",), axis_types=(AxisType.Auto,))
        step = jax.shard_map(step, mesh=mesh, in_specs=(specs,), out_specs=specs, check_vma=False)
        first = jax.device_put(first, [NamedSharding(mesh, spec) for spec in specs])
    return jax.jit(step, donate_argnums=0, compiler_options=options), jax.block_until_ready(first)


def training(begin, step, members, *, length, sharded=True, options=None):
    """The `work` of a population, in member-steps. One compiled call takes `length` steps."""
    advance = lambda state: iterate(step, state, length)  # noqa: E731
    if members == 1:  # One agent is written without a `vmap`.
        # With strong types from the start, the second call does not compile again.
        first = jax.tree.map(lambda x: jnp.array(x, x.dtype), jax.jit(begin)(jr.PRNGKey(0)))
        compiled = jax.jit(advance, donate_argnums=0, compiler_options=options), first
    else:
        compiled = population(begin, advance, members, sharded=sharded, options=options)
    return repeating(*compiled, members * length)
