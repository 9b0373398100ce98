"""The CEM workload: a plan, or its rollouts alone in plain JAX, as one call from Python."""

import gymnax
import jax
import jax.numpy as jnp
import jax.random as jr
from harness import serve

import eqx_rl as rl

ITERATIONS = 5


def planning(samples, horizon):
    env = rl.GymnaxEnv("Pendulum-v1")
    cem = rl.CEM(
        env.action_space, horizon=horizon, num_samples=samples, num_elites=samples * 50 // 512
    )

    @jax.jit
    def control(state, plan, key):
        plan, _ = cem.optimize(rl.model_score(env, state), plan, key=key)
        return plan.shift()

    return control, env.reset(key=jr.key(0))[0], cem.init()


def rollouts(samples, horizon):
    env, params = gymnax.make("Pendulum-v1")

    @jax.jit
    def score(state, carry, key):
        def step(carry, action):
            _, state, reward, *_ = env.step_env(key, carry[0], action, params)
            return (state, carry[1] + reward), None

        def play(actions):
            return jax.lax.scan(step, (state, jnp.zeros(())), actions)[0][1]

        return carry[0], jax.lax.map(jax.vmap(play, in_axes=-1), carry[0])

    actions = jr.uniform(jr.key(1), (ITERATIONS, horizon, 1, samples), minval=-2, maxval=2)
    state = jax.tree.map(jnp.asarray, env.reset_env(jr.key(0), params)[1])
    return jax.jit(score, donate_argnums=1), state, (actions, jnp.zeros((ITERATIONS, samples)))


def setup(what, plans, samples=512, horizon=30):
    step, state, carry = {"planning": planning, "rollouts": rollouts}[what](samples, horizon)
    keys = list(jr.split(jr.key(2), plans))

    def work():
        nonlocal carry
        for key in keys:
            carry = jax.block_until_ready(step(state, carry, key))
        return plans

    return work


if __name__ == "__main__":
    serve(setup)
