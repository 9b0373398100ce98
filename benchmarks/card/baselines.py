"""One cell of the report card for Stable-Baselines3 at its defaults, in the peer's environment."""

import stable_baselines3
import torch
from common.serving import answer, settings, versions
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from .catalogue import AGENTS, TEST_SEED, TRAIN_SEED, Cell


def mean_return(cell):
    seed = TRAIN_SEED + cell.seed
    algorithm = getattr(stable_baselines3, AGENTS[cell.agent].peer)
    model = algorithm("MlpPolicy", cell.task, seed=seed, device="cpu").learn(cell.steps)
    env = make_vec_env(cell.task, seed=TEST_SEED)
    return float(evaluate_policy(model, env, n_eval_episodes=16, deterministic=True)[0])


if __name__ == "__main__":
    torch.set_num_threads(1)
    answer(returns=[mean_return(Cell(**settings()))], versions=versions())
