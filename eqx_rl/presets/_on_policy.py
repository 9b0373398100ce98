"""The presets that learn from their latest steps."""

from typing import Any

import jax

from ..agents._apg import APG
from ..agents._base import AbstractAgent
from ..agents._ppo import PPO
from ..agents._pqn import PQN
from ..agents._shac import SHAC
from ..backend._random import split
from ..networks._actors import GaussianActor
from ..networks._network import QNetwork, ValueNetwork
from ..networks._roles import Cell, EncoderFunction
from ..runs._environments import Env
from ..runs._on_policy import OnPolicyRun
from ..support._types import Activation, ComputeDtype, Count, Counts, Initializer, Key, Number
from ._settings import with_defaults
from ._task import Curious, Task, Wrap


def ppo(
    env: Env,
    *,
    hidden: Counts | None = None,
    activation: Activation = jax.nn.tanh,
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
    agent_index: bool = False,
    key: Key,
    **settings: Any,
) -> OnPolicyRun[PPO, Any]:
    """PPO, with the actor that suits the actions. `settings` go to `PPO`.

    By default `hidden=(64, 64)`, `num_envs=32` and `horizon=32`. `std`, `min_std` and `std_gain`
    are for continuous actions, as in `GaussianActor`. By default `std` is 1.25 and `std_gain` 0.1.
    Actor and critic share an `encoder`.

    With `recurrent`, they share a `RecurrentEncoder`: `True` is a GRU, or give a cell or its class.
    The defaults then become `hidden=(64,)`, `learning_rate=2e-4`, `gamma=0.98`, `clip=0.1` and
    `value_weight=4`. In a shared world, too, the default `gamma` is 0.98.
    """
    task = Task(env, num_envs=num_envs, usual_num_envs=32, agent_index=agent_index)
    steps = task.horizon(horizon, usual=32, usual_num_envs=32)
    if hidden is None:
        hidden = (64,) if recurrent else (64, 64)
    if recurrent:
        settings = with_defaults(
            settings, learning_rate=2e-4, gamma=0.98, clip=0.1, value_weight=4.0
        )
    if task.is_shared:
        settings = with_defaults(settings, gamma=0.98)

    def make_agent(task: Task, key: Key) -> AbstractAgent:
        actor_key, critic_key, _ = split(key, 3)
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
            task.observation_space, hidden=hidden, activation=activation, **options, key=critic_key
        )
        minibatches = task.minibatches(
            steps,
            num_minibatches=num_minibatches,
            usual=8,
            recurrent=recurrent,
            sequence_length=sequence_length,
            usual_length=32 if horizon is None else horizon,
        )
        agent = PPO(actor, critic, **minibatches, **settings)
        return task.wrap(
            agent,
            normalize=normalize,
            scale_rewards=scale_rewards,
            by="deviation",
            curiosity=curiosity,
            wrap=wrap,
            key=key,
        )

    agent = task.for_each_side(make_agent, key=key)
    _, _, run_key = split(key, 3)
    return OnPolicyRun(agent, task.env, num_envs=task.num_envs, horizon=steps, key=run_key)


def pqn(
    env: Env,
    *,
    hidden: Counts | None = None,
    activation: Activation = jax.nn.relu,
    dueling: bool = True,
    encoder: EncoderFunction | None = None,
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    recurrent: bool | Cell = False,
    normalize: bool | str = True,
    scale_rewards: bool | str | None = True,
    curiosity: Curious = False,
    wrap: Wrap | None = None,
    num_envs: Count | None = None,
    horizon: Count | None = None,
    num_minibatches: Count | None = None,
    sequence_length: Count | None = None,
    agent_index: bool = False,
    key: Key,
    **settings: Any,
) -> OnPolicyRun[PQN, Any]:
    """PQN, on a dueling network with layer norm, with the sizes of `ppo`. `settings` go to `PQN`.

    `recurrent` is as for `ppo`. The defaults then become `hidden=(64,)`, `learning_rate=5e-4` and
    `lambda_=0.8`.
    """
    task = Task(env, num_envs=num_envs, usual_num_envs=32, agent_index=agent_index)
    task.check_single_action("PQN")
    network_key, run_key = split(key)
    steps = task.horizon(horizon, usual=32, usual_num_envs=32)
    if hidden is None:
        hidden = (64,) if recurrent else (64, 64)
    if recurrent:
        settings = with_defaults(settings, learning_rate=5e-4, lambda_=0.8)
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
        dueling=dueling,
        layer_norm=True,
        **options,
        key=network_key,
    )
    minibatches = task.minibatches(
        steps,
        num_minibatches=num_minibatches,
        usual=8,
        recurrent=recurrent,
        sequence_length=sequence_length,
        usual_length=32 if horizon is None else horizon,
    )
    agent = PQN(network, **minibatches, **settings)
    agent = task.wrap(
        agent,
        normalize=normalize,
        scale_rewards=scale_rewards,
        max_return=20,
        curiosity=curiosity,
        wrap=wrap,
        key=key,
    )
    return OnPolicyRun(agent, task.env, num_envs=task.num_envs, horizon=steps, key=run_key)


def apg(
    env: Env,
    *,
    hidden: Counts = (64, 64),
    activation: Activation = jax.nn.silu,
    std: Number = 0.1,
    encoder: EncoderFunction | None = None,
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    normalize: bool | str = True,
    scale_rewards: bool | str = True,
    curiosity: Curious = False,
    wrap: Wrap | None = None,
    num_envs: Count | None = None,
    horizon: Count = 100,
    key: Key,
    **settings: Any,
) -> OnPolicyRun[APG, Any]:
    """APG, by default on 4 environments. `settings` go to `APG`.

    Its `horizon` must be long enough for an action to pay off within it.
    """
    task = Task(env, num_envs=num_envs, usual_num_envs=4)
    task.check_single_action("APG")
    actor_key, run_key = split(key)
    options = task.network_options(
        encoder=encoder,
        conv_norm=conv_norm,
        weight_init=weight_init,
        compute_dtype=compute_dtype,
        key=key,
    )
    actor = GaussianActor(
        *task.spaces, hidden=hidden, activation=activation, std=std, **options, key=actor_key
    )
    agent = APG(actor, **settings)
    agent = task.wrap(
        agent,
        normalize=normalize,
        scale_rewards=scale_rewards,
        max_return=100,
        curiosity=curiosity,
        wrap=wrap,
        key=key,
    )
    return OnPolicyRun(agent, task.env, num_envs=task.num_envs, horizon=horizon, key=run_key)


def shac(
    env: Env,
    *,
    hidden: Counts = (64, 64),
    activation: Activation = jax.nn.silu,
    std: Number = 1.0,
    encoder: EncoderFunction | None = None,
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    normalize: bool | str = True,
    curiosity: Curious = False,
    wrap: Wrap | None = None,
    num_envs: Count | None = None,
    horizon: Count = 16,
    key: Key,
    **settings: Any,
) -> OnPolicyRun[SHAC, Any]:
    """SHAC, with smooth activations, by default on 32 environments. `settings` go to `SHAC`.

    Its critic stands in for the rewards beyond `horizon`.
    """
    task = Task(env, num_envs=num_envs, usual_num_envs=32)
    task.check_single_action("SHAC")
    actor_key, critic_key, run_key = split(key, 3)
    options = task.network_options(
        encoder=encoder,
        conv_norm=conv_norm,
        weight_init=weight_init,
        compute_dtype=compute_dtype,
        key=key,
    )
    options |= {"hidden": hidden, "activation": activation}
    actor = GaussianActor(*task.spaces, std=std, **options, key=actor_key)
    critic = ValueNetwork(task.observation_space, **options, key=critic_key)
    agent = SHAC(actor, critic, **settings)
    agent = task.wrap(agent, normalize=normalize, curiosity=curiosity, wrap=wrap, key=key)
    return OnPolicyRun(agent, task.env, num_envs=task.num_envs, horizon=horizon, key=run_key)
