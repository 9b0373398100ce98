"""Trains a population of PPO agents on a gymnax task or, with that extra, a brax one."""

import argparse
from pathlib import Path

import equinox as eqx
import jax.random as jr
from matplotlib.figure import Figure

import eqx_rl as rl

rl.use_disk_cache()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="CartPole-v1")
parser.add_argument("--brax", action="store_true", help="--env is a brax task, such as ant")
parser.add_argument("--backend", default="generalized", help="of brax")
parser.add_argument("--members", type=int, default=8)
parser.add_argument("--steps", type=float, default=200_000, help="environment steps per member")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", type=Path, default="ppo.png")
parser.add_argument("--render", type=Path, help="draw the best member: .gif, or .html for brax")
args = parser.parse_args()
if args.members < 1 or args.steps < 1:
    parser.error("--members and --steps must be positive")
for path in filter(None, [args.plot, args.render]):
    if not path.parent.is_dir():
        parser.error(f"there is no folder {path.parent}")

rl.use_cpu_cores()
train_key, test_key = jr.split(jr.key(args.seed))
try:
    env = rl.BraxEnv(args.env, backend=args.backend) if args.brax else rl.GymnaxEnv(args.env)
    make = eqx.filter_jit(eqx.filter_vmap(lambda key: rl.presets.ppo(env, key=key)))
    runs, history = rl.train(make(jr.split(train_key, args.members)), args.steps, donate=True)
except (ImportError, TypeError, ValueError) as error:
    parser.error(str(error))

returns = rl.evaluate(runs.agent, env, episodes=16, key=test_key).mean(1)
for i, score in enumerate(returns):
    print(f"member {i}: return {score:.1f}")

figure = Figure(figsize=(7, 4), layout="constrained")
axes = figure.subplots()
axes.plot(history.steps.T, history.episode_return.T, color="C0", alpha=0.5, linewidth=1)
axes.set(title=args.env, xlabel="environment steps per member", ylabel="training return")
figure.savefig(args.plot, dpi=120)
print(f"Saved {args.plot}")
if args.render:
    rl.render(rl.member(runs.agent, returns.argmax()), env, args.render, key=test_key)
    print(f"Saved {args.render}")
