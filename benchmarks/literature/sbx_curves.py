"""`curves.py` for an agent of SBX, with its own defaults. It runs among the peers."""

import time

import gymnasium
import numpy as np
import sbx
from common.machine import describe
from common.serving import answer, settings
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from .suites import CURVES, SUITES, TEST_SEED, TRAIN_SEED

STRETCH = 250  # The steps between looks at the clock.


def curve(suite, agent, task, seed):
    """It is evaluated after each tenth of the steps or of its time, whichever comes first."""
    env, test_env = gymnasium.make(task), make_vec_env(task, suite.episodes, seed=TEST_SEED)
    began, points, seconds = time.perf_counter(), [], 0.0
    model = getattr(sbx, agent.preset)("MlpPolicy", env, **agent.settings, seed=TRAIN_SEED + seed)
    for share in np.linspace(0, 1, suite.points + 1)[1:]:
        while model.num_timesteps < share * suite.steps and seconds < share * agent.seconds:
            model.learn(STRETCH, reset_num_timesteps=False, log_interval=None)
            seconds, began = seconds + time.perf_counter() - began, time.perf_counter()
        latest = model.ep_info_buffer[-1]["r"] if model.ep_info_buffer else np.nan
        score = evaluate_policy(model, test_env, suite.episodes)[0]
        points.append([model.num_timesteps, seconds, latest, score])
        began = time.perf_counter()
    return dict(zip(CURVES, np.transpose(points).round(2).tolist()))


def main(suite, agent, task, seeds):
    found = [curve(SUITES[suite], SUITES[suite].agents[agent], task, seed) for seed in seeds]
    answer(curves=found, machine=describe())


if __name__ == "__main__":
    main(**settings())
