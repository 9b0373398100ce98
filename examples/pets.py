"""PETS on Pendulum: learns an ensemble of models, and plans on it."""

import argparse
from pathlib import Path

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
from matplotlib.figure import Figure

import eqx_rl as rl

rl.use_disk_cache()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--members", type=int, default=2)
parser.add_argument("--steps", type=float, default=2_000, help="environment steps per member")
parser.add_argument("--horizon", type=int, default=20, help="steps of a plan")
parser.add_argument("--episodes", type=int, default=8, help="test episodes per member")
parser.add_argument("--known-reward", action="store_true", help="give the reward, not learn it")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", type=Path, default="pets.png")
args = parser.parse_args()
if min(args.members, args.steps, args.horizon, args.episodes) < 1:
    parser.error("--members, --steps, --horizon and --episodes must be positive")
if not args.plot.parent.is_dir():
    parser.error(f"--plot: there is no folder {args.plot.parent}")


def pendulum_reward(obs, action, next_obs):
    return -(jnp.arctan2(obs[1], obs[0]) ** 2 + 0.1 * obs[2] ** 2 + 0.001 * action[0] ** 2)


@eqx.filter_jit
@eqx.filter_vmap
def make(key):
    return rl.presets.pets(env, reward=reward, horizon=args.horizon, key=key)


rl.use_cpu_cores()
env, reward = rl.GymnaxEnv("Pendulum-v1"), pendulum_reward if args.known_reward else None
train_key, test_key = jr.split(jr.key(args.seed))
runs, history = rl.train(make(jr.split(train_key, args.members)), args.steps, donate=True)
for i, returns in enumerate(rl.evaluate(runs.agent, env, episodes=args.episodes, key=test_key)):
    print(f"member {i}: return {returns.mean():.1f}")

figure = Figure(figsize=(7, 5), layout="constrained")
score, error = figure.subplots(2, sharex=True)
score.plot(history.steps.T, history.episode_return.T)
score.set(title="PETS on Pendulum", ylabel="training return")
error.semilogy(history.steps.T, history.metrics["error"].T)
error.set(xlabel="environment steps", ylabel="models' squared error")
figure.savefig(args.plot, dpi=120)
print(f"Saved {args.plot}")
