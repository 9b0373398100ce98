"""The presets that learn from recorded steps.

`env` gives the spaces, so it may also be a Minari dataset.
"""

from typing import Any

from ..agents._bc import BC
from ..agents._iql import IQL
from ..agents._td3 import TD3
from ..backend._random import split
from ..buffers._base import AbstractBuffer
from ..networks._actors import DeterministicActor, GaussianActor
from ..networks._critics import CriticEnsemble
from ..networks._network import ValueNetwork
from ..networks._roles import EncoderFunction
from ..runs._environments import Env
from ..runs._offline import OfflineRun
from ..support._types import ComputeDtype, Count, Counts, Initializer, Key, Number
from ._settings import with_defaults
from ._task import Task, Wrap


def bc(
    env: Env,
    buffer: AbstractBuffer,
    *,
    hidden: Counts = (64, 64),
    encoder: EncoderFunction | None = None,
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    normalize: bool | str = True,
    wrap: Wrap | None = None,
    batch_size: Count = 256,
    key: Key,
    **settings: Any,
) -> OfflineRun[BC]:
    """Behaviour cloning: by squared error if all actions are continuous, else by likelihood.

    `settings` go to `BC`.
    """
    task = Task(env, data=buffer)
    actor_key, run_key = split(key)
    options = task.network_options(
        encoder=encoder,
        conv_norm=conv_norm,
        weight_init=weight_init,
        compute_dtype=compute_dtype,
        key=key,
    )
    kind = task.actor_class(if_continuous=DeterministicActor)
    actor = kind(*task.spaces, hidden=hidden, **options, key=actor_key)
    agent = BC(actor, **settings)
    agent = task.wrap(agent, normalize=normalize, wrap=wrap)
    return OfflineRun(agent, buffer, batch_size=batch_size, env=task.env, key=run_key)


def iql(
    env: Env,
    buffer: AbstractBuffer,
    *,
    hidden: Counts = (64, 64),
    min_std: Number = 0.05,
    layer_norm: bool = True,
    encoder: EncoderFunction | None = None,
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    normalize: bool | str = True,
    scale_rewards: bool | str = True,
    wrap: Wrap | None = None,
    batch_size: Count = 256,
    key: Key,
    **settings: Any,
) -> OfflineRun[IQL]:
    """IQL, with a Gaussian actor, so that it explores if it goes on online.

    `settings` go to `IQL`.
    """
    task = Task(env, data=buffer)
    task.check_continuous("IQL")
    actor_key, critic_key, value_key, run_key = split(key, 4)
    options = task.network_options(
        encoder=encoder,
        conv_norm=conv_norm,
        weight_init=weight_init,
        compute_dtype=compute_dtype,
        key=key,
    )
    actor = GaussianActor(*task.spaces, hidden=hidden, min_std=min_std, **options, key=actor_key)
    options |= {"hidden": hidden, "layer_norm": layer_norm}
    critics = CriticEnsemble(*task.spaces, **options, key=critic_key)
    value_network = ValueNetwork(task.observation_space, **options, key=value_key)
    agent = IQL(actor, critics, value_network, **settings)
    agent = task.wrap(
        agent, normalize=normalize, scale_rewards=scale_rewards, max_return=100, wrap=wrap
    )
    return OfflineRun(agent, buffer, batch_size=batch_size, env=task.env, key=run_key)


def td3_bc(
    env: Env,
    buffer: AbstractBuffer,
    *,
    hidden: Counts = (64, 64),
    layer_norm: bool = True,
    encoder: EncoderFunction | None = None,
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    normalize: bool | str = True,
    scale_rewards: bool | str = True,
    wrap: Wrap | None = None,
    batch_size: Count = 256,
    key: Key,
    **settings: Any,
) -> OfflineRun[TD3]:
    """TD3+BC, with `bc_alpha=50`, `normalize_bc=True`, `n_steps=1` and `tau=0.005`.

    `settings` go to `TD3`. The paper's loss is `bc_alpha=2.5, normalize_bc=False`.
    """
    task = Task(env, data=buffer)
    task.check_continuous("TD3+BC")
    actor_key, critic_key, run_key = split(key, 3)
    options = task.network_options(
        encoder=encoder,
        conv_norm=conv_norm,
        weight_init=weight_init,
        compute_dtype=compute_dtype,
        key=key,
    )
    actor = DeterministicActor(*task.spaces, hidden=hidden, **options, key=actor_key)
    critics = CriticEnsemble(
        *task.spaces, hidden=hidden, layer_norm=layer_norm, **options, key=critic_key
    )
    settings = with_defaults(settings, bc_alpha=50.0, normalize_bc=True, n_steps=1, tau=0.005)
    # If it goes on online, it has a good policy to stay near.
    settings = with_defaults(settings, exploration_noise=0.1, hold_noise=1)
    agent = TD3(actor, critics, **settings)
    agent = task.wrap(
        agent, normalize=normalize, scale_rewards=scale_rewards, max_return=100, wrap=wrap
    )
    return OfflineRun(agent, buffer, batch_size=batch_size, env=task.env, key=run_key)
