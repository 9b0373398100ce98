"""The preset of PQN."""

from typing import Any

from ..agents._pqn import PQN
from ..core._env import check_is_env
from ..core._random import split
from ..core._schedules import Schedule
from ..core._types import Count, Key, Number
from ..networks._q_network import QNetwork
from ..runs._on_policy import OnPolicyRun
from ._assemble import assemble_on_policy


def pqn(
    env: Any,
    *,
    hidden: Any = (64, 64),
    learning_rate: Schedule = 1e-3,
    gamma: Number = 0.99,
    lambda_: Number = 0.95,
    epsilon: Schedule | None = None,
    num_epochs: Count = 4,
    num_minibatches: Count = 8,
    normalize: bool | str = True,
    num_envs: Count = 32,
    horizon: Count = 32,
    key: Key,
) -> OnPolicyRun:
    """PQN, on a network with layer norm."""
    check_is_env(env)
    net_key, run_key = split(key)
    agent = PQN(
        QNetwork(
            env.observation_space, env.action_space, hidden=hidden, layer_norm=True, key=net_key
        ),
        learning_rate=learning_rate,
        gamma=gamma,
        lambda_=lambda_,
        epsilon=epsilon,
        num_epochs=num_epochs,
        num_minibatches=num_minibatches,
    )
    return assemble_on_policy(
        agent, env, normalize=normalize, num_envs=num_envs, horizon=horizon, key=run_key
    )
