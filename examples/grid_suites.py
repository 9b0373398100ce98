"""One preset on a task of navix, Craftax or MiniGrid. Each needs the extra of its name."""

import argparse

import jax.random as jr

import eqx_rl as rl


def make_env(name):
    if name.startswith("Navix"):
        return rl.NavixEnv(name)
    if name.startswith("Craftax"):
        return rl.CraftaxEnv(name)
    return rl.GymnasiumEnv(name, num_envs=8)  # MiniGrid's and BabyAI's, with their missions.


if __name__ == "__main__":
    rl.use_disk_cache()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--env",
        default="MiniGrid-DoorKey-5x5-v0",
        help="or such as Navix-DoorKey-5x5-v0, Craftax-Classic-Symbolic-v1, BabyAI-GoToObj-v0",
    )
    parser.add_argument("--steps", type=float, default=100_000)
    parser.add_argument("--episodes", type=int, default=32, help="of evaluation")
    args = parser.parse_args()

    env = make_env(args.env)
    run, history = rl.train(rl.presets.ppo(env, key=jr.key(0)), args.steps)
    # In a grid, a greedy policy that bumps into a wall does so for ever.
    returns = rl.evaluate(run.agent, env, episodes=args.episodes, explore=True, key=jr.key(1))
    print(f"return {returns.mean():.2f}")
