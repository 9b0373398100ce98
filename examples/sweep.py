"""Sweeps DQN's learning rate and target period over several seeds, as one compiled population.

Prints each setting's interquartile mean with its interval, plots them, and writes every record.
"""

import argparse
import functools
from pathlib import Path

import jax.random as jr
import numpy as np
from matplotlib.figure import Figure

import eqx_rl as rl

rl.use_disk_cache()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="CartPole-v1", help="a gymnax task with discrete actions")
parser.add_argument("--rates", type=float, nargs="+", default=[1e-4, 1e-3, 1e-2])
parser.add_argument("--periods", type=int, nargs="+", default=[20, 200], help="of the target")
parser.add_argument(
    "--draws", type=int, help="not the grid, but this many random settings within its range"
)
parser.add_argument("--seeds", type=int, default=5, help="members for each setting")
parser.add_argument("--steps", type=float, default=40_000, help="environment steps per member")
parser.add_argument("--capacity", type=int, default=40_000, help="of each member's buffer")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="save here, and resume")
parser.add_argument("--plot", type=Path, default="sweep.png", help="the CSV file goes beside it")
args = parser.parse_args()
if min(args.seeds, args.steps, *args.periods) < 1 or min(args.rates) <= 0:
    parser.error("--rates, --periods, --seeds and --steps must be positive")
if not args.plot.parent.is_dir():
    parser.error(f"--plot: there is no folder {args.plot.parent}")

rl.use_cpu_cores()
draw_key, train_key, test_key, interval_key = jr.split(jr.key(args.seed), 4)
try:
    env = rl.GymnaxEnv(args.env)
    if args.draws is None:
        settings = rl.grid(learning_rate=args.rates, target_period=args.periods)
    else:
        rates = {"learning_rate": (min(args.rates), max(args.rates))}
        periods = {"target_period": args.periods}
        settings = rl.random_draw(args.draws, log_uniform=rates, choice=periods, key=draw_key)
    agents, history = rl.sweep(
        functools.partial(rl.presets.dqn, env, capacity=args.capacity),
        settings,
        args.steps,
        seeds=args.seeds,
        key=train_key,
        records=20,
        evaluate=lambda runs: rl.evaluate(runs.agent, env, episodes=32, key=test_key),
        checkpoints=args.checkpoints and rl.Checkpoints(args.checkpoints, every_seconds=10),
    )
except (MemoryError, OSError, TypeError, ValueError) as error:
    parser.error(str(error))

scores = history.evaluation[..., -1]  # [settings, seeds]
means = rl.interquartile_mean(scores, 1)
low, high = rl.bootstrap_interval(scores, 1, key=interval_key)
print("learning rate  target period   return  95% interval")
for i in np.argsort(-means):
    rate, period = settings["learning_rate"][i], settings["target_period"][i]
    print(f"{rate:13.2e}  {period:13}  {means[i]:7.1f}  {low[i]:.1f} to {high[i]:.1f}")

figure = Figure(figsize=(12, 4.5), layout="constrained")
left, right = figure.subplots(1, 2, sharey=True)
rl.plot_curves(history, axes=left)
rl.plot_sweep(history, "learning_rate", axes=right)
figure.suptitle(args.env)
figure.savefig(args.plot, dpi=120)
rl.CSVLogger(args.plot.with_suffix(".csv"))(agents, history)
print(f"Saved {args.plot} and {args.plot.with_suffix('.csv')}")
