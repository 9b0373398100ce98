"""Trains populations with and without a memory on a task that needs one, and plots their curves."""

import argparse
from pathlib import Path

import equinox as eqx
import jax.random as jr

import eqx_rl as rl

CELLS = {
    "gru": eqx.nn.GRUCell,
    "lstm": eqx.nn.LSTMCell,
    "mingru": rl.MinGRUCell,
    "attention": rl.AttentionCell,
}


def cartpole_without_velocities():
    return rl.MapObs(rl.GymnaxEnv("CartPole-v1"), lambda obs: obs[::2], rl.Box(-5, 5, (2,)))


def memory_chain():
    """The first observation shows a bit, which the agent is asked for ten steps later."""
    return rl.GymnaxEnv("MemoryChain-bsuite", params={"memory_length": 10})


def long_chain():
    """The same after 200 steps. Try `--cell attention --steps 4e5`."""
    return rl.GymnaxEnv("MemoryChain-bsuite", params={"memory_length": 200})


def pendulum_without_velocity():
    """Its actions are continuous. Try `--agent sac --steps 15e3`."""
    return rl.MapObs(rl.GymnaxEnv("Pendulum-v1"), lambda obs: obs[:2], rl.Box(-1, 1, (2,)))


TASKS = {
    "cartpole": cartpole_without_velocities,
    "chain": memory_chain,
    "long-chain": long_chain,
    "pendulum": pendulum_without_velocity,
}


def play_by_hand(agent, env, key):
    """One greedy episode. The caller keeps the memory, from `start` and then from each `step`."""
    agent_step, env_step = eqx.filter_jit(agent.step), eqx.filter_jit(env.step)
    (state, obs), memory, total = env.reset(key=key), agent.start(key=key), 0.0
    while True:
        key, action_key, env_key = jr.split(key, 3)
        action, memory, _ = agent_step(obs, memory, key=action_key, explore=False)
        state, step = env_step(state, action, key=env_key)
        obs, total = step.obs, total + float(step.reward)
        if step.terminated or step.truncated:
            return total


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=TASKS, default="cartpole")
    parser.add_argument(
        "--agent", choices=["ppo", "pqn", "dqn", "sac", "td3", "xqc"], default="ppo"
    )
    parser.add_argument("--cell", choices=CELLS, default="gru")
    parser.add_argument("--members", type=int, default=8)
    parser.add_argument("--steps", type=float, default=1e5, help="for each member")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default="memory.png")
    args = parser.parse_args()
    if args.members < 1 or args.steps < 1 or not args.steps.is_integer():
        parser.error("--members and --steps must be positive whole numbers")
    if not args.plot.parent.is_dir():
        parser.error(f"there is no folder {args.plot.parent}")
    return args


def main(args):
    env, preset = TASKS[args.task](), getattr(rl.presets, args.agent)
    train_key, test_key = jr.split(jr.key(args.seed))
    make = eqx.filter_vmap(lambda key, recurrent: preset(env, recurrent=recurrent, key=key))
    histories = {}
    for label, recurrent in ("no memory", False), (args.cell, CELLS[args.cell]):
        runs = eqx.filter_jit(make)(jr.split(train_key, args.members), recurrent)
        runs, histories[label] = rl.train(runs, args.steps, donate=True)
        returns = rl.evaluate(runs.agent, env, episodes=32, key=test_key).mean(1)
        print(f"{label}: return {returns.mean():.2f}; each member", *(f"{x:.3g}" for x in returns))
    print(f"One episode by hand: {play_by_hand(rl.member(runs.agent, 0), env, test_key):g}")
    rl.plot_curves(histories).savefig(args.plot, dpi=120)
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    rl.use_disk_cache()
    rl.use_cpu_cores()
    main(parse())
