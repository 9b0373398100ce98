"""Trains a policy with an evolution strategy (Salimans et al., 2017), and no backward pass.

Each generation is one population of perturbed policies, which `rl.evaluate` plays on all devices.
"""

import argparse
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jax.flatten_util import ravel_pytree

import eqx_rl as rl


class Greedy(rl.AbstractPolicy):
    """Takes the action that a network scores highest. With more axes, it is a population."""

    weights: jax.Array  # [*members, size]
    to_network: Callable = eqx.field(static=True)

    @property
    def population_shape(self):
        return self.weights.shape[:-1]

    def step(self, obs, memory, *, key, explore=True):
        return self.to_network(self.weights)(obs).argmax(), None, None


def first_policy(env, key):
    network = rl.QNetwork(env.observation_space, env.action_space, hidden=(32,), key=key)
    arrays, rest = eqx.partition(network, eqx.is_inexact_array)
    weights, unravel = ravel_pytree(arrays)
    return Greedy(weights, lambda weights: eqx.combine(unravel(weights), rest))


@eqx.filter_jit
def ascend(learner, noise, scores, std):
    # Ranks make the step independent of the scale of the rewards. Ties share theirs.
    ranks = jnp.sign(scores[:, None] - scores).mean(1) / 2
    return learner.apply(-ranks @ noise / (len(noise) * std))


if __name__ == "__main__":
    rl.use_disk_cache()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="Acrobot-v1", help="a gymnax task with discrete actions")
    parser.add_argument("--pairs", type=int, default=128, help="of opposite perturbations")
    parser.add_argument("--generations", type=int, default=100)
    parser.add_argument("--std", type=float, default=0.1, help="of the perturbations")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.pairs, args.generations, args.std) <= 0:
        parser.error("--pairs, --generations and --std must be positive")

    rl.use_cpu_cores()
    policy_key, train_key, test_key = jr.split(jr.key(args.seed), 3)
    try:
        env = rl.GymnaxEnv(args.env)
        policy = first_policy(env, policy_key)
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    learner = rl.Learner(policy.weights, learning_rate=0.03)
    for i, key in enumerate(jr.split(train_key, args.generations)):
        noise_key, episode_key = jr.split(key)
        half = jr.normal(noise_key, (args.pairs, policy.weights.size))
        noise = jnp.concatenate([half, -half])
        population = Greedy(learner.model + args.std * noise, policy.to_network)
        # All members play the same episodes, so their scores differ only by their weights.
        scores = rl.evaluate(population, env, episodes=4, key=episode_key).mean(1)
        learner = ascend(learner, noise, scores, args.std)
        if i % 10 == 0:
            print(f"generation {i:3}: mean score {scores.mean():.1f}")

    returns = rl.evaluate(Greedy(learner.model, policy.to_network), env, episodes=512, key=test_key)
    print(f"The mean policy: return {returns.mean():.1f}")
