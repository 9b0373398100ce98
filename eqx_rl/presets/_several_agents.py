"""The presets for shared worlds and for two-player games."""

import jax
import optax

from ..agents._alphazero import AlphaZero
from ..agents._ppo import PPO
from ..backend._random import split
from ..core._learner import Optimizer
from ..core._schedules import Schedule
from ..networks._roles import Cell
from ..networks._values import PolicyValueNetwork, ValueNetwork
from ..planners._tree_search import TreeSearch
from ..runs._on_policy import OnPolicyRun
from ..runs._sources import Env, as_env, world_axes
from ..support._types import Activation, ComputeDtype, Count, Counts, Initializer, Key, Number
from ._assemble import Default, Preset
from ._on_policy import ppo_actor


def mappo(
    env: Env,
    *,
    hidden: Counts = (64, 64),
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    activation: Activation = jax.nn.relu,
    std: Number | None = None,
    min_std: Number = 0.05,
    std_gain: Number | None = None,
    learning_rate: Schedule = 1e-3,
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = 0.5,
    gamma: Number = 0.98,
    lambda_: Number = 0.95,
    clip: Schedule = 0.2,
    value_weight: Number = 0.5,
    entropy_weight: Schedule = 0.01,
    value_clip: Schedule | None = None,
    max_kl: Number | None = None,
    normalize_advantages: bool = True,
    advantage_floor: Number | None = 0.1,
    normalize_values: bool = True,
    scale_rewards: bool | str = False,
    num_epochs: Count = 4,
    num_minibatches: Count = Default(4),
    hold_noise: Count = 64,
    normalize: bool | str = True,
    num_envs: Count = 32,
    horizon: Count = 32,
    recurrent: bool | Cell = False,
    sequence_length: Count | None = None,
    agent_index: bool = True,
    key: Key,
) -> OnPolicyRun:
    """MAPPO: a `SharedTeam` of PPO with a central critic, or one for each side of a world.

    `recurrent` gives the actor alone a memory: `True` for a GRU, or a cell or its class.
    """
    if not world_axes(as_env(env)):
        raise ValueError(
            "MAPPO is for a world that several agents share, but the observations of `env` have no "
            "agent axis. For one agent, use `rl.presets.ppo`."
        )
    return Preset(locals(), takes_sides=True).on_policy_sides(_mappo, *split(key))


def _mappo(preset: Preset, key: Key) -> PPO:
    actor_key, critic_key = split(key)
    actor = ppo_actor(preset, preset.memory(key), actor_key)
    critic = preset.build(ValueNetwork, preset.critic_space, key=critic_key)
    return preset.build(PPO, actor, critic, central_critic=True)


def alphazero(
    env: Env,
    *,
    hidden: Counts = (128, 128),
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    compute_dtype: ComputeDtype = None,
    num_simulations: Count = 16,
    num_candidates: Count | None = None,
    puct: bool = False,
    value_scale: Number = 0.05,
    learning_rate: Schedule = 2e-3,
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = 5.0,
    gamma: Number = 1.0,
    lambda_: Number = 0.8,
    epsilon: Schedule = 0.4,
    value_weight: Number = 1.0,
    num_epochs: Count = 2,
    num_minibatches: Count = 8,
    num_envs: Count = Default(128),
    horizon: Count = 16,
    key: Key,
) -> OnPolicyRun:
    """AlphaZero with Gumbel search, on a two-player game. A step is one move of either player."""
    preset, (network_key, run_key) = Preset(locals()), split(key)
    network = preset.build(PolicyValueNetwork, *preset.spaces, key=network_key)
    search = preset.build(TreeSearch, preset.spaces[1], rescale_values=puct)
    return preset.on_policy_run(preset.build(AlphaZero, network, search), run_key)
