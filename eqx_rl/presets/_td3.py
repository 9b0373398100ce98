"""The preset of TD3."""

from typing import Any

from ..agents._td3 import TD3
from ..core._random import split
from ..core._schedules import Schedule
from ..core._types import Count, Key, Number
from ..networks._actors import DeterministicActor
from ..networks._critics import CriticEnsemble
from ._assemble import Default, Run, as_env, assemble


def td3(
    env: Any,
    *,
    hidden: Any = (64, 64),
    learning_rate: Schedule = 2e-3,
    gamma: Number = 0.99,
    n_steps: Any = 1,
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
        gamma=gamma,
        n_steps=n_steps,
        tau=tau,
        actor_period=actor_period,
        exploration_noise=exploration_noise,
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
