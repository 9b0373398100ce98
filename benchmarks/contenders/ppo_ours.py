"""The PPO workload through `rl.train`."""

import equinox as eqx
import jax.random as jr
from harness import serve

import eqx_rl as rl

WORK = {"hidden": (64, 64), "num_envs": 32, "horizon": 32, "num_epochs": 4, "num_minibatches": 8}


def setup(members, iterations):
    rl.use_cpu_cores()
    env = rl.GymnaxEnv("CartPole-v1")
    make = eqx.filter_vmap(lambda key: rl.presets.ppo(env, **WORK, normalize=False, key=key))
    runs = eqx.filter_jit(make)(jr.split(jr.key(0), members))

    def work():
        nonlocal runs
        steps = iterations * runs.steps_per_iteration
        runs, _ = rl.train(runs, steps, progress=False, donate=True, records=1)
        return members * iterations

    return work


if __name__ == "__main__":
    serve(setup)
