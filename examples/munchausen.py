"""Changing one term of a loss: Munchausen DQN (Vieillard et al., 2020) is DQN with another target.

It keeps all else that `rl.presets.dqn` can do, such as memory, masks, teams and resuming.
"""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr

import eqx_rl as rl


def munchausen(sample, temperature=0.03, alpha=0.9):
    """Adds the log-policy to the reward, and bootstraps from a soft maximum."""
    log_policy = jax.nn.log_softmax(sample.target_values / temperature, where=sample.legal)
    bonus = alpha * jnp.maximum(temperature * log_policy[sample.action], -1)
    next_logits = sample.next_target_values / temperature
    next_value = temperature * jax.nn.logsumexp(next_logits, where=sample.next_legal)
    return sample.reward + bonus + sample.discount * next_value


def make_run(env, key, **settings):
    return rl.presets.dqn(env, td_target=munchausen, **settings, key=key)


if __name__ == "__main__":
    rl.use_disk_cache()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=4)
    parser.add_argument("--steps", type=float, default=50_000, help="environment steps per member")
    parser.add_argument("--gymnasium", action="store_true", help="use Gymnasium's CartPole")
    args = parser.parse_args()

    rl.use_cpu_cores()
    if args.gymnasium:
        env = rl.GymnasiumEnv("CartPole-v1", num_envs=8)
    else:
        env = rl.GymnaxEnv("CartPole-v1")
    make_runs = eqx.filter_jit(eqx.filter_vmap(lambda key: make_run(env, key)))
    runs, _ = rl.train(make_runs(jr.split(jr.key(0), args.members)), args.steps, donate=True)
    for i, score in enumerate(rl.evaluate(runs.agent, env, episodes=8, key=jr.key(1)).mean(1)):
        print(f"member {i}: return {score:.1f}")
