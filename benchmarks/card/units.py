"""A task in other units."""

import equinox as eqx
import jax.numpy as jnp

import eqx_rl as rl

FACTORS = jnp.array([700.0, 0.004, 30.0, 0.05])
SHIFTS = jnp.array([3.0, -10.0, 1.0, 25.0])


def affine(factor, shift, x):
    return factor * (x + shift)


def in_units(env, column):
    """`env` in the units of a column of `catalogue.UNITS`, and what its rewards are multiplied by.

    `column` may be traced, so that all columns train as one population.
    """
    space = env.observation_space
    factors = jnp.where(column == 1, FACTORS[: space.shape[0]], 1)
    shifts = jnp.where(column == 1, SHIFTS[: space.shape[0]], 0)
    open_space = rl.Box(-jnp.inf, jnp.inf, space.shape)
    env = rl.MapObs(env, eqx.Partial(affine, factors, shifts), open_space)
    reward_factor = jnp.array([1, 1, 400, 0.002, 1])[column]
    env = rl.MapReward(env, eqx.Partial(jnp.multiply, reward_factor))
    if isinstance(actions := env.action_space, rl.Box):
        factor = jnp.where(column == 4, 2_000.0, 1)
        shift = jnp.where(column == 4, 5.0, 0)
        bounds = rl.Box(affine(factor, shift, actions.low), affine(factor, shift, actions.high))
        env = rl.MapAction(env, eqx.Partial(affine, 1 / factor, -factor * shift), bounds)
    return env, reward_factor
