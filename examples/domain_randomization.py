"""Trains PPO on one CartPole and on poles of many lengths, and tests both on longer poles."""

import argparse
import dataclasses
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from matplotlib.figure import Figure

import eqx_rl as rl

rl.use_disk_cache()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--members", type=int, default=8)
parser.add_argument("--steps", type=float, default=200_000, help="environment steps per member")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", type=Path, default="domain_randomization.png")
args = parser.parse_args()
if args.members < 1 or args.steps < 1 or not args.plot.parent.is_dir():
    parser.error("--members and --steps must be positive, and --plot in a folder that exists")


class Success(rl.AbstractWrapper):
    """Reports whether the pole is still up, which at an episode's end means success."""

    def step(self, state, action, *, key):
        state, step = self.env.step(state, action, key=key)
        return state, dataclasses.replace(step, info={"success": ~step.terminated})


class Poles(eqx.Module):
    """Draws a pole's length. As arrays, the ranges share one compilation."""

    shortest: jax.Array = eqx.field(converter=jnp.float32)
    longest: jax.Array = eqx.field(converter=jnp.float32)

    def __call__(self, env, key):
        length = jr.uniform(key, minval=self.shortest, maxval=self.longest)
        return eqx.tree_at(lambda env: env.params["length"], env, length)


def cartpoles(shortest, longest):
    return rl.Randomized(Success(rl.GymnaxEnv("CartPole-v1")), Poles(shortest, longest))


def scorer(env):
    return lambda runs: rl.evaluate(runs.agent, env, episodes=32, key=test_key, info=True)


rl.use_cpu_cores()
train_key, test_key = jr.split(jr.key(args.seed))
make = eqx.filter_jit(
    eqx.filter_vmap(lambda env, key: rl.presets.ppo(env, key=key), in_axes=(None, 0))
)
unseen, histories = cartpoles(2.0, 3.0), {}
for name, env in {"one pole": cartpoles(0.5, 0.5), "randomised": cartpoles(0.25, 1.75)}.items():
    runs = make(env, jr.split(train_key, args.members))
    evaluations = {"training": scorer(env), "unseen": scorer(unseen)}
    _, histories[name] = rl.train(runs, args.steps, records=20, evaluate=evaluations, donate=True)
    for column, success in histories[name].evaluation_info.items():
        print(f"{name}: {column} {success[:, -1].mean():.2f}, by member {success[:, -1].round(2)}")

figure = Figure(figsize=(9, 4), layout="constrained")
for axes, physics in zip(figure.subplots(1, 2, sharey=True), ["training", "unseen"]):
    rl.plot_curves(histories, value=f"{physics}.success", axes=axes)
    axes.set(title=f"On {physics} physics", ylabel="share of episodes in which the pole stays up")
    axes.locator_params("x", nbins=5)
figure.savefig(args.plot, dpi=120)
print(f"Saved {args.plot}")
