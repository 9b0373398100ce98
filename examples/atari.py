"""PPO on an Atari game, in ale-py's vector environment. It needs the extra `atari`.

Most games take millions of steps, and so a GPU.
"""

import argparse
import dataclasses
from pathlib import Path

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import jax.random as jr

import eqx_rl as rl

rl.use_disk_cache()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--game", default="Breakout")
parser.add_argument("--envs", type=int, default=8, help="how many copies to step together")
parser.add_argument("--horizon", type=int, default=128, help="steps of each in one update")
parser.add_argument("--steps", type=float, default=10_000_000, help="of four frames each")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--checkpoints", type=Path, help="a folder to save in, and to resume from")
parser.add_argument("--plot", type=Path, default="atari.png")
args = parser.parse_args()
if min(args.steps, args.envs, args.horizon) < 1 or not args.plot.parent.is_dir():
    parser.error("--steps, --envs and --horizon must be positive, and --plot in a folder")


class ClippedRewards(rl.AbstractAgentWrapper):
    """The agent learns from the signs of the rewards, while the history keeps the game's score."""

    def transform(self, transitions):
        return dataclasses.replace(transitions, reward=jnp.sign(transitions.reward))


encoder_key, body_key, actor_key, critic_key, run_key = jr.split(jr.key(args.seed), 5)
try:
    env = rl.GymnasiumEnv(f"ALE/{args.game}-v5", num_envs=args.envs, vectorization="ale")
    seen, actions = env.observation_space, env.action_space
    # Given the same encoder and body, the actor and the critic share them.
    encoder = rl.Encoder(seen, key=encoder_key)
    body = eqx.nn.MLP(encoder.size, 512, 512, 0, final_activation=jax.nn.relu, key=body_key)
    actor = rl.CategoricalActor(seen, actions, encoder=encoder, body=body, key=actor_key)
    critic = rl.ValueNetwork(seen, encoder=encoder, body=body, key=critic_key)
    updates = max(int(args.steps) // (args.envs * args.horizon), 1)
    agent = rl.PPO(actor, critic, learning_rate=rl.LinearSchedule(2.5e-4, 0.0, updates), clip=0.1)
    run = rl.OnPolicyRun(
        ClippedRewards(agent), env, num_envs=args.envs, horizon=args.horizon, key=run_key
    )
except (gymnasium.error.Error, ImportError, ValueError) as error:
    parser.error(str(error))

checkpoints = args.checkpoints and rl.Checkpoints(args.checkpoints)
run, history = rl.train(run, args.steps, checkpoints=checkpoints, donate=True)
env.close()
print(f"After {run.steps:,} steps: training return {history.episode_return[-1]:.1f}")
rl.plot_curves({args.game: history}).savefig(args.plot, dpi=120)
print(f"Saved {args.plot}")
