"""The preset of PPO."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

from ..agents._ppo import PPO
from ..core._env import check_is_env
from ..core._random import split
from ..core._schedules import Schedule
from ..core._spaces import Discrete
from ..core._types import Count, Key, Number
from ..networks._actors import GaussianActor
from ..networks._categorical_actor import CategoricalActor
from ..networks._value_network import ValueNetwork
from ..runs._on_policy import OnPolicyRun
from ._assemble import assemble_on_policy


def ppo(
    env: Any,
    *,
    hidden: Any = (64, 64),
    activation: Callable[[Array], Array] = jax.nn.relu,
    std: Number | None = None,
    min_std: Number = 0.05,
    learning_rate: Schedule = 3e-4,
    gamma: Number = 0.99,
    lambda_: Number = 0.95,
    clip: Schedule = 0.2,
    entropy_weight: Schedule = 0.01,
    num_epochs: Count = 4,
    num_minibatches: Count = 8,
    normalize: bool | str = True,
    num_envs: Count = 32,
    horizon: Count = 32,
    key: Key,
) -> OnPolicyRun:
    """PPO, with the actor that suits the actions. `std` and `min_std` are for continuous ones."""
    check_is_env(env)
    actor_key, critic_key, run_key = split(key, 3)
    gaussian = functools.partial(GaussianActor, std=std, min_std=min_std)
    kind = CategoricalActor if isinstance(env.action_space, Discrete) else gaussian
    layers = {"hidden": hidden, "activation": activation}
    agent = PPO(
        kind(env.observation_space, env.action_space, **layers, key=actor_key),
        ValueNetwork(env.observation_space, **layers, key=critic_key),
        learning_rate=learning_rate,
        gamma=gamma,
        lambda_=lambda_,
        clip=clip,
        entropy_weight=entropy_weight,
        num_epochs=num_epochs,
        num_minibatches=num_minibatches,
    )
    return assemble_on_policy(
        agent, env, normalize=normalize, num_envs=num_envs, horizon=horizon, key=run_key
    )
