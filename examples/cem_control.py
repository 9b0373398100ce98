"""A CEM controller in a Python loop, swinging a pendulum up. Plots its plans and its trajectory."""

import argparse
import time
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from matplotlib.figure import Figure
from tqdm.auto import tqdm

import eqx_rl as rl

rl.use_disk_cache()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=120)
parser.add_argument("--horizon", type=int, default=30)
parser.add_argument("--samples", type=int, default=512)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", type=Path, default="cem_control.png")
args = parser.parse_args()
if min(args.steps, args.horizon, args.samples) < 1 or not args.plot.parent.is_dir():
    parser.error(
        "--steps, --horizon and --samples must be positive, and --plot in a folder that exists"
    )

env = rl.GymnaxEnv("Pendulum-v1")
elites = max(args.samples // 10, 1)
cem = rl.CEM(env.action_space, horizon=args.horizon, num_samples=args.samples, num_elites=elites)


@eqx.filter_jit
def control(state, plan, key):
    plan, _ = cem.optimize(rl.model_score(env, state), plan, key=key)
    return plan.action, plan.shift()


reset_key, key = jr.split(jr.key(args.seed))
step_plant = eqx.filter_jit(env.step)  # In your own loop, this is the robot.
state, plan = env.reset(key=reset_key)[0], cem.init()
actions, plans, steps, seconds = [], [], [], []
for plan_key, step_key in tqdm(jr.split(key, (args.steps, 2)), unit=" steps"):
    began = time.perf_counter()
    action, plan = jax.block_until_ready(control(state, plan, plan_key))
    seconds.append(time.perf_counter() - began)
    state, step = step_plant(state, action, key=step_key)
    actions.append(action)
    plans.append(plan.mean)
    steps.append(step)

steps, milliseconds = rl.stack(steps), 1e3 * jnp.median(jnp.array(seconds))
print(f"return {steps.reward.sum():.1f} in {args.steps} steps, {milliseconds:.1f} ms a plan")

figure = Figure(figsize=(7, 5), layout="constrained")
height, torque = figure.subplots(2, sharex=True)
height.plot(steps.obs[:, 0], color="black")
height.set(title="CEM on Pendulum", ylabel="height of the tip")
for t in range(0, args.steps, 10):
    label = None if t else "plans"
    torque.plot(t + 1 + jnp.arange(args.horizon), plans[t], color="C0", alpha=0.4, label=label)
torque.plot(jnp.stack(actions), color="black", label="applied")
torque.set(xlabel="step", ylabel="torque")
torque.legend()
figure.savefig(args.plot, dpi=120)
print(f"Saved {args.plot}")
