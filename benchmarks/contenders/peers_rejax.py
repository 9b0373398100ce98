"""The workloads in rejax, without its evaluations and with one device for each core."""

from harness import serve, spread, use_all_cores

use_all_cores()

import jax  # noqa: E402
import jax.random as jr  # noqa: E402
import rejax  # noqa: E402


def dqn(capacity):
    return rejax.DQN.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "relu"},
        num_envs=8,
        buffer_size=capacity,
        fill_buffer=64,
        batch_size=64,
        learning_rate=1e-3,
        eps_start=0.1,
        eps_end=0.1,
        target_update_freq=400,
        polyak=0.0,
    )


def sac():
    return rejax.SAC.create(
        env="Pendulum-v1",
        hidden_layer_sizes=(256, 256),
        buffer_size=100_000,
        fill_buffer=1,
        batch_size=256,
        polyak=0.995,
    )


def ppo():
    return rejax.PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "relu"},
        num_envs=32,
        num_steps=32,
        num_epochs=4,
        num_minibatches=8,
        learning_rate=1e-3,
        max_grad_norm=0.5,
    )


def setup(name, members, iterations, devices=None, **settings):
    algorithm = {"dqn": dqn, "sac": sac, "ppo": ppo}[name](**settings)
    state = spread(algorithm.init_state, members, devices)(jr.split(jr.PRNGKey(0), members))
    state = jax.tree.map(lambda x: x.astype(x.dtype), state)  # Weak types would compile twice.

    def iterate(state):
        return jax.lax.fori_loop(0, iterations, lambda _, s: algorithm.train_iteration(s), state)

    advance = spread(iterate, members, devices)

    def work():
        nonlocal state
        state = jax.block_until_ready(advance(state))
        return members * iterations

    return work


serve(setup)
