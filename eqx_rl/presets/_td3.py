"""The preset of TD3."""

import optax

from ..agents._td3 import TD3
from ..core._learner import Optimizer
from ..core._random import split
from ..core._schedules import Schedule
from ..core._types import Count, Counts, Key, Number
from ..networks._actors import DeterministicActor
from ..networks._critics import CriticEnsemble
from ..runs._sources import Env, as_env
from ._assemble import Default, Replay, Run


def td3(
    env: Env,
    *,
    hidden: Counts = (64, 64),
    learning_rate: Schedule = 2e-3,
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = None,
    gamma: Number = 0.99,
    n_steps: Counts = 1,
    tau: Number = 0.005,
    actor_period: Number = 2,
    exploration_noise: Schedule = 0.1,
    normalize: bool | str = False,
    prioritized: bool = False,
    capacity: Count = 100_000,
    num_envs: Count = Default(1),
    batch_size: Count = 256,
    warmup_steps: Number = 1_000,
    updates_per_step: Count = 1,
    update_period: Count = 1,
    key: Key,
) -> Run:
    """TD3. For tasks the size of MuJoCo's, widen `hidden` to 256."""
    env = as_env(env)
    actor_key, critic_key, run_key = split(key, 3)
    spaces = env.observation_space, env.action_space
    actor = DeterministicActor(*spaces, hidden=hidden, key=actor_key)
    critics = CriticEnsemble(*spaces, hidden=hidden, key=critic_key)
    agent = TD3(
        actor,
        critics,
        learning_rate=learning_rate,
        optimizer=optimizer,
        max_grad_norm=max_grad_norm,
        gamma=gamma,
        n_steps=n_steps,
        tau=tau,
        actor_period=actor_period,
        exploration_noise=exploration_noise,
    )
    replay = Replay(
        prioritized, capacity, batch_size, warmup_steps, updates_per_step, update_period
    )
    return replay.run(agent, env, normalize, num_envs, run_key)
