"""Trains DQN agents from learning rates that are all too low, with PBT and without.

Prints the best member of each population, and plots the returns and the winner's learning rates.
"""

import argparse
from pathlib import Path

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from matplotlib.figure import Figure

import eqx_rl as rl

rl.use_disk_cache()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="Catch-bsuite", help="a gymnax task with discrete actions")
parser.add_argument("--members", type=int, default=8)
parser.add_argument("--steps", type=float, default=40_000, help="environment steps per member")
parser.add_argument("--every", type=float, default=2_000, help="steps between rounds of PBT")
parser.add_argument("--capacity", type=int, default=20_000, help="of each member's buffer")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", type=Path, default="pbt.png")
args = parser.parse_args()
if args.members < 2 or min(args.steps, args.every) < 1:
    parser.error("--members must be at least 2, and --steps and --every positive")
if not args.plot.parent.is_dir():
    parser.error(f"--plot: there is no folder {args.plot.parent}")

RATE = "agent.learning_rate"
rl.use_cpu_cores()
train_key, pbt_key, choice_key, test_key = jr.split(jr.key(args.seed), 4)


@eqx.filter_jit
@eqx.filter_vmap
def make(key, learning_rate):
    return rl.presets.dqn(env, learning_rate=learning_rate, capacity=args.capacity, key=key)


def score(runs, key=choice_key):
    return rl.evaluate(runs.agent, env, episodes=32, key=key)


try:
    env = rl.GymnaxEnv(args.env)
    start = make(jr.split(train_key, args.members), jnp.geomspace(1e-6, 1e-5, args.members))
    pbt = rl.PBT({RATE: (1e-6, 1e-2)}, every_steps=args.every, score=score, key=pbt_key)
except (MemoryError, TypeError, ValueError) as error:
    parser.error(str(error))

histories = {}
for name, method in {"fixed": None, "PBT": pbt}.items():
    runs, histories[name] = rl.train(start, args.steps, records=20, evaluate=score, pbt=method)
    best = histories[name].evaluation[:, -1].argmax()  # Scored again, on episodes it has not met.
    rate, returns = runs.agent.learning_rate[best], score(runs, test_key)[best]
    print(f"{name}: member {best} is best, with return {returns.mean():.2f} at rate {rate:.1e}")

history = histories["PBT"]
steps, rates = history.steps[0], history.settings[RATE]
inherited = np.take_along_axis(rates, history.lineage, 0)[best]
figure = Figure(figsize=(11, 4), layout="constrained")
left, right = figure.subplots(1, 2)
rl.plot_curves(histories, axes=left)
right.plot(steps, rates.T, ".", color="0.7")
right.step(steps, inherited, color="C1", label="the best member's ancestors")
right.set(xlabel="environment steps per member", ylabel="learning rate under PBT", yscale="log")
right.legend()
figure.suptitle(args.env)
figure.savefig(args.plot, dpi=120)
print(f"Saved {args.plot}")
