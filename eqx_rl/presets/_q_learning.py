"""The presets of DQN and its relatives."""

from typing import Any

import equinox as eqx
import jax

from ..agents._bootstrapped_dqn import BootstrappedDQN
from ..agents._categorical_dqn import CategoricalDQN
from ..agents._dqn import DQN
from ..agents._quantile_dqn import QuantileDQN
from ..backend._random import split
from ..buffers._hindsight import RewardOf
from ..networks._network import QNetwork
from ..networks._roles import Cell, EncoderFunction
from ..runs._environments import Env
from ..runs._off_policy import OffPolicyRun
from ..support._arguments import as_count
from ..support._types import Activation, ComputeDtype, Count, Counts, Initializer, Key, Number
from ._task import Curious, Task, Wrap

_ATOMS_END = 100.0


def dqn(
    env: Env,
    *,
    hidden: Counts | None = None,
    activation: Activation = jax.nn.relu,
    layer_norm: bool = False,
    dueling: bool = True,
    encoder: EncoderFunction | None = None,
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    recurrent: bool | Cell = False,
    normalize: bool | str = True,
    scale_rewards: bool | str = True,
    curiosity: Curious = False,
    wrap: Wrap | None = None,
    prioritized: bool = True,
    hindsight: RewardOf | None = None,
    capacity: Count = 100_000,
    frame_axis: Count | None = None,
    spare_frames: Number | None = None,
    num_envs: Count | None = None,
    batch_size: Count | None = None,
    warmup_steps: Number = 1_000,
    updates_per_step: Count = 1,
    update_period: Count = 1,
    agent_index: bool = False,
    key: Key,
    **settings: Any,
) -> OffPolicyRun[DQN, Any, Any]:
    """Dueling, double DQN with 6-step returns and prioritized replay. `settings` go to `DQN`.

    By default `hidden=(64, 64)`, `num_envs=8` and `batch_size=64`. `recurrent` is as for `ppo`. The
    defaults then become `hidden=(64,)` and `batch_size=8`, which counts sequences.
    """
    task = Task(env, num_envs=num_envs, usual_num_envs=8, agent_index=agent_index)
    task.check_single_action("DQN")
    network_key, run_key = split(key)
    if hidden is None:
        hidden = (64,) if recurrent else (64, 64)
    if batch_size is None:
        batch_size = 8 if recurrent else 64
    options = task.network_options(
        encoder=encoder,
        recurrent=recurrent,
        conv_norm=conv_norm,
        weight_init=weight_init,
        compute_dtype=compute_dtype,
        key=key,
    )
    network = QNetwork(
        *task.spaces,
        hidden=hidden,
        activation=activation,
        layer_norm=layer_norm,
        dueling=dueling,
        **options,
        key=network_key,
    )
    agent = DQN(network, **settings)
    agent = task.wrap(
        agent,
        normalize=normalize,
        scale_rewards=scale_rewards,
        max_return=20,
        curiosity=curiosity,
        wrap=wrap,
        key=key,
    )
    buffer = task.buffer(
        agent,
        capacity,
        prioritized=prioritized,
        hindsight=hindsight,
        frame_axis=frame_axis,
        spare_frames=spare_frames,
    )
    return OffPolicyRun(
        agent,
        task.env,
        buffer,
        batch_size=batch_size,
        warmup_steps=warmup_steps,
        updates_per_step=updates_per_step,
        update_period=update_period,
        key=run_key,
    )


def rainbow(
    env: Env,
    *,
    hidden: Counts | None = None,
    activation: Activation = jax.nn.relu,
    layer_norm: bool = False,
    num_atoms: Count = 51,
    v_min: Number | None = None,
    v_max: Number | None = None,
    encoder: EncoderFunction | None = None,
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    recurrent: bool | Cell = False,
    normalize: bool | str = True,
    scale_rewards: bool | None = None,
    curiosity: Curious = False,
    wrap: Wrap | None = None,
    prioritized: bool = True,
    hindsight: RewardOf | None = None,
    capacity: Count = 100_000,
    frame_axis: Count | None = None,
    spare_frames: Number | None = None,
    num_envs: Count | None = None,
    batch_size: Count | None = None,
    warmup_steps: Number = 1_000,
    updates_per_step: Count = 1,
    update_period: Count = 1,
    agent_index: bool = False,
    key: Key,
    **settings: Any,
) -> OffPolicyRun[CategoricalDQN, Any, Any]:
    """Rainbow: categorical values, noisy layers, dueling, double, 6-step and prioritized replay.

    By default the rewards are scaled so that the returns fit atoms from -100 to 100. With `v_min`
    or `v_max` they are not, and the range is in the task's units. The sizes are those of `dqn`, and
    `settings` go to `CategoricalDQN`.
    """
    scale_rewards = Task.scales_to_fit(scale_rewards, v_min=v_min, v_max=v_max)
    if v_min is None:
        v_min = -_ATOMS_END
    if v_max is None:
        v_max = _ATOMS_END
    task = Task(env, num_envs=num_envs, usual_num_envs=8, agent_index=agent_index)
    task.check_single_action("Rainbow")
    network_key, run_key = split(key)
    if hidden is None:
        hidden = (64,) if recurrent else (64, 64)
    if batch_size is None:
        batch_size = 8 if recurrent else 64
    options = task.network_options(
        encoder=encoder,
        recurrent=recurrent,
        conv_norm=conv_norm,
        weight_init=weight_init,
        compute_dtype=compute_dtype,
        key=key,
    )
    network = QNetwork(
        *task.spaces,
        hidden=hidden,
        activation=activation,
        layer_norm=layer_norm,
        num_atoms=num_atoms,
        dueling=True,
        noisy=True,
        **options,
        key=network_key,
    )
    agent = CategoricalDQN(network, v_min=v_min, v_max=v_max, **settings)
    agent = task.wrap(
        agent,
        normalize=normalize,
        scale_rewards=scale_rewards,
        max_return=_ATOMS_END,
        curiosity=curiosity,
        wrap=wrap,
        key=key,
    )
    buffer = task.buffer(
        agent,
        capacity,
        prioritized=prioritized,
        hindsight=hindsight,
        frame_axis=frame_axis,
        spare_frames=spare_frames,
    )
    return OffPolicyRun(
        agent,
        task.env,
        buffer,
        batch_size=batch_size,
        warmup_steps=warmup_steps,
        updates_per_step=updates_per_step,
        update_period=update_period,
        key=run_key,
    )


def quantile_dqn(
    env: Env,
    *,
    hidden: Counts | None = None,
    activation: Activation = jax.nn.relu,
    layer_norm: bool = False,
    num_atoms: Count = 16,
    encoder: EncoderFunction | None = None,
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    recurrent: bool | Cell = False,
    normalize: bool | str = True,
    scale_rewards: bool | str = True,
    curiosity: Curious = False,
    wrap: Wrap | None = None,
    prioritized: bool = True,
    hindsight: RewardOf | None = None,
    capacity: Count = 100_000,
    frame_axis: Count | None = None,
    spare_frames: Number | None = None,
    num_envs: Count | None = None,
    batch_size: Count | None = None,
    warmup_steps: Number = 1_000,
    updates_per_step: Count = 1,
    update_period: Count = 1,
    agent_index: bool = False,
    key: Key,
    **settings: Any,
) -> OffPolicyRun[QuantileDQN, Any, Any]:
    """Dueling, double QR-DQN, with the sizes of `dqn`. `settings` go to `QuantileDQN`."""
    task = Task(env, num_envs=num_envs, usual_num_envs=8, agent_index=agent_index)
    task.check_single_action("QuantileDQN")
    network_key, run_key = split(key)
    if hidden is None:
        hidden = (64,) if recurrent else (64, 64)
    if batch_size is None:
        batch_size = 8 if recurrent else 64
    options = task.network_options(
        encoder=encoder,
        recurrent=recurrent,
        conv_norm=conv_norm,
        weight_init=weight_init,
        compute_dtype=compute_dtype,
        key=key,
    )
    network = QNetwork(
        *task.spaces,
        hidden=hidden,
        activation=activation,
        layer_norm=layer_norm,
        num_atoms=num_atoms,
        dueling=True,
        **options,
        key=network_key,
    )
    agent = QuantileDQN(network, **settings)
    agent = task.wrap(
        agent,
        normalize=normalize,
        scale_rewards=scale_rewards,
        max_return=20,
        curiosity=curiosity,
        wrap=wrap,
        key=key,
    )
    buffer = task.buffer(
        agent,
        capacity,
        prioritized=prioritized,
        hindsight=hindsight,
        frame_axis=frame_axis,
        spare_frames=spare_frames,
    )
    return OffPolicyRun(
        agent,
        task.env,
        buffer,
        batch_size=batch_size,
        warmup_steps=warmup_steps,
        updates_per_step=updates_per_step,
        update_period=update_period,
        key=run_key,
    )


def bootstrapped_dqn(
    env: Env,
    *,
    hidden: Counts = (50, 50),
    activation: Activation = jax.nn.relu,
    num_heads: Count = 10,
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    normalize: bool | str = True,
    scale_rewards: bool | str = True,
    curiosity: Curious = False,
    wrap: Wrap | None = None,
    prioritized: bool = False,
    capacity: Count = 50_000,
    frame_axis: Count | None = None,
    spare_frames: Number | None = None,
    num_envs: Count | None = None,
    batch_size: Count = 64,
    warmup_steps: Number = 160,
    updates_per_step: Count = 1,
    update_period: Count = 1,
    agent_index: bool = False,
    key: Key,
    **settings: Any,
) -> OffPolicyRun[BootstrappedDQN, Any, Any]:
    """Bootstrapped DQN with randomized priors, tuned for sparse rewards, on 8 environments.

    The rewards are scaled so that a prize is 1, which is the unit of `prior_scale`. If a small
    gain hides a far larger one, pass `scale_rewards=False`, and `prior_scale` in the task's units.
    `settings` go to `BootstrappedDQN`.
    """
    task = Task(env, num_envs=num_envs, usual_num_envs=8, agent_index=agent_index)
    task.check_single_action("BootstrappedDQN")
    heads_key, priors_key, run_key = split(key, 3)
    num_heads = as_count(num_heads, "num_heads")

    @eqx.filter_vmap
    def networks(key: Key) -> QNetwork:
        return QNetwork(
            *task.spaces,
            hidden=hidden,
            activation=activation,
            conv_norm=conv_norm,
            weight_init=weight_init,
            compute_dtype=compute_dtype,
            key=key,
        )

    heads = networks(split(heads_key, num_heads))
    priors = networks(split(priors_key, num_heads))
    agent = BootstrappedDQN(heads, priors, **settings)
    agent = task.wrap(
        agent,
        normalize=normalize,
        scale_rewards=scale_rewards,
        max_return=1,
        by="prize",
        curiosity=curiosity,
        wrap=wrap,
        key=key,
    )
    buffer = task.buffer(
        agent, capacity, prioritized=prioritized, frame_axis=frame_axis, spare_frames=spare_frames
    )
    return OffPolicyRun(
        agent,
        task.env,
        buffer,
        batch_size=batch_size,
        warmup_steps=warmup_steps,
        updates_per_step=updates_per_step,
        update_period=update_period,
        key=run_key,
    )
