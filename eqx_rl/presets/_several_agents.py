"""The presets for shared worlds and for two-player games."""

from typing import Any

import jax

from ..agents._alphazero import AlphaZero
from ..agents._base import AbstractAgent
from ..agents._ppo import PPO
from ..agents._qmix import QMIX
from ..backend._random import split
from ..networks._mixers import AbstractMixer, MonotonicMixer
from ..networks._network import PolicyValueNetwork, QNetwork, ValueNetwork
from ..networks._roles import Cell, EncoderFunction
from ..planners._tree_search import TreeSearch
from ..runs._environments import Env
from ..runs._off_policy import OffPolicyRun
from ..runs._on_policy import OnPolicyRun
from ..support._types import Activation, ComputeDtype, Count, Counts, Initializer, Key, Number
from ._settings import with_defaults
from ._task import Curious, Task, Wrap


def mappo(
    env: Env,
    *,
    hidden: Counts = (64, 64),
    activation: Activation = jax.nn.relu,
    std: Number | None = None,
    min_std: Number = 0.05,
    std_gain: Number | None = None,
    encoder: EncoderFunction | None = None,
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    recurrent: bool | Cell = False,
    normalize: bool | str = True,
    scale_rewards: bool | str | None = None,
    curiosity: Curious = False,
    wrap: Wrap | None = None,
    num_envs: Count | None = None,
    horizon: Count | None = None,
    num_minibatches: Count | None = None,
    sequence_length: Count | None = None,
    agent_index: bool = True,
    key: Key,
    **settings: Any,
) -> OnPolicyRun[PPO, Any]:
    """MAPPO: a `SharedTeam` of PPO with a central critic, or one for each side of a world.

    `encoder` and `recurrent` are as for `ppo`, but for the actor alone. By default there are 4
    minibatches, or more in a large team, and `gamma=0.98`. The sizes of a rollout are those of
    `ppo`. `settings` go to `PPO`.
    """
    _check_is_shared(env, "MAPPO", "ppo")
    task = Task(env, num_envs=num_envs, usual_num_envs=32, agent_index=agent_index)
    steps = task.horizon(horizon, usual=32, usual_num_envs=32)
    agent_key, run_key = split(key)
    settings = with_defaults(settings, gamma=0.98)

    def make_agent(task: Task, key: Key) -> AbstractAgent:
        actor_key, critic_key = split(key)
        options = task.network_options(
            encoder=encoder,
            recurrent=recurrent,
            conv_norm=conv_norm,
            weight_init=weight_init,
            compute_dtype=compute_dtype,
            key=key,
        )
        actor = task.actor(
            hidden=hidden,
            activation=activation,
            std=std,
            min_std=min_std,
            std_gain=std_gain,
            **options,
            key=actor_key,
        )
        critic = ValueNetwork(
            task.critic_space,
            hidden=hidden,
            activation=activation,
            conv_norm=conv_norm,
            weight_init=weight_init,
            compute_dtype=compute_dtype,
            key=critic_key,
        )
        minibatches = task.minibatches(
            steps,
            num_minibatches=num_minibatches,
            usual=4,
            recurrent=recurrent,
            sequence_length=sequence_length,
            usual_length=32 if horizon is None else horizon,
        )
        agent = PPO(actor, critic, central_critic=True, **minibatches, **settings)
        return task.wrap(
            agent,
            normalize=normalize,
            scale_rewards=scale_rewards,
            by="deviation",
            curiosity=curiosity,
            wrap=wrap,
            key=key,
        )

    agent = task.for_each_side(make_agent, key=agent_key)
    return OnPolicyRun(agent, task.env, num_envs=task.num_envs, horizon=steps, key=run_key)


def qmix(
    env: Env,
    *,
    mixer: AbstractMixer | None = None,
    hidden: Counts | None = None,
    activation: Activation = jax.nn.relu,
    layer_norm: bool = True,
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
    prioritized: bool = False,
    capacity: Count = 100_000,
    num_envs: Count | None = None,
    batch_size: Count | None = None,
    warmup_steps: Number = 1_000,
    updates_per_step: Count = 1,
    update_period: Count = 1,
    agent_index: bool = True,
    key: Key,
    **settings: Any,
) -> OffPolicyRun[QMIX, Any, Any]:
    """QMIX for a cooperative task, with the sizes of `dqn` and layer norm. `settings` go to `QMIX`.

    The default `mixer` is a `MonotonicMixer`, and `mixer=rl.SumMixer()` gives VDN. `capacity` and
    `batch_size` count the steps of the world, each of which has those of all agents.
    """
    _check_is_shared(env, "QMIX", "dqn")
    task = Task(env, num_envs=num_envs, usual_num_envs=8, agent_index=agent_index)
    task.check_single_action("QMIX")
    network_key, mixer_key, run_key = split(key, 3)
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
    if mixer is None:
        mixer = MonotonicMixer(
            task.critic_space["world"],
            task.num_agents,
            conv_norm=conv_norm,
            weight_init=weight_init,
            compute_dtype=compute_dtype,
            key=mixer_key,
        )
    agent = QMIX(network, mixer, **settings)
    agent = task.wrap(
        agent,
        normalize=normalize,
        scale_rewards=scale_rewards,
        max_return=20,
        curiosity=curiosity,
        wrap=wrap,
        key=key,
    )
    return OffPolicyRun(
        agent,
        task.env,
        task.buffer(agent, capacity, prioritized=prioritized),
        batch_size=batch_size,
        warmup_steps=warmup_steps,
        updates_per_step=updates_per_step,
        update_period=update_period,
        key=run_key,
    )


def _check_is_shared(env: Env, algorithm: str, other_preset: str) -> None:
    if not Task(env).is_shared:
        raise ValueError(
            f"{algorithm} is for a world that several agents share, but the observations of `env` "
            f"have no agent axis. For one agent, use `rl.presets.{other_preset}`."
        )


def alphazero(
    env: Env,
    *,
    hidden: Counts = (128, 128),
    encoder: EncoderFunction | None = None,
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    num_simulations: Count = 16,
    num_candidates: Count | None = None,
    puct: bool = False,
    value_scale: Number = 0.05,
    curiosity: Curious = False,
    wrap: Wrap | None = None,
    num_envs: Count | None = None,
    horizon: Count = 16,
    key: Key,
    **settings: Any,
) -> OnPolicyRun[AlphaZero, Any]:
    """AlphaZero with Gumbel search, on a two-player game. `settings` go to `AlphaZero`.

    By default it plays 128 games at once. A step is one move of either player.
    """
    task = Task(env, num_envs=num_envs, usual_num_envs=128)
    network_key, run_key = split(key)
    options = task.network_options(
        encoder=encoder,
        conv_norm=conv_norm,
        weight_init=weight_init,
        compute_dtype=compute_dtype,
        key=key,
    )
    network = PolicyValueNetwork(*task.spaces, hidden=hidden, **options, key=network_key)
    search = TreeSearch(
        task.action_space,
        num_simulations=num_simulations,
        num_candidates=num_candidates,
        puct=puct,
        value_scale=value_scale,
        rescale_values=puct,
    )
    agent = task.wrap(
        AlphaZero(network, search, **settings), curiosity=curiosity, wrap=wrap, key=key
    )
    return OnPolicyRun(agent, task.env, num_envs=task.num_envs, horizon=horizon, key=run_key)
