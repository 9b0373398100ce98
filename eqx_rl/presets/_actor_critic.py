"""The presets that learn continuous actions from replay."""

import functools
from typing import Any

import jax
import optax

from ..agents._sac import SAC
from ..agents._td3 import TD3
from ..agents._xqc import XQC
from ..backend._random import split
from ..buffers._hindsight import RewardOf
from ..networks._actors import DeterministicActor, GaussianActor
from ..networks._critics import CriticEnsemble
from ..networks._roles import Cell, EncoderFunction
from ..runs._environments import Env
from ..runs._off_policy import OffPolicyRun
from ..support._arguments import as_counts
from ..support._types import Activation, ComputeDtype, Count, Counts, Initializer, Key, Number
from ._settings import with_defaults
from ._task import Curious, Task, Wrap

_MANY_UPDATES = {
    "updates_per_step": 20,
    "actor_period": 20,
    "pessimistic_actor": False,
    "n_steps": 1,
    "tau": 0.005,
    "learning_rate": 2e-3,
}


def sac(
    env: Env,
    *,
    hidden: Counts = (64, 64),
    activation: Activation = jax.nn.relu,
    num_critics: Count = 2,
    dropout: Number = 0.0,
    layer_norm: bool = False,
    encoder: EncoderFunction | None = None,
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    recurrent: bool | Cell = False,
    normalize: bool | str = True,
    scale_rewards: bool | str = True,
    curiosity: Curious = False,
    wrap: Wrap | None = None,
    prioritized: bool = False,
    hindsight: RewardOf | None = None,
    capacity: Count = 100_000,
    frame_axis: Count | None = None,
    spare_frames: Number | None = None,
    num_envs: Count | None = None,
    batch_size: Count | None = None,
    warmup_steps: Number = 200,
    updates_per_step: Count = 1,
    update_period: Count = 1,
    agent_index: bool = False,
    key: Key,
    **settings: Any,
) -> OffPolicyRun[SAC, Any, Any]:
    """SAC with a learned temperature, by default on one environment. `settings` go to `SAC`.

    `dropout` and `layer_norm` are for the critics, and both networks share an `encoder`. For tasks
    the size of MuJoCo's, widen `hidden` to 256.

    By default `batch_size=128`. `recurrent` is as for `ppo`, and the default then becomes 8, which
    counts sequences.
    """
    task = Task(env, num_envs=num_envs, usual_num_envs=1, agent_index=agent_index)
    task.check_continuous("SAC")
    if batch_size is None:
        batch_size = 8 if recurrent else 128
    actor_key, critic_key, run_key = split(key, 3)
    options = task.network_options(
        encoder=encoder,
        recurrent=recurrent,
        conv_norm=conv_norm,
        weight_init=weight_init,
        compute_dtype=compute_dtype,
        key=key,
    )
    actor = GaussianActor(
        *task.spaces, hidden=hidden, activation=activation, **options, key=actor_key
    )
    critics = CriticEnsemble(
        *task.spaces,
        num_critics=num_critics,
        hidden=hidden,
        activation=activation,
        dropout=dropout,
        layer_norm=layer_norm,
        **options,
        key=critic_key,
    )
    agent = SAC(actor, critics, **settings)
    agent = task.wrap(
        agent,
        normalize=normalize,
        scale_rewards=scale_rewards,
        max_return=5,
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


def _with_many_updates(settings: dict[str, Any]) -> dict[str, Any]:
    batch_size = 8 if settings.get("recurrent") else 256
    return with_defaults(settings, **_MANY_UPDATES, batch_size=batch_size)


def redq(env: Env, *, key: Key, **settings: Any) -> OffPolicyRun[SAC, Any, Any]:
    """REDQ (Chen et al., 2021): 20 updates a step of 10 critics, with targets from a random 2.

    It takes the keywords of `sac`.
    """
    settings = with_defaults(_with_many_updates(settings), num_critics=10, num_target_critics=2)
    return sac(env, **settings, key=key)


def droq(env: Env, *, key: Key, **settings: Any) -> OffPolicyRun[SAC, Any, Any]:
    """DroQ (Hiraoka et al., 2022): 20 updates a step of 2 critics with dropout and layer norm.

    It takes the keywords of `sac`.
    """
    settings = with_defaults(_with_many_updates(settings), dropout=0.01, layer_norm=True)
    return sac(env, **settings, key=key)


def xqc(
    env: Env,
    *,
    hidden: Counts = (64, 64, 64),
    actor_hidden: Counts | None = None,
    activation: Activation = jax.nn.relu,
    num_critics: Count = 2,
    num_atoms: Count | None = 101,
    batch_norm: bool = True,
    weight_norm: bool = True,
    encoder: EncoderFunction | None = None,
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    recurrent: bool | Cell = False,
    normalize: bool | str = True,
    scale_rewards: bool | str | None = True,
    curiosity: Curious = False,
    wrap: Wrap | None = None,
    prioritized: bool = False,
    hindsight: RewardOf | None = None,
    capacity: Count = 100_000,
    frame_axis: Count | None = None,
    spare_frames: Number | None = None,
    num_envs: Count | None = None,
    batch_size: Count | None = None,
    warmup_steps: Number = 4_000,
    updates_per_step: Count = 2,
    update_period: Count = 1,
    agent_index: bool = False,
    key: Key,
    **settings: Any,
) -> OffPolicyRun[XQC, Any, Any]:
    """XQC, with networks small enough for a CPU, on one environment. `settings` go to `XQC`.

    The default rate falls from 0.002 to 0.0002 over 96,000 updates, which end at step 52,000, and
    then stays. The actor's layers are by default the critics', but at most 256 wide. So
    `hidden=(512,) * 4` gives the paper's networks; XQC's page in the manual has its other settings.
    `recurrent` is as for `sac`. Without it, the default `batch_size` is 256.
    """
    if num_atoms is not None and not scale_rewards:
        raise ValueError("The atoms need `scale_rewards`: leave it on, or pass `num_atoms=None`.")
    if actor_hidden is None:
        actor_hidden = [min(width, 256) for width in as_counts(hidden, "hidden")]
    task = Task(env, num_envs=num_envs, usual_num_envs=1, agent_index=agent_index)
    task.check_continuous("XQC")
    if batch_size is None:
        batch_size = 8 if recurrent else 256
    actor_key, critic_key, run_key = split(key, 3)
    options = task.network_options(
        encoder=encoder,
        recurrent=recurrent,
        conv_norm=conv_norm,
        weight_init=weight_init,
        compute_dtype=compute_dtype,
        key=key,
    )
    options |= {"activation": activation, "batch_norm": batch_norm, "weight_norm": weight_norm}
    actor = GaussianActor(*task.spaces, hidden=actor_hidden, **options, key=actor_key)
    critics = CriticEnsemble(
        *task.spaces,
        num_critics=num_critics,
        hidden=hidden,
        num_atoms=num_atoms,
        **options,
        key=critic_key,
    )
    agent = XQC(actor, critics, **settings)
    agent = task.wrap(
        agent,
        normalize=normalize,
        scale_rewards=scale_rewards,
        max_return=5,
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


def crossq(env: Env, *, key: Key, **settings: Any) -> OffPolicyRun[XQC, Any, Any]:
    """CrossQ (Bhatt et al., 2024): batch-normalised scalar critics, with no target networks.

    It takes the keywords of `xqc`. The paper has `hidden=(2048, 2048)`.
    """
    settings = with_defaults(
        settings,
        hidden=(256, 256),
        learning_rate=1e-3,
        optimizer=functools.partial(optax.adam, b1=0.5),
        n_steps=1,
        tau=None,
        pessimism=1.0,
        temperature=1.0,
        hold_noise=1,
        num_atoms=None,
        weight_norm=False,
        normalize=False,
        scale_rewards=None,
        warmup_steps=5_000,
        updates_per_step=1,
    )
    return xqc(env, **settings, key=key)


def td3(
    env: Env,
    *,
    hidden: Counts = (64, 64),
    activation: Activation = jax.nn.relu,
    num_critics: Count = 2,
    dropout: Number = 0.0,
    layer_norm: bool = False,
    encoder: EncoderFunction | None = None,
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    recurrent: bool | Cell = False,
    normalize: bool | str = True,
    scale_rewards: bool | str = True,
    curiosity: Curious = False,
    wrap: Wrap | None = None,
    prioritized: bool = False,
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
) -> OffPolicyRun[TD3, Any, Any]:
    """TD3, with the networks and sizes of `sac`. `settings` go to `TD3`."""
    task = Task(env, num_envs=num_envs, usual_num_envs=1, agent_index=agent_index)
    task.check_continuous("TD3")
    if batch_size is None:
        batch_size = 8 if recurrent else 128
    actor_key, critic_key, run_key = split(key, 3)
    options = task.network_options(
        encoder=encoder,
        recurrent=recurrent,
        conv_norm=conv_norm,
        weight_init=weight_init,
        compute_dtype=compute_dtype,
        key=key,
    )
    actor = DeterministicActor(
        *task.spaces, hidden=hidden, activation=activation, **options, key=actor_key
    )
    critics = CriticEnsemble(
        *task.spaces,
        num_critics=num_critics,
        hidden=hidden,
        activation=activation,
        dropout=dropout,
        layer_norm=layer_norm,
        **options,
        key=critic_key,
    )
    agent = TD3(actor, critics, **settings)
    agent = task.wrap(
        agent,
        normalize=normalize,
        scale_rewards=scale_rewards,
        max_return=5,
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
