"""CartPole from a cold start in Stable-Baselines3: a process with one thread on each core.

It stays on the CPU, where networks this small are faster.
"""

import concurrent.futures
import multiprocessing
import os
import threading

import numpy as np
import stable_baselines3
import torch
from common.machine import cores
from common.serving import peak_resident_bytes, settings
from common.sizes import SOLVE
from common.solving import solve
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger


# The settings are those of CartPole-v1 in `hyperparams/ppo.yml` and `hyperparams/dqn.yml` of RL
# Baselines3 Zoo (DLR-RM/rl-baselines3-zoo), each with the steps over which its schedules run.
def ppo(**shared):
    return 100_000, stable_baselines3.PPO(
        env=make_vec_env(SOLVE.env, 8),
        n_steps=32,
        batch_size=256,
        gae_lambda=0.8,
        gamma=0.98,
        n_epochs=20,
        learning_rate=lambda remaining: 1e-3 * remaining,
        clip_range=lambda remaining: 0.2 * remaining,
        **shared,
    )


def dqn(**shared):
    return 50_000, stable_baselines3.DQN(
        env=SOLVE.env,
        learning_rate=2.3e-3,
        batch_size=64,
        buffer_size=100_000,
        learning_starts=1_000,
        target_update_interval=10,
        train_freq=256,
        gradient_steps=128,
        exploration_fraction=0.16,
        exploration_final_eps=0.04,
        policy_kwargs={"net_arch": [256, 256]},
        **shared,
    )


class Seed:
    def __init__(self, algorithm, seed):
        make = {"dqn": dqn, "ppo": ppo}[algorithm]
        total, self.model = make(policy="MlpPolicy", seed=int(seed), device="cpu")
        self.model.set_logger(Logger(None, []))
        self.test_env, self.steps = make_vec_env(SOLVE.env, SOLVE.episodes), 0
        # Left alone, each call of `learn` would run the schedules to their ends.
        update = self.model._update_current_progress_remaining
        self.model._update_current_progress_remaining = lambda n, _: update(min(n, total), total)

    def advance(self):
        self.steps += SOLVE.interval
        due = self.steps - self.model.num_timesteps
        self.model.learn(due, reset_num_timesteps=False, log_interval=None)
        self.test_env.seed(SOLVE.test_seed)
        return evaluate_policy(self.model, self.test_env, SOLVE.episodes)[0]


own_seeds = []


def start_worker(algorithm, seeds):
    def leave_with_parent():
        multiprocessing.parent_process().join()
        os._exit(0)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    own_seeds.extend(Seed(algorithm, seed) for seed in seeds)


def advance_own_seeds():
    return [seed.advance() for seed in own_seeds]


def main(algorithm, seeds, max_steps):
    numbers = SOLVE.train_seed + 100 * np.arange(seeds)  # Each environment adds its index.
    workers = [
        concurrent.futures.ProcessPoolExecutor(
            1, initializer=start_worker, initargs=(algorithm, share)
        )
        for share in np.array_split(numbers, min(cores(), seeds))
    ]

    def on_all(f):
        return [future.result() for future in [worker.submit(f) for worker in workers]]

    solve(
        lambda: np.concatenate(on_all(advance_own_seeds)),
        max_steps,
        memory=lambda: {"peak_bytes": sum(on_all(peak_resident_bytes))},
    )


if __name__ == "__main__":
    main(**settings())
