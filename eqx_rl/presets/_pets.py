"""The preset of PETS."""

from collections.abc import Callable
from typing import Any

from ..agents._learned_model import DynamicsEnsemble
from ..agents._pets import PETS
from ..core._random import split
from ..core._schedules import Schedule
from ..core._spaces import Discrete
from ..core._types import Count, Key, Number
from ..planners._cem import CEM
from ..planners._icem import iCEM
from ._assemble import Default, Run, as_env, assemble


def pets(
    env: Any,
    *,
    reward: Callable[..., Any] | None = None,
    terminated: Callable[..., Any] | None = None,
    num_models: Count = 5,
    hidden: Any = (64, 64),
    learning_rate: Schedule = 3e-3,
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
        model, planner, num_particles=num_particles, gamma=gamma, learning_rate=learning_rate
    )
    return assemble(
        agent,
        env,
        normalize=False,
        prioritized=prioritized,
        capacity=capacity,
        num_envs=num_envs,
        batch_size=batch_size,
        warmup_steps=warmup_steps,
        updates_per_step=updates_per_step,
        key=run_key,
    )
