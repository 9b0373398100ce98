"""Trains a network by differentiating through brax's physics, under `scan`, `vmap` and `grad`.

Plots the returns, and writes a page on which to watch the result. It needs the extra `brax`.
"""

import argparse
from pathlib import Path

import equinox as eqx
import jax
import jax.random as jr
from matplotlib.figure import Figure
from tqdm import tqdm

import eqx_rl as rl

rl.use_disk_cache()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="reacher")
parser.add_argument("--backend", default="spring")
parser.add_argument("--horizon", type=int, default=50)
parser.add_argument("--num-envs", type=int, default=16)
parser.add_argument("--updates", type=int, default=300)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", type=Path, default="brax_gradients.png")
parser.add_argument("--render", type=Path, default="brax_gradients.html")
parser.add_argument("--no-render", action="store_true", help="write no page")
args = parser.parse_args()
if min(args.horizon, args.num_envs, args.updates) < 1:
    parser.error("--horizon, --num-envs and --updates must be positive")
for path in (args.plot, args.render):
    if not path.parent.is_dir():
        parser.error(f"there is no folder {path.parent}")
try:
    env = rl.BraxEnv(args.env, backend=args.backend, max_steps=args.horizon)
except (ImportError, ValueError) as error:
    parser.error(str(error))


def loss(net, key):
    def play(key):
        transitions, _ = rl.rollout(net, env, steps=args.horizon, key=key)
        return transitions.reward.sum()

    mean_return = jax.vmap(play)(jr.split(key, args.num_envs)).mean()
    return -mean_return, mean_return


@eqx.filter_jit
def update(learner, key):
    return learner.step(loss, key)


net_key, train_key, test_key = jr.split(jr.key(args.seed), 3)
net = rl.DeterministicActor(env.observation_space, env.action_space, hidden=(64, 64), key=net_key)
learner, returns = rl.Learner(net, learning_rate=3e-3, max_grad_norm=1.0), []
for key in (bar := tqdm(jr.split(train_key, args.updates))):
    learner, mean_return = update(learner, key)
    returns.append(float(mean_return))
    bar.set_postfix_str(f"return {returns[-1]:.2f}", refresh=False)
print(f"first return {returns[0]:.2f}, last return {returns[-1]:.2f}")

figure = Figure(figsize=(7, 4), layout="constrained")
axes = figure.subplots()
axes.plot(returns)
axes.set(title=args.env, xlabel="gradient steps", ylabel=f"return of {args.horizon} steps")
figure.savefig(args.plot, dpi=120)
print(f"Saved {args.plot}")
if not args.no_render:
    rl.render(learner.model, env, args.render, key=test_key, max_steps=args.horizon)
    print(f"Saved {args.render}")
