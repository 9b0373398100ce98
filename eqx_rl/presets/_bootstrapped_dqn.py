"""The preset of bootstrapped DQN."""

import equinox as eqx
import optax

from ..agents._bootstrapped_dqn import BootstrappedDQN
from ..core._arguments import as_count
from ..core._learner import Optimizer
from ..core._random import split
from ..core._schedules import Schedule
from ..core._types import Count, Counts, Key, Number
from ..networks._q_network import QNetwork
from ..runs._sources import Env, as_env
from ._assemble import Default, Replay, Run


def bootstrapped_dqn(
    env: Env,
    *,
    hidden: Counts = (50, 50),
    learning_rate: Schedule = 1e-3,
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = None,
    gamma: Number = 0.99,
    n_steps: Counts = 1,
    target_period: Number = 4,
    num_heads: Count = 10,
    prior_scale: Number = 5.0,
    mask_probability: Number = 0.5,
    normalize: bool | str = False,
    prioritized: bool = False,
    capacity: Count = 50_000,
    num_envs: Count = Default(8),
    batch_size: Count = 64,
    warmup_steps: Number = 160,
    updates_per_step: Count = 1,
    update_period: Count = 1,
    key: Key,
) -> Run:
    """Bootstrapped DQN with randomized priors, tuned for sparse rewards of about 1."""
    env = as_env(env)
    net_key, prior_key, run_key = split(key, 3)

    @eqx.filter_vmap
    def make(key: Key) -> QNetwork:
        return QNetwork(env.observation_space, env.action_space, hidden=hidden, key=key)

    heads = as_count(num_heads, "num_heads")
    agent = BootstrappedDQN(
        make(split(net_key, heads)),
        make(split(prior_key, heads)),
        prior_scale=prior_scale,
        mask_probability=mask_probability,
        learning_rate=learning_rate,
        optimizer=optimizer,
        max_grad_norm=max_grad_norm,
        gamma=gamma,
        n_steps=n_steps,
        target_period=target_period,
    )
    replay = Replay(
        prioritized, capacity, batch_size, warmup_steps, updates_per_step, update_period
    )
    return replay.run(agent, env, normalize, num_envs, run_key)
