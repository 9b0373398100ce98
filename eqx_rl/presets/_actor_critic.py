"""The presets that learn continuous actions from replay."""

import functools

import optax

from ..agents._sac import SAC
from ..agents._td3 import TD3
from ..agents._xqc import XQC
from ..backend._random import split
from ..buffers._hindsight import RewardOf
from ..core._learner import Optimizer
from ..core._schedules import Schedule
from ..core._spaces import continuous_parts
from ..networks._actors import DeterministicActor, GaussianActor
from ..networks._critics import CriticEnsemble
from ..runs._sources import Env
from ..support._arguments import as_counts
from ..support._types import ComputeDtype, Count, Counts, Initializer, Key, Number, Tree
from ._assemble import Default, Preset, Run, values_up_to


def sac(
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
    tau: Number = 0.01,
    actor_period: Number = 1,
    temperature: Number = 1.0,
    num_critics: Count = 2,
    num_target_critics: Count | None = None,
    pessimistic_actor: bool = True,
    dropout: Number = 0.0,
    layer_norm: bool = False,
    hold_noise: Count = 64,
    normalize: bool | str = True,
    scale_rewards: bool | str = True,
    prioritized: bool = False,
    hindsight: RewardOf | None = None,
    capacity: Count = 100_000,
    frame_axis: Count | None = None,
    spare_frames: Number | None = None,
    num_envs: Count = Default(1),
    batch_size: Count = 128,
    warmup_steps: Number = 200,
    updates_per_step: Count = 1,
    update_period: Count = 1,
    agent_index: bool = False,
    key: Key,
) -> Run:
    """SAC with a learned temperature. For tasks the size of MuJoCo's, widen `hidden` to 256."""
    preset, (actor_key, critic_key, run_key) = Preset(locals()), split(key, 3)
    continuous_parts(preset.spaces[1], "SAC")
    actor = preset.build(GaussianActor, *preset.spaces, key=actor_key)
    critics = preset.build(CriticEnsemble, *preset.spaces, key=critic_key)
    return preset.replay_run(preset.build(SAC, actor, critics), run_key, **values_up_to(5))


_MANY_UPDATES: dict[str, Tree] = {
    "updates_per_step": 20,
    "actor_period": 20,
    "pessimistic_actor": False,
    "n_steps": 1,
    "tau": 0.005,
    "batch_size": 256,
    "learning_rate": 2e-3,
}


def redq(env: Env, *, key: Key, **settings: Tree) -> Run:
    """REDQ (Chen et al., 2021): 20 updates a step of 10 critics, with targets from a random 2.

    It takes the keywords of `sac`.
    """
    defaults: dict[str, Tree] = _MANY_UPDATES | {"num_critics": 10, "num_target_critics": 2}
    return sac(env, **defaults | settings, key=key)


def droq(env: Env, *, key: Key, **settings: Tree) -> Run:
    """DroQ (Hiraoka et al., 2022): 20 updates a step of 2 critics with dropout and layer norm.

    It takes the keywords of `sac`.
    """
    defaults: dict[str, Tree] = _MANY_UPDATES | {"dropout": 0.01, "layer_norm": True}
    return sac(env, **defaults | settings, key=key)


def xqc(
    env: Env,
    *,
    hidden: Counts = (64, 64, 64),
    actor_hidden: Counts | None = None,
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    learning_rate: Schedule | None = None,
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = None,
    gamma: Number = 0.99,
    n_steps: Counts | None = None,
    tau: Number | None = 0.01,
    pessimism: Number = 0.3,
    actor_period: Number = 3,
    temperature: Number = 0.01,
    target_entropy: Number | None = None,
    num_critics: Count = 2,
    num_atoms: Count | None = 101,
    batch_norm: bool = True,
    weight_norm: bool = True,
    scale_rewards: bool | str = True,
    hold_noise: Count = 64,
    normalize: bool | str = True,
    prioritized: bool = False,
    capacity: Count = 100_000,
    frame_axis: Count | None = None,
    spare_frames: Number | None = None,
    num_envs: Count = Default(1),
    batch_size: Count = 256,
    warmup_steps: Number = 4_000,
    updates_per_step: Count = 2,
    update_period: Count = 1,
    key: Key,
) -> Run:
    """XQC, with networks small enough for a CPU. `scale_rewards` puts it in `ScaledRewards`.

    The default rate falls from 0.002 to 0.0002 over 96,000 updates, which end at step 52,000, and
    then stays. The actor's layers are by default the critics', but at most 256 wide. So
    `hidden=(512,) * 4` gives the paper's networks; XQC's page in the manual has its other settings.
    """
    preset, (actor_key, critic_key, run_key) = Preset(locals()), split(key, 3)
    continuous_parts(preset.spaces[1], "XQC")
    if actor_hidden is None:
        actor_hidden = [min(width, 256) for width in as_counts(hidden, "hidden")]
    if num_atoms is not None and not scale_rewards:
        raise ValueError("The atoms need `scale_rewards`: leave it on, or pass `num_atoms=None`.")
    actor = preset.build(GaussianActor, *preset.spaces, hidden=actor_hidden, key=actor_key)
    critics = preset.build(CriticEnsemble, *preset.spaces, key=critic_key)
    return preset.replay_run(preset.build(XQC, actor, critics), run_key, **values_up_to(5))


_CROSSQ: dict[str, Tree] = {
    "hidden": (256, 256),
    "learning_rate": 1e-3,
    "optimizer": functools.partial(optax.adam, b1=0.5),
    "n_steps": 1,
    "tau": None,
    "pessimism": 1.0,
    "temperature": 1.0,
    "hold_noise": 1,
    "num_atoms": None,
    "weight_norm": False,
    "normalize": False,
    "scale_rewards": False,
    "warmup_steps": 5_000,
    "updates_per_step": 1,
}


def crossq(env: Env, *, key: Key, **settings: Tree) -> Run:
    """CrossQ (Bhatt et al., 2024): batch-normalised scalar critics, with no target networks.

    It takes the keywords of `xqc`. The paper has `hidden=(2048, 2048)`.
    """
    return xqc(env, **_CROSSQ | settings, key=key)


def td3(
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
    tau: Number = 0.01,
    actor_period: Number = 2,
    exploration_noise: Schedule | None = None,
    hold_noise: Count = 64,
    normalize: bool | str = True,
    scale_rewards: bool | str = True,
    prioritized: bool = False,
    hindsight: RewardOf | None = None,
    capacity: Count = 100_000,
    frame_axis: Count | None = None,
    spare_frames: Number | None = None,
    num_envs: Count = Default(1),
    batch_size: Count = 128,
    warmup_steps: Number = 1_000,
    updates_per_step: Count = 1,
    update_period: Count = 1,
    key: Key,
) -> Run:
    """TD3. For tasks the size of MuJoCo's, widen `hidden` to 256."""
    preset, (actor_key, critic_key, run_key) = Preset(locals()), split(key, 3)
    continuous_parts(preset.spaces[1], "TD3")
    actor = preset.build(DeterministicActor, *preset.spaces, key=actor_key)
    critics = preset.build(CriticEnsemble, *preset.spaces, key=critic_key)
    return preset.replay_run(preset.build(TD3, actor, critics), run_key, **values_up_to(5))
