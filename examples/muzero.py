"""Trains MuZero online, with acting, search, replay and learning all in one compiled loop.

Prints each member's return with and without its search, and plots the curves. It needs the extra
`mctx`.
"""

import argparse
from pathlib import Path

import equinox as eqx
import jax.random as jr
from matplotlib.figure import Figure

import eqx_rl as rl

rl.use_disk_cache()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", help="by default CartPole-v1, or with --brax inverted_pendulum")
parser.add_argument("--brax", action="store_true", help="--env is a brax task")
parser.add_argument("--backend", default="generalized", help="of brax")
parser.add_argument("--members", type=int, default=2)
parser.add_argument("--steps", type=float, default=60_000, help="environment steps per member")
parser.add_argument("--simulations", type=int, default=8)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", type=Path, default="muzero.png")
args = parser.parse_args()
if args.members < 1 or args.steps < 1:
    parser.error("--members and --steps must be positive")
if not args.plot.parent.is_dir():
    parser.error(f"--plot: there is no folder {args.plot.parent}")

rl.use_cpu_cores()
train_key, test_key = jr.split(jr.key(args.seed))
name = args.env or ("inverted_pendulum" if args.brax else "CartPole-v1")


@eqx.filter_jit
@eqx.filter_vmap
def make(key):
    return rl.presets.muzero(env, num_simulations=args.simulations, key=key)


@eqx.filter_jit
@eqx.filter_vmap
def without_search(normalized):
    def policy(obs, key):
        return normalized.agent.prior_action(normalized.normalize(obs))

    return rl.evaluate(policy, env, episodes=16, key=test_key)


try:
    env = rl.BraxEnv(name, backend=args.backend) if args.brax else rl.GymnaxEnv(name)
    runs, history = rl.train(make(jr.split(train_key, args.members)), args.steps, donate=True)
except (ImportError, TypeError, ValueError) as error:
    parser.error(str(error))

returns = rl.evaluate(runs.agent, env, episodes=16, key=test_key)
for i, (searched, prior) in enumerate(zip(returns.mean(1), without_search(runs.agent).mean(1))):
    print(f"member {i}: return {searched:.1f}, and {prior:.1f} without search")

figure = Figure(figsize=(7, 4), layout="constrained")
axes = figure.subplots()
axes.plot(history.steps.T, history.episode_return.T, color="C0", alpha=0.6)
axes.set(title=name, xlabel="environment steps per member", ylabel="training return")
figure.savefig(args.plot, dpi=120)
print(f"Saved {args.plot}")
