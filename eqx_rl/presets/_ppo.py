"""The preset of PPO."""

import functools

import jax
import optax

from ..agents._ppo import PPO
from ..core._learner import Optimizer
from ..core._random import split
from ..core._schedules import Schedule
from ..core._spaces import Discrete
from ..core._types import Activation, Count, Counts, Key, Number
from ..networks._actors import GaussianActor
from ..networks._categorical_actor import CategoricalActor
from ..networks._value_network import ValueNetwork
from ..runs._on_policy import OnPolicyRun
from ..runs._sources import Env, as_env
from ._assemble import Default, on_policy_run


def ppo(
    env: Env,
    *,
    hidden: Counts = (64, 64),
    activation: Activation = jax.nn.relu,
    std: Number | None = None,
    min_std: Number = 0.05,
    learning_rate: Schedule = 3e-4,
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = 0.5,
    gamma: Number = 0.99,
    lambda_: Number = 0.95,
    clip: Schedule = 0.2,
    entropy_weight: Schedule = 0.01,
    num_epochs: Count = 4,
    num_minibatches: Count = 8,
    normalize: bool | str = True,
    num_envs: Count = Default(32),
    horizon: Count = Default(32),
    key: Key,
) -> OnPolicyRun:
    """PPO, with the actor that suits the actions. `std` and `min_std` are for continuous ones."""
    env = as_env(env)
    actor_key, critic_key, run_key = split(key, 3)
    gaussian = functools.partial(GaussianActor, std=std, min_std=min_std)
    kind = CategoricalActor if isinstance(env.action_space, Discrete) else gaussian
    layers = {"hidden": hidden, "activation": activation}
    agent = PPO(
        kind(env.observation_space, env.action_space, **layers, key=actor_key),
        ValueNetwork(env.observation_space, **layers, key=critic_key),
        learning_rate=learning_rate,
        optimizer=optimizer,
        max_grad_norm=max_grad_norm,
        gamma=gamma,
        lambda_=lambda_,
        clip=clip,
        entropy_weight=entropy_weight,
        num_epochs=num_epochs,
        num_minibatches=num_minibatches,
    )
    return on_policy_run(agent, env, normalize, num_envs, horizon, run_key)
