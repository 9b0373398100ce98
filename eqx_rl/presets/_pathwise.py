"""The presets of APG and SHAC."""

import jax
import optax

from ..agents._apg import APG
from ..agents._shac import SHAC
from ..core._learner import Optimizer
from ..core._random import split
from ..core._schedules import Schedule
from ..core._types import Count, Counts, Key, Number
from ..networks._actors import GaussianActor
from ..networks._value_network import ValueNetwork
from ..runs._on_policy import OnPolicyRun
from ..runs._sources import Env, as_env
from ._assemble import Default, on_policy_run


def apg(
    env: Env,
    *,
    hidden: Counts = (64, 64),
    std: Number = 0.1,
    learning_rate: Schedule = 1e-3,
    optimizer: Optimizer = optax.adam,
    max_grad_norm: Number | None = 1.0,
    gamma: Number = 0.99,
    normalize: bool | str = True,
    num_envs: Count = Default(4),
    horizon: Count = 100,
    key: Key,
) -> OnPolicyRun:
    """APG. Its `horizon` must be long enough for an action to pay off within it."""
    env = as_env(env)
    actor_key, run_key = split(key)
    agent = APG(
        _actor(env, hidden, std, actor_key),
        learning_rate=learning_rate,
        optimizer=optimizer,
        max_grad_norm=max_grad_norm,
        gamma=gamma,
    )
    return on_policy_run(agent, env, normalize, num_envs, horizon, run_key)


def shac(
    env: Env,
    *,
    hidden: Counts = (64, 64),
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
    env = as_env(env)
    actor_key, critic_key, run_key = split(key, 3)
    agent = SHAC(
        _actor(env, hidden, std, actor_key),
        ValueNetwork(env.observation_space, hidden=hidden, activation=jax.nn.silu, key=critic_key),
        learning_rate=learning_rate,
        optimizer=optimizer,
        max_grad_norm=max_grad_norm,
        gamma=gamma,
        lambda_=lambda_,
        tau=tau,
        num_epochs=num_epochs,
        num_minibatches=num_minibatches,
    )
    return on_policy_run(agent, env, normalize, num_envs, horizon, run_key)


def _actor(env: Env, hidden: Counts, std: Number, key: Key) -> GaussianActor:
    spaces = env.observation_space, env.action_space
    return GaussianActor(*spaces, hidden=hidden, activation=jax.nn.silu, std=std, key=key)
