"""The DQN, SAC and PPO workloads in rejax, without its evaluations."""

import rejax
from common.loops import training
from common.serving import serve
from common.sizes import DQN, PPO, SAC


def dqn():
    return rejax.DQN.create(
        env=DQN.env,
        agent_kwargs={"activation": "relu"},  # It fixes the hidden layers at 64 and 64.
        num_envs=DQN.envs,
        buffer_size=DQN.capacity,
        fill_buffer=0,
        batch_size=DQN.batch,
        learning_rate=DQN.rate,
        eps_start=DQN.epsilon,
        eps_end=DQN.epsilon,
        target_update_freq=DQN.target_period * DQN.envs,
        polyak=0.0,
    )


def sac():
    return rejax.SAC.create(
        env=SAC.env,
        hidden_layer_sizes=SAC.hidden,
        num_critics=SAC.critics,
        buffer_size=SAC.capacity,
        fill_buffer=0,
        batch_size=SAC.batch,
        polyak=0.995,
    )


def ppo():
    return rejax.PPO.create(
        env=PPO.env,
        agent_kwargs={"activation": "relu", "hidden_layer_sizes": PPO.hidden},
        num_envs=PPO.envs,
        num_steps=PPO.horizon,
        num_epochs=PPO.epochs,
        num_minibatches=PPO.minibatches,
        max_grad_norm=0.5,
    )


def setup(algorithm, members, sharded):
    make, length = {"dqn": (dqn, 25), "sac": (sac, 10), "ppo": (ppo, 3)}[algorithm]
    peer = make()
    return training(peer.init_state, peer.train_iteration, members, length=length, sharded=sharded)


serve(setup)
