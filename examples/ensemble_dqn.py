"""Trains a population of Double DQN agents, with prioritized replay and multi-step returns.

Prints each member's return and that of the ensemble acting by vote, and plots the curves.
"""

import argparse
from pathlib import Path

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
from matplotlib.figure import Figure

import eqx_rl as rl

rl.use_disk_cache()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="CartPole-v1", help="a gymnax task with discrete actions")
parser.add_argument("--members", type=int, default=16)
parser.add_argument("--steps", type=float, default=100_000, help="environment steps per member")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument(
    "--sweep",
    type=float,
    nargs=2,
    default=(1e-3, 1e-3),
    metavar=("LOW", "HIGH"),
    help="spread the members' learning rates over this range, evenly in the logarithm",
)
parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="save the training here")
parser.add_argument(
    "--checkpoint-every", type=float, default=20_000, metavar="STEPS", help="steps per member"
)
parser.add_argument("--resume", action="store_true", help="go on from the newest checkpoint")
parser.add_argument("--plot", type=Path, default="ensemble_dqn.png")
args = parser.parse_args()
if min(args.members, args.steps, args.checkpoint_every) < 1 or min(args.sweep) <= 0:
    parser.error("--members, --steps, --checkpoint-every and --sweep must be positive")
if not args.plot.parent.is_dir():
    parser.error(f"--plot: there is no folder {args.plot.parent}")
every = int(args.checkpoint_every)
checkpoints = args.checkpoints and rl.Checkpoints(args.checkpoints, every_steps=every)
latest = checkpoints and checkpoints.latest()
if args.resume and not latest:
    parser.error("--resume needs --checkpoints, with a folder that holds some")
if latest and not args.resume:
    parser.error(f"there is already {latest}: pass --resume, or name another folder")

rl.use_cpu_cores()
train_key, test_key = jr.split(jr.key(args.seed))
rates = jnp.geomspace(*args.sweep, args.members)


@eqx.filter_jit
@eqx.filter_vmap
def make(key, learning_rate):
    net_key, run_key = jr.split(key)
    spaces = env.observation_space, env.action_space
    q_network = rl.QNetwork(*spaces, hidden=(64, 64), dueling=True, key=net_key)
    agent = rl.DQN(q_network, learning_rate=learning_rate)
    agent = rl.Normalized(rl.ScaledRewards(agent, by="largest"), env.observation_space)
    buffer = rl.PrioritizedReplayBuffer(rl.example_transition(env), 100_000, num_envs=8)
    return rl.OffPolicyRun(agent, env, buffer, batch_size=64, warmup_steps=1_000, key=run_key)


def vote(obs, key):
    actions = eqx.filter_vmap(lambda agent: agent.act(obs, key=key, explore=False))(runs.agent)
    return jnp.bincount(actions, length=env.action_space.n).argmax()


try:
    env = rl.GymnaxEnv(args.env)
    runs = make(jr.split(train_key, args.members), rates)
    runs, history = rl.train(runs, args.steps, donate=True, checkpoints=checkpoints)
except (MemoryError, OSError, TypeError, ValueError) as error:
    parser.error(str(error))

returns = rl.evaluate(runs.agent, env, episodes=32, key=test_key).mean(1)
print("member  learning rate   return")
for i, (rate, score) in enumerate(zip(rates, returns)):
    print(f"{i:6}  {rate:13.2e}  {score:7.1f}")
print(f"{'mean of members':21}  {returns.mean():7.1f}")
print(f"{'ensemble, by vote':21}  {rl.evaluate(vote, env, episodes=32, key=test_key).mean():7.1f}")

figure = Figure(figsize=(7, 4), layout="constrained")
axes = figure.subplots()
axes.plot(history.steps.T, history.episode_return.T, color="C0", alpha=0.25, linewidth=1)
axes.plot(history.steps[0], history.episode_return.mean(0), color="black", label="mean of members")
axes.set(title=args.env, xlabel="environment steps per member", ylabel="training return")
axes.legend()
figure.savefig(args.plot, dpi=120)
print(f"Saved {args.plot}")
