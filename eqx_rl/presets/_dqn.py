"""The preset of DQN."""

from typing import Any

from ..agents._dqn import DQN
from ..core._random import split
from ..core._schedules import Schedule
from ..core._types import Count, Key, Number
from ..networks._q_network import QNetwork
from ._assemble import Default, Run, as_env, assemble


def dqn(
    env: Any,
    *,
    hidden: Any = (64, 64),
    learning_rate: Schedule = 1e-3,
    gamma: Number = 0.99,
    n_steps: Any = (1, 3),
    target_period: Number = 50,
    epsilon: Schedule | None = None,
    dueling: bool = False,
    normalize: bool | str = False,
    prioritized: bool = True,
    capacity: Count = 100_000,
    num_envs: Count = Default(8),
    batch_size: Count = 64,
    warmup_steps: Number = 1_000,
    updates_per_step: Count = 1,
    key: Key,
) -> Run:
    """Double DQN with prioritized replay and a 1-step plus 3-step loss."""
    env = as_env(env)
    net_key, run_key = split(key)
    network = QNetwork(
        env.observation_space, env.action_space, hidden=hidden, dueling=dueling, key=net_key
    )
    agent = DQN(
        network,
        learning_rate=learning_rate,
        gamma=gamma,
        n_steps=n_steps,
        target_period=target_period,
        epsilon=epsilon,
    )
    return assemble(
        agent,
        env,
        normalize=normalize,
        prioritized=prioritized,
        capacity=capacity,
        num_envs=num_envs,
        batch_size=batch_size,
        warmup_steps=warmup_steps,
        updates_per_step=updates_per_step,
        key=run_key,
    )
