"""SAC on a Gymnasium environment, with that extra. MuJoCo tasks need `gymnasium[mujoco]`."""

import argparse
from pathlib import Path

import gymnasium
import jax.random as jr
from matplotlib.figure import Figure

import eqx_rl as rl

rl.use_disk_cache()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="Pendulum-v1", help="a task with continuous actions")
parser.add_argument("--envs", type=int, default=1, help="how many copies to step together")
parser.add_argument("--steps", type=float, default=10_000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", type=Path, default="gymnasium_sac.png")
args = parser.parse_args()
if args.steps < 1 or not args.plot.parent.is_dir():
    parser.error("--steps must be positive, and --plot in a folder that exists")

train_key, test_key = jr.split(jr.key(args.seed))
try:
    env = rl.GymnasiumEnv(args.env, num_envs=args.envs)
    run = rl.presets.sac(env, updates_per_step=args.envs, key=train_key)
except (gymnasium.error.Error, TypeError, ValueError) as error:
    parser.error(str(error))

run, history = rl.train(run, args.steps, donate=True)
returns = rl.evaluate(run.agent, env, episodes=20, key=test_key)
print(f"After {run.steps:,} steps: return {returns.mean():.1f}, deviation {returns.std():.1f}")
env.close()

figure = Figure(figsize=(7, 4), layout="constrained")
axes = figure.subplots()
axes.plot(history.steps, history.episode_return)
axes.set(title=args.env, xlabel="environment steps", ylabel="training return")
figure.savefig(args.plot, dpi=120)
print(f"Saved {args.plot}")
