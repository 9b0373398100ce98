"""Trains every agent that fits on Gymnasium tasks whose right action is the observation itself.

There is a task for each kind of observation space, with discrete and with continuous actions.
"""

import argparse
from pathlib import Path

import equinox as eqx
import gymnasium as gym
import jax
import jax.random as jr
import numpy as np
from common.markdown_table import markdown_table
from gymnasium import spaces

import eqx_rl as rl

GOAL, LENGTH = 0.9, 10
VALUES = np.linspace(-0.75, 0.75, 4, dtype=np.float32)
# Each space, and how it shows a number from 0 to 3. Those of two parts need both.
OBSERVATIONS = {
    "Discrete": (spaces.Discrete(4), lambda n: n),
    "Box": (spaces.Box(-1, 1, (1,)), lambda n: VALUES[n : n + 1]),
    "MultiDiscrete": (spaces.MultiDiscrete([2, 2]), lambda n: np.array(divmod(n, 2))),
    "MultiBinary": (spaces.MultiBinary(2), lambda n: np.int8(divmod(n, 2))),
    "Tuple": (
        spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (1,))]),
        lambda n: (n // 2, np.float32([n % 2])),
    ),
    "Dict": (
        spaces.Dict(high=spaces.Discrete(2), low=spaces.MultiBinary(1)),
        lambda n: {"high": n // 2, "low": np.int8([n % 2])},
    ),
    "image": (
        spaces.Box(0, 255, (4, 4, 1), np.uint8),
        lambda n: np.uint8(255 * (np.arange(16) // 4 == n)).reshape(4, 4, 1),
    ),
}
# The steps of each preset. PETS models only observations that are real numbers.
STEPS = {
    "Discrete": {"dqn": 8e3, "rainbow": 8e3, "quantile_dqn": 8e3, "bootstrapped_dqn": 16e3}
    | {"ppo": 30e3, "pqn": 30e3, "muzero": 12e3, "pets": 4e3},
    "Box": {"sac": 12e3, "redq": 3e3, "droq": 3e3, "td3": 8e3}
    | {"ppo": 40e3, "muzero": 12e3, "pets": 2e3},
}


class Identity(gym.Env):
    """Shows a new number at each step, and pays for an action that matches it."""

    def __init__(self, observations, actions):
        self.observation_space, self.show = OBSERVATIONS[observations]
        self.action_space = spaces.Discrete(4) if actions == "Discrete" else spaces.Box(-1, 1, (1,))

    def draw(self):
        self.number = int(self.np_random.integers(4))
        return self.show(self.number)

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.steps = 0
        return self.draw(), {}

    def step(self, action):
        if isinstance(self.action_space, spaces.Discrete):
            reward = float(action == self.number)
        else:
            reward = 1 - abs(action[0] - VALUES[self.number])
        self.steps += 1
        return self.draw(), reward, False, self.steps == LENGTH, {}


def scores(name, observations, actions, seeds):
    """Each seed's mean reward per step. The best constant action gets 0.25, or 0.5 in a `Box`."""
    env = rl.GymnasiumEnv(lambda: Identity(observations, actions), num_envs=8)
    settings = {"horizon": 1} if name == "pets" else {"gamma": 0.5}
    if name in ("redq", "droq"):  # Their actors make too few updates here to tune the temperature.
        settings |= {"batch_size": 64, "temperature": 0.05}
    make = eqx.filter_vmap(lambda key: getattr(rl.presets, name)(env, **settings, key=key))
    runs = eqx.filter_jit(make)(jr.split(jr.key(2026), seeds))
    runs, _ = rl.train(runs, STEPS[actions][name], progress=False, donate=True, records=1)
    return np.asarray(rl.evaluate(runs.agent, env, episodes=16, key=jr.key(2027))).mean(1) / LENGTH


def page(rows):
    table = markdown_table(["Preset", "Actions", "Steps", *OBSERVATIONS], rows)
    return (
        "# Identity tasks\n\n`python -m studies.identity_tasks` writes this page. Each cell has "
        "every seed's mean reward per step, over 16 greedy episodes, for one kind of observation "
        "space. The best is 1, and the best constant action gets 0.25, or 0.5 in a `Box`. MuZero's "
        "7 bins allow 0.92 there. PETS models only real numbers.\n\n"
        f"{table}\n"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    default = Path(__file__).parents[1] / "results" / "identity-tasks.md"
    parser.add_argument("--out", type=Path, default=default)
    args, rows = parser.parse_args(), []
    for actions, presets in STEPS.items():
        for name, steps in presets.items():
            rows.append(row := [f"`{name}`", actions, f"{steps:,.0f}"])
            for kind in OBSERVATIONS:
                fits = name != "pets" or kind == "Box"
                found = scores(name, kind, actions, args.seeds) if fits else []
                row.append(", ".join(f"{x:.2f}" for x in found) or "-")
                jax.clear_caches()
            print(*row, sep=" | ", flush=True)
    args.out.write_text(page(rows))


if __name__ == "__main__":
    main()
