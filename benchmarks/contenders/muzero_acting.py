"""Gumbel search for a batch of CartPole observations: by `MuZero.step`, or by mctx's own batch."""

import jax
import jax.numpy as jnp
import jax.random as jr
import mctx
from common.loops import repeating
from common.serving import serve

import eqx_rl as rl


def ours(agent, obs, key):
    step = jax.vmap(lambda obs, key: agent.step(obs, None, key=key))
    return step(obs, jr.split(key, len(obs)))


def mctx_alone(agent, obs, key):
    model = agent._model(agent.learner.model)

    def recurrent(params, key, actions, latents):
        latents, step = jax.vmap(lambda z, a: model.step(z, a, key=key))(latents, actions)
        logits, values = jax.vmap(model.predict)(latents)
        discount = jnp.full_like(values, agent.gamma)
        output = mctx.RecurrentFnOutput(
            reward=step.reward, discount=discount, prior_logits=logits, value=values
        )
        return output, latents

    latents = jax.vmap(model.encode)(obs)
    logits, values = jax.vmap(model.predict)(latents)
    root = mctx.RootFnOutput(prior_logits=logits, value=values, embedding=latents)
    found = mctx.gumbel_muzero_policy(None, key, root, recurrent, agent.search.num_simulations)
    return found.action, found.action_weights, found.search_tree.summary().value


def setup(envs, simulations, bare):
    env, act = rl.GymnaxEnv("CartPole-v1"), mctx_alone if bare else ours
    run = rl.presets.muzero(env, num_simulations=simulations, normalize=False, key=jr.key(0))
    steps = max(2**14 // (envs * simulations), 1)
    obs = jr.normal(jr.key(1), (steps, envs, 4))

    @jax.jit
    def play(agent, obs):
        return jax.lax.map(lambda x: act(agent, *x), (obs, jr.split(jr.key(2), steps)))

    return repeating(lambda _: jax.block_until_ready(play(run.agent, obs)), None, steps * envs)


serve(setup)
