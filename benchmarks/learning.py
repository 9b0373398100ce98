"""Reruns the learning results of the presets, and prints the score of every seed.

The seeds and the evaluation keys here were not used in tuning the presets.
"""

import argparse
import functools
import itertools
import sys
import time
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np

import eqx_rl as rl

TRAIN_SEED, TEST_SEED, EPISODES = 2026, 2027, 128
BRAX = {
    "ant": {"backend": "spring"},
    "inverted_pendulum": {"backend": "generalized"},
    "reacher": {"backend": "spring", "max_steps": 100},
}


def population(make, seeds, shift=0):
    return eqx.filter_jit(eqx.filter_vmap(make))(jr.split(jr.key(TRAIN_SEED + shift), seeds))


def score(runs, episodes=EPISODES, shift=0):
    key = jr.key(TEST_SEED + shift)
    returns = rl.evaluate(runs.agent, runs.env, episodes=episodes, key=key, env_per_member=True)
    return np.asarray(returns).reshape(len(returns), -1).mean(1)


def show(scores):
    each = " ".join(f"{x:.4g}" for x in scores)
    return f"interquartile mean {rl.interquartile_mean(scores):.4g}; seeds {each}"


def final(preset, task, steps, seeds, episodes=EPISODES, also=None, shift=0, **settings):
    """`steps` may be several totals, at each of which the runs are scored.

    A `shift` gives other keys, for settings that were changed after a result on the usual ones.
    """
    env = make_env(task)
    runs, lines = population(lambda key: preset(env, **settings, key=key), seeds, shift), []
    for before, total in itertools.pairwise([0, *np.atleast_1d(steps)]):
        runs, _ = rl.train(runs, total - before, progress=False, donate=True)
        lines.append(f"after {total:,} steps, {show(score(runs, episodes, shift))}")
        lines += [also(runs.agent, env, episodes)] if also else []
    return "\n    ".join(lines)


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(0, None, None))
def prior_returns(normalized, env, episodes):
    def policy(obs, key):
        return normalized.agent.prior_action(normalized.normalize(obs))

    return rl.evaluate(policy, env, episodes=episodes, key=jr.key(TEST_SEED)).mean()


def without_search(agents, env, episodes):
    return f"  without search, {show(np.asarray(prior_returns(agents, env, episodes)))}"


class Flattened(rl.AbstractEnv):
    """Images as vectors, so that networks have no convolution."""

    env: rl.AbstractEnv
    observation_space = property(lambda self: rl.Box(0, 1, self.env.observation_space.low.size))
    action_space = property(lambda self: self.env.action_space)

    def reset(self, *, key):
        state, obs = self.env.reset(key=key)
        return state, obs.ravel()

    def step(self, state, action, *, key):
        state, step = self.env.step(state, action, key=key)
        return state, eqx.tree_at(lambda step: step.obs, step, replace_fn=jnp.ravel)


def make_env(task):
    if task.startswith("flat "):
        return Flattened(make_env(task.removeprefix("flat ")))
    return rl.BraxEnv(task, **BRAX[task]) if task in BRAX else rl.GymnaxEnv(task)


def standing_still(task):
    env = make_env(task)
    policy = rl.OpenLoop(np.zeros((1, *env.action_space.shape), np.float32))
    return f"{rl.evaluate(policy, env, episodes=32, key=jr.key(TEST_SEED)).mean():.4g}"


def falling(rate, updates):
    """A learning rate that reaches 0 after so many updates."""
    return lambda count: rate * jnp.maximum(1 - count / updates, 0)


def steps_to_solve(preset, steps):
    """When 8 seeds first reach an interquartile mean of -200 on Pendulum, to within 100 steps."""
    env = rl.GymnaxEnv("Pendulum-v1")
    runs = population(lambda key: preset(env, key=key), 8)
    for done in range(100, steps + 1, 100):
        runs, _ = rl.train(runs, 100, progress=False, donate=True, records=1)
        if rl.interquartile_mean(scores := score(runs)) >= -200:
            return f"-200 reached at {done:,} steps, {show(scores)}"
    return f"-200 not reached in {steps:,} steps, {show(scores)}"


def deep_sea(preset):
    """10,000 episodes of size 20, with another action map for each seed."""

    def make(key):
        map_key, key = jr.split(key)
        options = {"size": 20, "action_mapping_key": map_key}
        return preset(rl.GymnaxEnv("DeepSea-bsuite", options=options), key=key)

    runs, history = rl.train(population(make, 5), 20 * 10_000, progress=False, donate=True)
    found = [np.flatnonzero(curve > 0.5) for curve in history.episode_return]
    episodes = " ".join(str(100 * (i[0] + 1)) if len(i) else "never" for i in found)
    kept = " ".join(f"{x:.2f}" for x in history.episode_return[:, -10:].mean(1))
    return f"found by episode {episodes}; last 1,000 episodes {kept}; greedy {show(score(runs))}"


def swimmers():
    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    from swimmers import EPISODE, Pond, make_run

    env = rl.TimeLimit(Pond(5), EPISODE)
    runs = population(lambda key: make_run(env, 5, key), 5)
    runs, _ = rl.train(runs, 60_000, progress=False, donate=True)
    random = rl.evaluate(
        lambda obs, key: jr.randint(key, (5,), 0, 3), env, episodes=EPISODES, key=jr.key(TEST_SEED)
    )
    return f"after 60,000 steps, {show(score(runs))}; random policy {random.mean():.3g}"


def inverted_pendulum(steps=30_000):
    env, scores = rl.GymnasiumEnv("InvertedPendulum-v5"), []
    for key in jr.split(jr.key(TRAIN_SEED), 3):
        run, _ = rl.train(rl.presets.sac(env, key=key), steps, progress=False, donate=True)
        scores.append(rl.evaluate(run.agent, env, episodes=10, key=jr.key(TEST_SEED)).mean())
    return f"after {steps:,} steps, {show(np.array(scores))}"


def control(kind, **settings):
    """MPC on the true Pendulum."""
    env = rl.GymnaxEnv("Pendulum-v1")
    planner = kind(env.action_space, horizon=30, **settings)
    policy, key = rl.MPC(planner, env), jr.key(TEST_SEED)
    returns = rl.evaluate(policy, rl.ObserveState(env), episodes=256, key=key)
    samples = planner.num_samples * planner.num_iterations
    return f"{returns.mean():.4g} ± {returns.std() / 16:.2g}, with {samples:,} samples a plan"


presets, partial = rl.presets, functools.partial
MOUNTAIN_CAR = {
    "hidden": (64, 64),
    "num_heads": 4,
    "prior_scale": 10,
    "mask_probability": 1,
    "learning_rate": lambda updates: 3e-3 * (1 - 0.9 * updates / 25_000),
    "n_steps": 3,
    "target_period": 100,
    "normalize": True,
    "capacity": 200_000,
    "batch_size": 64,
    "warmup_steps": 1_000,
}
MINATAR = {
    "hidden": (128,),
    "n_steps": 3,
    "target_period": 100,
    "num_envs": 32,
    "warmup_steps": 5e3,
}
PPO_BREAKOUT = {
    "learning_rate": falling(5e-3, 900),
    "normalize": False,
    "num_envs": 64,
    "horizon": 128,
    "shift": 2,
}
PPO_POLE = {"shift": 2, "episodes": 16, "learning_rate": falling(3e-4, 400)}
PPO_ANT = {
    "episodes": 16,
    "learning_rate": falling(1e-3, 750),
    "std": 0.4,
    "gamma": 0.97,
    "entropy_weight": 0.0,
    "num_envs": 64,
}
MUZERO_REACHER = {
    "num_bins": 11,
    "max_reward": 3,
    "max_value": 50,
    "gamma": 0.98,
    "learning_rate": 1e-3,
    "capacity": 50_000,
}
MUZERO_POLE = {
    "num_bins": 15,
    "num_samples": 6,
    "num_simulations": 12,
    "n_steps": 10,
    "max_reward": 2,
    "max_value": 110,
    "entropy_weight": 0.05,
    "learning_rate": falling(1.5e-3, 5_000),
    "num_envs": 32,
}
muzero = partial(final, presets.muzero, seeds=4, episodes=64)
EXPERIMENTS = {
    "dqn-cartpole": partial(final, presets.dqn, "CartPole-v1", 100_000, 16),
    "dqn-acrobot": partial(final, presets.dqn, "Acrobot-v1", 100_000, 16),
    "dqn-breakout": partial(final, presets.dqn, "Breakout-MinAtar", 1_000_000, 4, **MINATAR),
    "dqn-deepsea": partial(deep_sea, presets.dqn),
    "dqn-swimmers": swimmers,
    "rainbow-cartpole": partial(final, presets.rainbow, "CartPole-v1", 100_000, 8),
    "quantile-cartpole": partial(final, presets.quantile_dqn, "CartPole-v1", 100_000, 8),
    "bootstrapped-deepsea": partial(deep_sea, presets.bootstrapped_dqn),
    "bootstrapped-mountaincar": partial(
        final, presets.bootstrapped_dqn, "MountainCar-v0", 200_000, 8, **MOUNTAIN_CAR
    ),
    "sac-pendulum": partial(final, presets.sac, "Pendulum-v1", 10_000, 8),
    "td3-pendulum": partial(final, presets.td3, "Pendulum-v1", 20_000, 8),
    "sac-to-solve": partial(steps_to_solve, presets.sac, 10_000),
    "redq-to-solve": partial(steps_to_solve, presets.redq, 5_000),
    "droq-to-solve": partial(steps_to_solve, presets.droq, 5_000),
    "sac-inverted-pendulum": inverted_pendulum,
    "cem-pendulum": partial(control, rl.CEM),
    "icem-pendulum": partial(control, rl.iCEM),
    "mppi-pendulum": partial(control, rl.MPPI),
    "pets-pendulum": partial(final, presets.pets, "Pendulum-v1", 3_000, 5, episodes=32),
    "ppo-cartpole": partial(final, presets.ppo, "CartPole-v1", 150_000, 16),
    "pqn-cartpole": partial(final, presets.pqn, "CartPole-v1", 400_000, 16),
    "ppo-breakout": partial(
        final,
        presets.ppo,
        "flat Breakout-MinAtar",
        [2_000_000, 4_000_000, 7_000_000],
        2,
        **PPO_BREAKOUT,
    ),
    "shac-pendulum": partial(final, presets.shac, "Pendulum-v1", 300_000, 8),
    "ppo-pole": partial(final, presets.ppo, "inverted_pendulum", 400_000, 4, **PPO_POLE),
    "ppo-reacher": partial(final, presets.ppo, "reacher", [100_000, 500_000], 4),
    "apg-reacher": partial(final, presets.apg, "reacher", [20_000, 60_000], 4),
    "ppo-ant": partial(final, presets.ppo, "ant", 1_500_000, 2, **PPO_ANT),
    "still-reacher": partial(standing_still, "reacher"),
    "still-ant": partial(standing_still, "ant"),
    "muzero-cartpole": partial(
        muzero, "CartPole-v1", [10_000, 20_000, 100_000], also=without_search
    ),
    "muzero-pole": partial(muzero, "inverted_pendulum", 150_000, episodes=8, **MUZERO_POLE),
    "muzero-reacher": partial(muzero, "reacher", 120_000, **MUZERO_REACHER),
    "muzero-ant": partial(muzero, "ant", 10_000, seeds=2, episodes=2),
    "muzero-catch": partial(muzero, "Catch-bsuite", 30_000),
    "muzero-pendulum": partial(
        muzero, "Pendulum-v1", [10_000, 20_000, 50_000], also=without_search
    ),
}


def run(name):
    began = time.perf_counter()
    print(f"{name}: {EXPERIMENTS[name]()} ({time.perf_counter() - began:.0f} s)", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of: {', '.join(EXPERIMENTS)}")
    names = parser.parse_args().names or EXPERIMENTS
    if unknown := set(names) - set(EXPERIMENTS):
        parser.error(f"no experiment {sorted(unknown)}; see --help")
    rl.use_cpu_cores()
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}")
    for name in names:
        run(name)
