"""The presets that plan on a learned model."""

from collections.abc import Callable

import optax

from ..agents._learned_model import DynamicsEnsemble
from ..agents._muzero import MuZero
from ..agents._pets import PETS
from ..backend._random import split
from ..core._learner import Optimizer
from ..core._schedules import Schedule
from ..core._spaces import Discrete, refuse_composite
from ..networks._latent import LatentDynamics, Prediction, Representation
from ..planners._cem import CEM
from ..planners._icem import iCEM
from ..planners._tree_search import TreeSearch
from ..runs._sources import Env
from ..support._types import Count, Counts, Initializer, Key, Number
from ._assemble import Default, Preset, Run, scales_to_fit, values_up_to

_MUZERO_RETURN = 100.0  # The size of the largest scaled return, which may be one reward.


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
    preset, (model_key, run_key) = Preset(locals()), split(key)
    refuse_composite(preset.spaces[1], "PETS")
    model, actions = preset.build(DynamicsEnsemble, *preset.spaces, key=model_key), preset.spaces[1]
    planner = preset.build(CEM if isinstance(actions, Discrete) else iCEM, actions)
    return preset.replay_run(preset.build(PETS, model, planner), run_key)


def muzero(
    env: Env,
    *,
    hidden: Counts = (64, 64),
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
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
    max_reward: Number | None = None,
    max_value: Number | None = None,
    value_weight: Number = 1.0,
    consistency_weight: Number = 1.0,
    entropy_weight: Number = 0.01,
    fresh_values: bool = True,
    reanalyze: Number = 0.0,
    normalize: bool | str = True,
    scale_rewards: bool | None = None,
    prioritized: bool = False,
    capacity: Count = 20_000,
    num_envs: Count = Default(16),
    batch_size: Count = 128,
    warmup_steps: Number = 2_000,
    updates_per_step: Count = 1,
    update_period: Count = 1,
    key: Key,
) -> Run:
    """MuZero with Gumbel search, for discrete or continuous actions.

    `conv_norm` and `weight_init` are for its `Representation`. By default the rewards are scaled
    to fit the logits. With `max_reward` or `max_value` they are not, and those are in their units.
    """
    scale_rewards = scales_to_fit(scale_rewards, max_reward=max_reward, max_value=max_value)
    if scale_rewards:
        max_reward = _MUZERO_RETURN
        max_value = 2 * _MUZERO_RETURN
    preset, (*keys, run_key) = Preset(locals()), split(key, 4)
    refuse_composite(preset.spaces[1], "MuZero")
    observations, actions = preset.spaces
    parts = (Representation, observations), (LatentDynamics, actions), (Prediction, actions)
    networks = [preset.build(*part, key=key) for part, key in zip(parts, keys)]
    agent = preset.build(MuZero, *networks, preset.build(TreeSearch, actions))
    return preset.replay_run(agent, run_key, **values_up_to(_MUZERO_RETURN))
