"""PPO with and without curiosity, where random actions almost never find the reward.

In DeepSea only one sequence of actions pays, and each step along it has a small cost. In navix's
DoorKey, the agent must fetch a key and open a door in a new layout each time; that needs the extra
`navix`.
"""

import argparse

import equinox as eqx
import jax.random as jr

import eqx_rl as rl


def make_env(task, size, key):
    if task == "door":
        return rl.NavixEnv("Navix-DoorKey-6x6-v0")
    return rl.GymnaxEnv("DeepSea-bsuite", options={"size": size, "action_mapping_key": key})


@eqx.filter_jit
@eqx.filter_vmap
def make_runs(key, task, size, curiosity):
    env_key, run_key = jr.split(key)
    return rl.presets.ppo(make_env(task, size, env_key), curiosity=curiosity, key=run_key)


if __name__ == "__main__":
    rl.use_disk_cache()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=["sea", "door"], default="sea")
    parser.add_argument("--size", type=int, default=14, help="of the sea")
    parser.add_argument("--members", type=int, default=4)
    parser.add_argument("--steps", type=float, default=400_000, help="environment steps per member")
    args = parser.parse_args()

    rl.use_cpu_cores()
    for curiosity in (False, True):
        runs = make_runs(jr.split(jr.key(0), args.members), args.task, args.size, curiosity)
        runs, history = rl.train(runs, args.steps, donate=True)
        returns = rl.evaluate(runs.agent, runs.env, episodes=32, env_per_member=True, key=jr.key(1))
        for i, score in enumerate(returns.mean(1)):  # The best is about 1.
            print(f"curiosity={curiosity}, member {i}: return {score:.2f}")
    novelty = history.metrics["novelty"].mean(0)
    print(f"The novelty fell from {novelty[0]:.3f} to {novelty[-1]:.3f}.")
