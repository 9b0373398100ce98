"""The presets of DQN and its relatives."""

import equinox as eqx
import optax

from ..agents._bootstrapped_dqn import BootstrappedDQN
from ..agents._categorical_dqn import CategoricalDQN
from ..agents._dqn import DQN
from ..agents._quantile_dqn import QuantileDQN
from ..backend._random import split
from ..buffers._hindsight import RewardOf
from ..core._learner import Optimizer
from ..core._schedules import Schedule
from ..core._spaces import refuse_composite
from ..networks._network import DefaultWidths
from ..networks._roles import Cell
from ..networks._values import QNetwork
from ..runs._sources import Env
from ..support._arguments import as_count
from ..support._types import ComputeDtype, Count, Counts, Initializer, Key, Number
from ._assemble import Default, Preset, Run, scales_to_fit, values_up_to

_ATOMS_END = 100.0
_RECURRENT_DQN = {"hidden": (64,), "batch_size": 8}


def dqn(
    env: Env,
    *,
    hidden: Counts = DefaultWidths((64, 64)),
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    learning_rate: Schedule = 5e-4,
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = None,
    gamma: Number = 0.99,
    n_steps: Counts | None = None,
    target_period: Number = 50,
    epsilon: Schedule | None = None,
    dueling: bool = True,
    hold_noise: Count = 64,
    normalize: bool | str = True,
    scale_rewards: bool | str = True,
    prioritized: bool = True,
    hindsight: RewardOf | None = None,
    capacity: Count = 100_000,
    frame_axis: Count | None = None,
    spare_frames: Number | None = None,
    num_envs: Count = Default(8),
    batch_size: Count = Default(64),
    warmup_steps: Number = 1_000,
    updates_per_step: Count = 1,
    update_period: Count = 1,
    recurrent: bool | Cell = False,
    sequence_length: Count | None = None,
    burn_in: Count | None = None,
    stride: Count | None = None,
    priority_mix: Number | None = None,
    agent_index: bool = False,
    key: Key,
) -> Run:
    """Dueling, double DQN with 6-step returns and prioritized replay.

    `recurrent` is as for `ppo`. The defaults then become `hidden=(64,)` and `batch_size=8`, which
    counts sequences.
    """
    preset, (net_key, run_key) = Preset(locals(), _RECURRENT_DQN), split(key)
    refuse_composite(preset.spaces[1], "DQN")
    network = preset.build(QNetwork, *preset.spaces, encoder=preset.memory(key), key=net_key)
    return preset.replay_run(preset.build(DQN, network), run_key, **values_up_to(20))


def rainbow(
    env: Env,
    *,
    hidden: Counts = (64, 64),
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    learning_rate: Schedule = 1e-3,
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = None,
    gamma: Number = 0.99,
    n_steps: Counts | None = None,
    target_period: Number = 50,
    epsilon: Schedule | None = None,
    num_atoms: Count = 51,
    v_min: Number | None = None,
    v_max: Number | None = None,
    hold_noise: Count = 64,
    normalize: bool | str = True,
    scale_rewards: bool | None = None,
    prioritized: bool = True,
    capacity: Count = 100_000,
    frame_axis: Count | None = None,
    spare_frames: Number | None = None,
    num_envs: Count = Default(8),
    batch_size: Count = 64,
    warmup_steps: Number = 1_000,
    updates_per_step: Count = 1,
    update_period: Count = 1,
    key: Key,
) -> Run:
    """Rainbow: categorical values, noisy layers, dueling, double, 6-step and prioritized replay.

    By default the rewards are scaled so that the returns fit atoms from -100 to 100. With `v_min`
    or `v_max` they are not, and the range is in the task's units.
    """
    scale_rewards = scales_to_fit(scale_rewards, v_min=v_min, v_max=v_max)
    v_min = -_ATOMS_END if v_min is None else v_min
    v_max = _ATOMS_END if v_max is None else v_max
    preset, (net_key, run_key) = Preset(locals()), split(key)
    refuse_composite(preset.spaces[1], "Rainbow")
    network = preset.build(QNetwork, *preset.spaces, dueling=True, noisy=True, key=net_key)
    return preset.replay_run(
        preset.build(CategoricalDQN, network), run_key, **values_up_to(_ATOMS_END)
    )


def quantile_dqn(
    env: Env,
    *,
    hidden: Counts = (64, 64),
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    learning_rate: Schedule = 1e-3,
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = None,
    gamma: Number = 0.99,
    n_steps: Counts | None = None,
    target_period: Number = 50,
    epsilon: Schedule | None = None,
    num_atoms: Count = 16,
    hold_noise: Count = 64,
    normalize: bool | str = True,
    scale_rewards: bool | str = True,
    prioritized: bool = True,
    capacity: Count = 100_000,
    frame_axis: Count | None = None,
    spare_frames: Number | None = None,
    num_envs: Count = Default(8),
    batch_size: Count = 64,
    warmup_steps: Number = 1_000,
    updates_per_step: Count = 1,
    update_period: Count = 1,
    key: Key,
) -> Run:
    """Dueling, double QR-DQN with 6-step returns and prioritized replay."""
    preset, (net_key, run_key) = Preset(locals()), split(key)
    refuse_composite(preset.spaces[1], "QuantileDQN")
    network = preset.build(QNetwork, *preset.spaces, dueling=True, key=net_key)
    return preset.replay_run(preset.build(QuantileDQN, network), run_key, **values_up_to(20))


def bootstrapped_dqn(
    env: Env,
    *,
    hidden: Counts = (50, 50),
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    learning_rate: Schedule = 1e-3,
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = None,
    gamma: Number = 0.99,
    n_steps: Counts = 1,
    target_period: Number = 4,
    num_heads: Count = 10,
    prior_scale: Number = 5.0,
    mask_probability: Number = 0.5,
    normalize: bool | str = True,
    scale_rewards: bool | str = True,
    prioritized: bool = False,
    capacity: Count = 50_000,
    frame_axis: Count | None = None,
    spare_frames: Number | None = None,
    num_envs: Count = Default(8),
    batch_size: Count = 64,
    warmup_steps: Number = 160,
    updates_per_step: Count = 1,
    update_period: Count = 1,
    key: Key,
) -> Run:
    """Bootstrapped DQN with randomized priors, tuned for sparse rewards.

    The rewards are scaled so that a prize is 1, which is the unit of `prior_scale`. If a small
    gain hides a far larger one, pass `scale_rewards=False`, and `prior_scale` in the task's units.
    """
    preset, (*keys, run_key) = Preset(locals()), split(key, 3)
    refuse_composite(preset.spaces[1], "BootstrappedDQN")
    make = eqx.filter_vmap(lambda key: preset.build(QNetwork, *preset.spaces, key=key))
    heads, priors = (make(split(key, as_count(num_heads, "num_heads"))) for key in keys)
    agent = preset.build(BootstrappedDQN, heads, priors)
    return preset.replay_run(agent, run_key, max_return=1, by="prize")
