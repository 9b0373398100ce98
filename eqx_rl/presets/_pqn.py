"""The preset of PQN."""

import optax

from ..agents._pqn import PQN
from ..core._learner import Optimizer
from ..core._random import split
from ..core._schedules import Schedule
from ..core._types import Count, Counts, Key, Number
from ..networks._q_network import QNetwork
from ..runs._on_policy import OnPolicyRun
from ..runs._sources import Env, as_env
from ._assemble import Default, on_policy_run


def pqn(
    env: Env,
    *,
    hidden: Counts = (64, 64),
    learning_rate: Schedule = 1e-3,
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = 10.0,
    gamma: Number = 0.99,
    lambda_: Number = 0.95,
    epsilon: Schedule | None = None,
    num_epochs: Count = 4,
    num_minibatches: Count = 8,
    normalize: bool | str = True,
    num_envs: Count = Default(32),
    horizon: Count = Default(32),
    key: Key,
) -> OnPolicyRun:
    """PQN, on a network with layer norm."""
    env = as_env(env)
    net_key, run_key = split(key)
    agent = PQN(
        QNetwork(
            env.observation_space, env.action_space, hidden=hidden, layer_norm=True, key=net_key
        ),
        learning_rate=learning_rate,
        optimizer=optimizer,
        max_grad_norm=max_grad_norm,
        gamma=gamma,
        lambda_=lambda_,
        epsilon=epsilon,
        num_epochs=num_epochs,
        num_minibatches=num_minibatches,
    )
    return on_policy_run(agent, env, normalize, num_envs, horizon, run_key)
