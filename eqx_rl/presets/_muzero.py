"""The preset of MuZero."""

import optax

from ..agents._muzero import MuZero
from ..core._learner import Optimizer
from ..core._random import split
from ..core._schedules import Schedule
from ..core._types import Count, Counts, Key, Number
from ..networks._latent import LatentDynamics, Prediction, Representation
from ..planners._tree_search import TreeSearch
from ..runs._sources import Env, as_env
from ._assemble import Default, Replay, Run


def muzero(
    env: Env,
    *,
    hidden: Counts = (64, 64),
    latent_size: Count = 32,
    num_bins: Count = 7,
    num_simulations: Count = 8,
    num_samples: Count = 8,
    puct: bool = False,
    value_scale: Number = 0.02,
    learning_rate: Schedule = 2e-3,
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = 5.0,
    gamma: Number = 0.99,
    unroll_steps: Count = 3,
    n_steps: Count = 5,
    max_reward: Number = 20.0,
    max_value: Number = 1_000.0,
    value_weight: Number = 1.0,
    consistency_weight: Number = 1.0,
    entropy_weight: Number = 0.01,
    fresh_values: bool = True,
    reanalyze: Number = 0.0,
    normalize: bool | str = True,
    prioritized: bool = False,
    capacity: Count = 20_000,
    num_envs: Count = Default(16),
    batch_size: Count = 128,
    warmup_steps: Number = 2_000,
    updates_per_step: Count = 1,
    update_period: Count = 1,
    key: Key,
) -> Run:
    """MuZero with Gumbel search, for discrete or continuous actions."""
    env = as_env(env)
    *keys, run_key = split(key, 4)
    actions, sizes = env.action_space, {"latent_size": latent_size, "hidden": hidden}
    agent = MuZero(
        Representation(env.observation_space, **sizes, key=keys[0]),
        LatentDynamics(actions, **sizes, key=keys[1]),
        Prediction(actions, **sizes, num_bins=num_bins, key=keys[2]),
        TreeSearch(
            actions,
            num_simulations=num_simulations,
            num_samples=num_samples,
            puct=puct,
            value_scale=value_scale,
        ),
        learning_rate=learning_rate,
        optimizer=optimizer,
        max_grad_norm=max_grad_norm,
        gamma=gamma,
        unroll_steps=unroll_steps,
        n_steps=n_steps,
        max_reward=max_reward,
        max_value=max_value,
        value_weight=value_weight,
        consistency_weight=consistency_weight,
        entropy_weight=entropy_weight,
        fresh_values=fresh_values,
        reanalyze=reanalyze,
    )
    replay = Replay(
        prioritized, capacity, batch_size, warmup_steps, updates_per_step, update_period
    )
    return replay.run(agent, env, normalize, num_envs, run_key)
