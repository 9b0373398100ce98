"""The presets that learn from their latest steps."""

import jax
import optax

from ..agents._pathwise import APG
from ..agents._ppo import PPO
from ..agents._pqn import PQN
from ..agents._shac import SHAC
from ..backend._random import split
from ..core._learner import Optimizer
from ..core._schedules import Schedule
from ..core._spaces import Space, flatten_space, is_continuous, refuse_composite
from ..networks._actors import GaussianActor
from ..networks._composite_actor import refuse_without_continuous
from ..networks._network import DefaultWidths
from ..networks._recurrent import RecurrentEncoder
from ..networks._roles import Cell
from ..networks._values import QNetwork, ValueNetwork
from ..runs._on_policy import OnPolicyRun
from ..runs._sources import Env
from ..support._types import Activation, ComputeDtype, Count, Counts, Initializer, Key, Number, Tree
from ._assemble import Default, DefaultFloat, Preset, values_up_to

_RECURRENT_PPO = {
    "hidden": (64,),
    "learning_rate": 2e-4,
    "gamma": 0.98,
    "clip": 0.1,
    "value_weight": 4.0,
}
_DEVIATION = {"std": 1.25, "std_gain": 0.1}
_RECURRENT_PQN = {"hidden": (64,), "learning_rate": 5e-4, "lambda_": 0.8}


def ppo(
    env: Env,
    *,
    hidden: Counts = DefaultWidths((64, 64)),
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    activation: Activation = jax.nn.tanh,
    std: Number | None = None,
    min_std: Number = 0.05,
    std_gain: Number | None = None,
    learning_rate: Schedule = DefaultFloat(1e-3),
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = 0.5,
    gamma: Number = DefaultFloat(0.99),
    lambda_: Number = 0.95,
    clip: Schedule = DefaultFloat(0.2),
    value_weight: Number = DefaultFloat(0.5),
    entropy_weight: Schedule = 0.01,
    value_clip: Schedule | None = None,
    max_kl: Number | None = None,
    normalize_advantages: bool = True,
    advantage_floor: Number | None = 0.1,
    normalize_values: bool = True,
    scale_rewards: bool | str = False,
    share_encoder: bool | None = None,
    num_epochs: Count = 4,
    num_minibatches: Count | None = None,
    hold_noise: Count = 64,
    normalize: bool | str = True,
    num_envs: Count = Default(32),
    horizon: Count = Default(32),
    recurrent: bool | Cell = False,
    sequence_length: Count | None = None,
    agent_index: bool = False,
    key: Key,
) -> OnPolicyRun:
    """PPO, with the actor that suits the actions.

    `std`, `min_std` and `std_gain` are for continuous actions, as in `GaussianActor`. By default
    `std` is 1.25 and `std_gain` 0.1. `scale_rewards` puts the agent in `ScaledRewards`.

    With `recurrent`, actor and critic share a `RecurrentEncoder`: `True` is a GRU, or give a cell
    or its class. The defaults then become `hidden=(64,)`, `learning_rate=2e-4`, `gamma=0.98`,
    `clip=0.1` and `value_weight=4`. In a shared world, too, the default `gamma` is 0.98.
    """
    preset = Preset(locals(), _RECURRENT_PPO, in_team={"gamma": 0.98}, takes_sides=True)
    return preset.on_policy_sides(_ppo, key, split(key, 3)[2])


def _ppo(preset: Preset, key: Key) -> PPO:
    (actor_key, critic_key, _), memory = split(key, 3), preset.memory(key)
    actor = ppo_actor(preset, memory, actor_key)
    critic = preset.build(ValueNetwork, preset.spaces[0], encoder=memory, key=critic_key)
    return preset.build(PPO, actor, critic)


def ppo_actor(preset: Preset, memory: RecurrentEncoder | None, key: Key) -> Tree:
    if not _has_continuous_part(preset.actions_of_all_sides):
        refuse_without_continuous(std_gain=preset.keyword("std_gain"))
    defaults = {}
    if _has_continuous_part(preset.spaces[1]):
        defaults = {name: x for name, x in _DEVIATION.items() if preset.keyword(name) is None}
    return preset.actor(GaussianActor, encoder=memory, **defaults, key=key)


def _has_continuous_part(space: Space) -> bool:
    parts, _ = flatten_space(space)
    return any(map(is_continuous, parts))


def pqn(
    env: Env,
    *,
    hidden: Counts = DefaultWidths((64, 64)),
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    learning_rate: Schedule = DefaultFloat(1e-3),
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = 10.0,
    gamma: Number = 0.99,
    lambda_: Number = DefaultFloat(0.85),
    epsilon: Schedule | None = None,
    dueling: bool = True,
    num_epochs: Count = 4,
    num_minibatches: Count | None = None,
    hold_noise: Count = 64,
    normalize: bool | str = True,
    scale_rewards: bool | str = True,
    num_envs: Count = Default(32),
    horizon: Count = Default(32),
    recurrent: bool | Cell = False,
    sequence_length: Count | None = None,
    agent_index: bool = False,
    key: Key,
) -> OnPolicyRun:
    """PQN, on a dueling network with layer norm.

    `recurrent` is as for `ppo`. The defaults then become `hidden=(64,)`, `learning_rate=5e-4` and
    `lambda_=0.8`.
    """
    preset, (net_key, run_key) = Preset(locals(), _RECURRENT_PQN), split(key)
    refuse_composite(preset.spaces[1], "PQN")
    memory = preset.memory(key)
    network = preset.build(QNetwork, *preset.spaces, encoder=memory, layer_norm=True, key=net_key)
    return preset.on_policy_run(preset.build(PQN, network), run_key, **values_up_to(20))


def apg(
    env: Env,
    *,
    hidden: Counts = (64, 64),
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    std: Number = 0.1,
    learning_rate: Schedule = 1e-3,
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = 1.0,
    gamma: Number = 0.99,
    normalize: bool | str = True,
    scale_rewards: bool | str = True,
    num_envs: Count = Default(4),
    horizon: Count = 100,
    key: Key,
) -> OnPolicyRun:
    """APG. Its `horizon` must be long enough for an action to pay off within it."""
    preset, (actor_key, run_key) = Preset(locals()), split(key)
    refuse_composite(preset.spaces[1], "APG")
    actor = preset.build(GaussianActor, *preset.spaces, activation=jax.nn.silu, key=actor_key)
    return preset.on_policy_run(preset.build(APG, actor), run_key, **values_up_to(100))


def shac(
    env: Env,
    *,
    hidden: Counts = (64, 64),
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    std: Number = 1.0,
    learning_rate: Schedule = 3e-3,
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = 1.0,
    gamma: Number = 0.97,
    lambda_: Number = 0.95,
    tau: Number = 0.8,
    num_epochs: Count = 4,
    num_minibatches: Count = 4,
    normalize: bool | str = True,
    num_envs: Count = Default(32),
    horizon: Count = 16,
    key: Key,
) -> OnPolicyRun:
    """SHAC, with smooth activations. Its critic stands in for the rewards beyond `horizon`."""
    preset, (actor_key, critic_key, run_key) = Preset(locals()), split(key, 3)
    refuse_composite(preset.spaces[1], "SHAC")
    actor = preset.build(GaussianActor, *preset.spaces, activation=jax.nn.silu, key=actor_key)
    critic = preset.build(ValueNetwork, preset.spaces[0], activation=jax.nn.silu, key=critic_key)
    return preset.on_policy_run(preset.build(SHAC, actor, critic), run_key)
