"""SAC with 20 critic updates for each actor update, dict observations and prioritized replay.

The loop is written out, so that the compiled step shows: it collects a transition, then samples,
updates and refreshes priorities twenty times over, all in place.
"""

import argparse
from pathlib import Path

import equinox as eqx
import jax.random as jr
from matplotlib.figure import Figure
from tqdm.auto import trange

import eqx_rl as rl

rl.use_disk_cache()

UPDATES, WARMUP = 20, 200

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=float, default=3_000, help="environment steps")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", type=Path, default="sac_prioritized.png")
args = parser.parse_args()
if args.steps < 1 or not args.plot.parent.is_dir():
    parser.error("--steps must be positive, and --plot in a folder that exists")
steps = int(args.steps)


class Pendulum(rl.AbstractEnv):
    """gymnax's pendulum, observed as a dict."""

    env: rl.GymnaxEnv

    @property
    def observation_space(self):
        return {"tip": rl.Box(-1, 1, (2,)), "speed": rl.Box(-8, 8)}

    @property
    def action_space(self):
        return self.env.action_space

    def reset(self, *, key):
        state, obs = self.env.reset(key=key)
        return state, {"tip": obs[:2], "speed": obs[2]}

    def step(self, state, action, *, key):
        state, step = self.env.step(state, action, key=key)
        obs = {"tip": step.obs[:2], "speed": step.obs[2]}
        return state, rl.Step(obs, step.reward, step.terminated, step.truncated)


@eqx.filter_jit(donate="all")
def learn(agent, buffer, carry, key):
    def once(state, key):
        (agent, buffer), (sample_key, update_key) = state, jr.split(key)
        batch = buffer.sample(256, key=sample_key, window=agent.window)
        agent, info = agent.update(batch, key=update_key)
        return (agent, buffer.update_priorities(batch.ids, info.priorities)), None

    key, act_key, learn_key = jr.split(key, 3)
    transitions, carry = rl.rollout(agent, env, carry, steps=1, key=act_key)
    (agent, buffer), _ = rl.scan(once, (agent, buffer.extend(transitions)), UPDATES, key=learn_key)
    return agent, buffer, carry, key


@eqx.filter_jit
def start(key):
    actor_key, critic_key, warmup_key = jr.split(key, 3)
    spaces = env.observation_space, env.action_space
    actor = rl.GaussianActor(*spaces, hidden=(64, 64), key=actor_key)
    critics = rl.CriticEnsemble(*spaces, hidden=(64, 64), layer_norm=True, key=critic_key)
    agent = rl.SAC(actor, critics, learning_rate=2e-3, actor_period=UPDATES)
    beta = rl.LinearSchedule(0.4, 1, UPDATES * steps)
    buffer = rl.PrioritizedReplayBuffer(rl.example_transition(env), WARMUP + steps, beta=beta)
    transitions, carry = rl.rollout(agent, env, steps=WARMUP, key=warmup_key)
    return agent, buffer.extend(transitions), carry


env = Pendulum(rl.GymnaxEnv("Pendulum-v1"))
key, start_key, test_key = jr.split(jr.key(args.seed), 3)
agent, buffer, carry = start(start_key)

curve = {}
for step in (bar := trange(1, steps + 1, unit=" steps")):
    agent, buffer, carry, key = learn(agent, buffer, carry, key)
    if step % 200 == 0 or step == steps:
        curve[step] = rl.evaluate(agent, env, episodes=32, key=test_key).mean()
        bar.set_postfix_str(f"return {curve[step]:.0f}")
print(f"After {steps:,} steps: return {curve[steps]:.1f}")

figure = Figure(figsize=(7, 4), layout="constrained")
axes = figure.subplots()
axes.plot(list(curve), list(curve.values()), marker="o")
axes.set(title="Pendulum", xlabel="environment steps", ylabel="test return")
figure.savefig(args.plot, dpi=120)
print(f"Saved {args.plot}")
