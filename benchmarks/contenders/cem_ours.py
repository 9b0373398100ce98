"""The CEM workload: a plan, or its rollouts alone in plain JAX.

Either is one call from Python, or a step of a scanned episode.
"""

import functools
import itertools

import gymnax
import jax
import jax.numpy as jnp
import jax.random as jr
from common.loops import repeating
from common.serving import serve
from common.sizes import CEM

import eqx_rl as rl


def planning(samples, horizon):
    env = rl.GymnaxEnv(CEM.env)
    cem = rl.CEM(
        env.action_space,
        horizon=horizon,
        num_samples=samples,
        num_elites=samples * CEM.elites // CEM.samples,
        num_iterations=CEM.iterations,
    )

    @jax.jit
    def control(state, plan, key):
        plan, _ = cem.optimize(rl.model_score(env, state), plan, key=key)
        return plan.shift()

    return control, env.reset(key=jr.key(0))[0], cem.init()


def rollouts(samples, horizon):
    env, params = gymnax.make(CEM.env)

    @jax.jit
    def score(state, carry, key):
        def step(carry, action):
            _, state, reward, *_ = env.step_env(key, carry[0], action, params)
            return (state, carry[1] + reward), None

        def play(actions):
            return jax.lax.scan(step, (state, jnp.zeros(())), actions)[0][1]

        return carry[0], jax.lax.map(jax.vmap(play, in_axes=-1), carry[0])

    actions = jr.uniform(jr.key(1), (CEM.iterations, horizon, 1, samples), minval=-2, maxval=2)
    state = jax.tree.map(jnp.asarray, env.reset_env(jr.key(0), params)[1])
    return jax.jit(score, donate_argnums=1), state, (actions, jnp.zeros((CEM.iterations, samples)))


def scanned(plan, steps, state, carry):
    """Each result nudges the pendulum, so that no step can be hoisted or dropped.

    It is not really played: a sine's cost depends on the angle, which both contenders must share.
    """

    def step(pair, key):
        carry = plan(*pair, key)
        nudge = 1e-9 * (carry[1] if isinstance(carry, tuple) else carry.action).mean()
        return (pair[0].replace(theta=pair[0].theta + nudge), carry), None

    state = jax.tree.map(lambda x: x.astype(x.dtype), state)
    return jax.lax.scan(step, (state, carry), jr.split(jr.key(2), steps))[0][1]


def setup(what, samples=CEM.samples, horizon=CEM.horizon, episode=None):
    step, state, carry = {"planning": planning, "rollouts": rollouts}[what](samples, horizon)
    if episode:
        play = jax.jit(functools.partial(scanned, step, episode))
        return repeating(lambda carry: jax.block_until_ready(play(state, carry)), carry, episode)
    keys = itertools.cycle(list(jr.split(jr.key(2), 256)))
    return repeating(lambda carry: jax.block_until_ready(step(state, carry, next(keys))), carry, 1)


if __name__ == "__main__":
    serve(setup)
