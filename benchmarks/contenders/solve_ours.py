"""CartPole from a cold start, with a preset's defaults."""

import equinox as eqx
import jax.random as jr
from common.serving import settings
from common.sizes import SOLVE
from common.solving import solve

import eqx_rl as rl


def main(algorithm, seeds, max_steps):
    rl.use_cpu_cores()
    env, preset = rl.GymnaxEnv(SOLVE.env), getattr(rl.presets, algorithm)
    make = eqx.filter_jit(eqx.filter_vmap(lambda key: preset(env, key=key)))
    runs = make(jr.split(jr.key(SOLVE.train_seed), seeds))

    def advance():
        nonlocal runs
        runs, _ = rl.train(runs, SOLVE.interval, progress=False, donate=True, records=1)
        key = jr.key(SOLVE.test_seed)
        return rl.evaluate(runs.agent, env, episodes=SOLVE.episodes, key=key).mean(1).tolist()

    solve(advance, max_steps)


if __name__ == "__main__":
    main(**settings())
