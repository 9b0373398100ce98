"""The preset of quantile-regression DQN."""

from typing import Any

from ..agents._quantile_dqn import QuantileDQN
from ..core._random import split
from ..core._schedules import Schedule
from ..core._types import Count, Key, Number
from ..networks._q_network import QNetwork
from ._assemble import Default, Run, as_env, assemble


def quantile_dqn(
    env: Any,
    *,
    hidden: Any = (64, 64),
    learning_rate: Schedule = 6e-3,
    gamma: Number = 0.99,
    n_steps: Any = 3,
    target_period: Number = 20,
    epsilon: Schedule | None = None,
    num_atoms: Count = 16,
    normalize: bool | str = False,
    prioritized: bool = True,
    capacity: Count = 100_000,
    num_envs: Count = Default(8),
    batch_size: Count = 64,
    warmup_steps: Number = 1_000,
    updates_per_step: Count = 1,
    key: Key,
) -> Run:
    """Dueling, double QR-DQN with 3-step returns and prioritized replay."""
    env = as_env(env)
    net_key, run_key = split(key)
    network = QNetwork(
        env.observation_space,
        env.action_space,
        hidden=hidden,
        dueling=True,
        num_atoms=num_atoms,
        key=net_key,
    )
    agent = QuantileDQN(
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
