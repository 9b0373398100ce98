"""The DQN, SAC and PPO workloads for one agent, in Stable-Baselines3 or SBX.

Neither has double targets for DQN. The PPO with an LSTM is sb3-contrib's.
"""

import importlib

import torch
from common.serving import serve
from common.sizes import DQN, PPO, RECURRENT, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger


def dqn(library, options, **shared):
    return library.DQN(
        env=make_vec_env(DQN.env, DQN.envs),
        learning_rate=DQN.rate,
        buffer_size=DQN.capacity,
        batch_size=DQN.batch,
        train_freq=1,
        target_update_interval=DQN.target_period * DQN.envs,
        exploration_initial_eps=DQN.epsilon,
        exploration_final_eps=DQN.epsilon,
        policy_kwargs=options | {"net_arch": list(DQN.hidden)},
        learning_starts=0,
        **shared,
    )


def sac(library, options, **shared):
    return library.SAC(
        env=SAC.env,
        buffer_size=SAC.capacity,
        batch_size=SAC.batch,
        policy_kwargs=options | {"net_arch": list(SAC.hidden), "n_critics": SAC.critics},
        learning_starts=0,
        **shared,
    )


def ppo(library, options, **shared):
    return library.PPO(
        env=make_vec_env(PPO.env, PPO.envs),
        n_steps=PPO.horizon,
        n_epochs=PPO.epochs,
        batch_size=PPO.envs * PPO.horizon // PPO.minibatches,
        policy_kwargs=options | {"net_arch": list(PPO.hidden)},
        **shared,
    )


def lstm(library, options, **shared):
    """It has no layer before the LSTM, and its critic's loss does not train that: less work."""
    memory = {"lstm_hidden_size": RECURRENT.size, "shared_lstm": True, "enable_critic_lstm": False}
    return library.RecurrentPPO(
        env=make_vec_env(RECURRENT.env, RECURRENT.envs),
        n_steps=RECURRENT.horizon,
        n_epochs=RECURRENT.epochs,
        batch_size=RECURRENT.envs * RECURRENT.horizon // RECURRENT.minibatches,
        policy_kwargs=options | memory | {"net_arch": list(RECURRENT.hidden)},
        **shared | {"policy": "MlpLstmPolicy"},
    )


def setup(library, algorithm, threads=1, device="auto"):
    torch.set_num_threads(threads)
    options = {} if library == "sbx" else {"optimizer_kwargs": {"fused": True}}
    make, library = (
        {"dqn": dqn, "sac": sac, "ppo": ppo, "lstm": lstm}[algorithm],
        importlib.import_module(library),
    )
    model = make(library, options, policy="MlpPolicy", seed=0, device=device)
    model.set_logger(Logger(None, []))

    steps = model.n_envs * (model.n_steps if algorithm in ("ppo", "lstm") else 1)

    def work(updates):
        model.learn(updates * steps, reset_num_timesteps=False, log_interval=None)
        return updates

    return work


serve(setup)
