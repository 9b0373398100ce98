"""The presets for shared worlds and for two-player games."""

from typing import Any

import jax

from ..agents._alphazero import AlphaZero
from ..agents._base import AbstractAgent
from ..agents._ppo import PPO
from ..backend._random import split
from ..networks._network import PolicyValueNetwork, ValueNetwork
from ..networks._roles import Cell, EncoderFunction
from ..planners._tree_search import TreeSearch
from ..runs._environments import Env
from ..runs._on_policy import OnPolicyRun
from ..support._arguments import as_count
from ..support._types import Activation, ComputeDtype, Count, Counts, Initializer, Key, Number
from ._settings import with_defaults
from ._task import Task, Wrap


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
    scale_rewards: bool | str = False,
    wrap: Wrap | None = None,
    num_envs: Count = 32,
    horizon: Count = 32,
    num_minibatches: Count | None = None,
    sequence_length: Count | None = None,
    agent_index: bool = True,
    key: Key,
    **settings: Any,
) -> OnPolicyRun[PPO, Any]:
    """MAPPO: a `SharedTeam` of PPO with a central critic, or one for each side of a world.

    `encoder` and `recurrent` are as for `ppo`, but for the actor alone. By default there are 4
    minibatches, or more in a large team, and `gamma=0.98`. `settings` go to `PPO`.
    """
    if not Task(env).is_shared:
        raise ValueError(
            "MAPPO is for a world that several agents share, but the observations of `env` have no "
            "agent axis. For one agent, use `rl.presets.ppo`."
        )
    task = Task(env, num_envs=num_envs, agent_index=agent_index)
    steps = as_count(horizon, "horizon")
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
            usual_length=steps,
        )
        agent = PPO(actor, critic, central_critic=True, **minibatches, **settings)
        return task.wrap(
            agent, normalize=normalize, scale_rewards=scale_rewards, by="deviation", wrap=wrap
        )

    agent = task.for_each_side(make_agent, key=agent_key)
    return OnPolicyRun(agent, task.env, num_envs=task.num_envs, horizon=steps, key=run_key)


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
    agent = task.wrap(AlphaZero(network, search, **settings), wrap=wrap)
    return OnPolicyRun(agent, task.env, num_envs=task.num_envs, horizon=horizon, key=run_key)
