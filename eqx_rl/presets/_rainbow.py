"""The preset of Rainbow."""

import optax

from ..agents._categorical_dqn import CategoricalDQN
from ..core._learner import Optimizer
from ..core._random import split
from ..core._schedules import Schedule
from ..core._types import Count, Counts, Key, Number
from ..networks._q_network import QNetwork
from ..runs._sources import Env, as_env
from ._assemble import Default, Replay, Run


def rainbow(
    env: Env,
    *,
    hidden: Counts = (64, 64),
    learning_rate: Schedule = 5e-3,
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = None,
    gamma: Number = 0.99,
    n_steps: Counts = 3,
    target_period: Number = 20,
    epsilon: Schedule = 0.0,
    num_atoms: Count = 51,
    v_min: Number = -100.0,
    v_max: Number = 100.0,
    normalize: bool | str = False,
    prioritized: bool = True,
    capacity: Count = 100_000,
    num_envs: Count = Default(8),
    batch_size: Count = 64,
    warmup_steps: Number = 1_000,
    updates_per_step: Count = 1,
    update_period: Count = 1,
    key: Key,
) -> Run:
    """Rainbow: categorical values, noisy layers, dueling, double, 3-step and prioritized replay.

    The default range of values suits rewards within `[-1, 1]` at the default `gamma`.
    """
    env = as_env(env)
    net_key, run_key = split(key)
    network = QNetwork(
        env.observation_space,
        env.action_space,
        hidden=hidden,
        dueling=True,
        noisy=True,
        num_atoms=num_atoms,
        key=net_key,
    )
    agent = CategoricalDQN(
        network,
        v_min=v_min,
        v_max=v_max,
        learning_rate=learning_rate,
        optimizer=optimizer,
        max_grad_norm=max_grad_norm,
        gamma=gamma,
        n_steps=n_steps,
        target_period=target_period,
        epsilon=epsilon,
    )
    replay = Replay(
        prioritized, capacity, batch_size, warmup_steps, updates_per_step, update_period
    )
    return replay.run(agent, env, normalize, num_envs, run_key)
