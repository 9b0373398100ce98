"""64 brax environments under a linear policy: through `rl.rollout`, or else by hand."""

import brax.envs
import jax
import jax.numpy as jnp
import jax.random as jr
from common.loops import repeating
from common.serving import serve

import eqx_rl as rl

ENVS = 64


def by_hand(env, policy, steps):
    def step(state, _):
        action = policy(state.obs)
        after = env.step(state, action)
        return after, (state.obs, action, after.reward, after.obs, after.done)

    return lambda state, key: jax.lax.scan(step, state, length=steps)[::-1]


def setup(task, steps, max_steps=None):
    raw = brax.envs.get_environment(task, backend="spring")
    weights = 0.05 * jr.normal(jr.key(0), (raw.action_size, raw.observation_size))
    keys = jr.split(jr.key(1), ENVS)

    def policy(obs, key=None):
        return jnp.tanh(weights @ obs)

    if max_steps is None:
        play, start = by_hand(raw, policy, steps), raw.reset
    else:
        env = rl.BraxEnv(task, backend="spring", max_steps=max_steps)

        def play(carry, key):
            return rl.rollout(policy, env, carry, steps=steps, key=key)

        def start(key):
            return rl.Carry(*env.reset(key=key))

    first, play = jax.jit(jax.vmap(start))(keys), jax.jit(jax.vmap(play))

    return repeating(lambda _: jax.block_until_ready(play(first, keys)), None, ENVS * steps)


serve(setup)
