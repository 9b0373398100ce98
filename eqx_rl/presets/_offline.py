"""The presets that learn from recorded steps.

`env` gives the spaces, so it may also be a Minari dataset.
"""

import optax

from ..agents._bc import BC
from ..agents._iql import IQL
from ..agents._td3 import TD3
from ..backend._random import split
from ..buffers._base import AbstractBuffer
from ..core._learner import Optimizer
from ..core._schedules import Schedule
from ..core._spaces import continuous_parts
from ..networks._actors import DeterministicActor, GaussianActor
from ..networks._critics import CriticEnsemble
from ..networks._values import ValueNetwork
from ..runs._offline import OfflineRun
from ..runs._sources import Env
from ..support._types import ComputeDtype, Count, Counts, Initializer, Key, Number
from ._assemble import Preset, values_up_to


def bc(
    env: Env,
    buffer: AbstractBuffer,
    *,
    hidden: Counts = (64, 64),
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    learning_rate: Schedule = 1e-3,
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = None,
    normalize: bool | str = True,
    batch_size: Count = 256,
    key: Key,
) -> OfflineRun:
    """Behaviour cloning: by squared error if all actions are continuous, else by likelihood."""
    preset, (actor_key, run_key) = Preset(locals()), split(key)
    actor = preset.actor(DeterministicActor, key=actor_key)
    return preset.offline_run(preset.build(BC, actor), run_key)


def iql(
    env: Env,
    buffer: AbstractBuffer,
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
    tau: Number = 0.005,
    expectile: Number = 0.7,
    beta: Number = 3.0,
    min_std: Number = 0.05,
    layer_norm: bool = True,
    normalize: bool | str = True,
    scale_rewards: bool | str = True,
    batch_size: Count = 256,
    key: Key,
) -> OfflineRun:
    """IQL, with a Gaussian actor, so that it explores if it goes on online."""
    preset, (actor_key, critic_key, value_key, run_key) = Preset(locals()), split(key, 4)
    continuous_parts(preset.spaces[1], "IQL")
    actor = preset.build(GaussianActor, *preset.spaces, key=actor_key)
    critics = preset.build(CriticEnsemble, *preset.spaces, key=critic_key)
    value = preset.build(ValueNetwork, preset.spaces[0], key=value_key)
    return preset.offline_run(
        preset.build(IQL, actor, critics, value), run_key, **values_up_to(100)
    )


def td3_bc(
    env: Env,
    buffer: AbstractBuffer,
    *,
    hidden: Counts = (64, 64),
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    learning_rate: Schedule = 1e-3,
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = None,
    gamma: Number = 0.99,
    n_steps: Counts = 1,
    tau: Number = 0.005,
    actor_period: Number = 2,
    bc_alpha: Number = 50.0,
    normalize_bc: bool = True,
    layer_norm: bool = True,
    normalize: bool | str = True,
    scale_rewards: bool | str = True,
    batch_size: Count = 256,
    key: Key,
) -> OfflineRun:
    """TD3+BC. The paper's loss is `bc_alpha=2.5, normalize_bc=False`."""
    preset, (actor_key, critic_key, run_key) = Preset(locals()), split(key, 3)
    continuous_parts(preset.spaces[1], "TD3+BC")
    actor = preset.build(DeterministicActor, *preset.spaces, key=actor_key)
    critics = preset.build(CriticEnsemble, *preset.spaces, key=critic_key)
    # If it goes on online, it has a good policy to stay near.
    agent = preset.build(TD3, actor, critics, exploration_noise=0.1, hold_noise=1)
    return preset.offline_run(agent, run_key, **values_up_to(100))
