"""Learns a learning rate and a discount, by the gradient of the final return through training.

The agent is APG, on a puck that is pushed to the origin. Everything from its first weights to its
last score is differentiable, so one backward pass says how both settings should change.
"""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr

import eqx_rl as rl

EPISODE = 40


class Puck(rl.AbstractEnv):
    """A position and a velocity in the plane. Distance and effort both cost."""

    observation_space = property(lambda self: rl.Box(-jnp.inf, jnp.inf, (4,)))
    action_space = property(lambda self: rl.Box(-1, 1, (2,)))

    def reset(self, *, key):
        state = jr.uniform(key, (4,), minval=-1, maxval=1)
        return state, state

    def step(self, state, action, *, key):
        velocity = state[2:] + 0.2 * action
        position = state[:2] + 0.1 * velocity
        state = jnp.concatenate([position, velocity])
        cost = (position**2).sum() + 0.05 * (action**2).sum()
        return state, rl.Step(state, -cost, False, False)


def settings_of(unbounded):
    """Both are learned on a scale on which any step is allowed."""
    return {"learning_rate": jnp.exp(unbounded[0]), "gamma": jax.nn.sigmoid(unbounded[1])}


def return_after_training(unbounded, updates, key):
    run_key, test_key = jr.split(key)
    env = rl.TimeLimit(Puck(), EPISODE)
    run = rl.presets.apg(env, hidden=(16,), horizon=EPISODE, **settings_of(unbounded), key=run_key)
    # With `checkpoint`, the backward pass keeps one run for each update, and nothing of its inside.
    step = eqx.filter_checkpoint(lambda run, _: (run.step()[0], None))
    run, _ = rl.scan(step, run, updates, key=key)

    def episode(key):
        # `rl.evaluate` loops for as long as an episode lasts, which has no reverse-mode gradient.
        steps, _ = rl.rollout(run.agent, env, steps=EPISODE, explore=False, key=key)
        return steps.reward.sum()

    return jax.vmap(episode)(jr.split(test_key, 32)).mean()


@eqx.filter_jit
def improve(learner, updates, keys):
    def loss(unbounded):
        returns = jax.vmap(lambda key: return_after_training(unbounded, updates, key))(keys)
        # The logarithm keeps the gradients of poor settings from drowning those of good ones.
        return jnp.log(-returns).mean(), returns.mean()

    return learner.step(loss)


if __name__ == "__main__":
    rl.use_disk_cache()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60, help="steps of the two settings")
    parser.add_argument("--updates", type=int, default=20, help="in each training run")
    parser.add_argument("--members", type=int, default=8, help="runs that a gradient averages")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.rounds, args.updates, args.members) < 1:
        parser.error("--rounds, --updates and --members must be positive")

    start = jnp.array([jnp.log(1e-3), 0.0])  # A rate of 0.001, and a discount of 0.5.
    learner = rl.Learner(start, learning_rate=0.15, max_grad_norm=1.0)
    for i, key in enumerate(jr.split(jr.key(args.seed), args.rounds)):
        settings = settings_of(learner.model)
        learner, score = improve(learner, args.updates, jr.split(key, args.members))
        if i % 10 == 0 or i == args.rounds - 1:
            rate, gamma = settings["learning_rate"], settings["gamma"]
            print(f"round {i:3}: rate {rate:.4f}, discount {gamma:.3f}, return {score:.2f}")
