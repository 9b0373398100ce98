"""The preset of PETS."""

from collections.abc import Callable

import optax

from ..agents._learned_model import DynamicsEnsemble
from ..agents._pets import PETS
from ..core._learner import Optimizer
from ..core._random import split
from ..core._schedules import Schedule
from ..core._spaces import Discrete
from ..core._types import Count, Counts, Key, Number
from ..planners._cem import CEM
from ..planners._icem import iCEM
from ..runs._sources import Env, as_env
from ._assemble import Default, Replay, Run


def pets(
    env: Env,
    *,
    reward: Callable[..., Number] | None = None,
    terminated: Callable[..., Number] | None = None,
    num_models: Count = 5,
    hidden: Counts = (64, 64),
    learning_rate: Schedule = 3e-3,
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = None,
    gamma: Number = 1.0,
    horizon: Count = 20,
    num_samples: Count = 64,
    num_elites: Count = 10,
    num_iterations: Count = 3,
    num_particles: Count = 4,
    prioritized: bool = False,
    capacity: Count = 100_000,
    num_envs: Count = Default(1),
    batch_size: Count = 64,
    warmup_steps: Number = 200,
    updates_per_step: Count = 4,
    update_period: Count = 1,
    key: Key,
) -> Run:
    """PETS, planning with iCEM, or with CEM if the actions are discrete.

    Give `terminated` for a task that can end, and `reward` if you know it.
    """
    env = as_env(env)
    model_key, run_key = split(key)
    model = DynamicsEnsemble(
        env.observation_space,
        env.action_space,
        num_models=num_models,
        hidden=hidden,
        reward=reward,
        terminated=terminated,
        key=model_key,
    )
    planner = (CEM if isinstance(env.action_space, Discrete) else iCEM)(
        env.action_space,
        horizon=horizon,
        num_samples=num_samples,
        num_elites=num_elites,
        num_iterations=num_iterations,
    )
    agent = PETS(
        model,
        planner,
        num_particles=num_particles,
        gamma=gamma,
        learning_rate=learning_rate,
        optimizer=optimizer,
        max_grad_norm=max_grad_norm,
    )
    replay = Replay(
        prioritized, capacity, batch_size, warmup_steps, updates_per_step, update_period
    )
    return replay.run(agent, env, False, num_envs, run_key)
