"""Proximal policy optimisation."""

import functools
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from jaxtyping import Array, Float, Integer

from ..core._arguments import as_coefficient, as_count
from ..core._data import Transition, flatten_steps
from ..core._learner import Learner, Optimizer, as_max_grad_norm
from ..core._moments import Moments
from ..core._policy import check_single
from ..core._schedules import Schedule, as_schedule, value_at
from ..core._spaces import check_mask, num_actions, zeros
from ..core._structure import conform
from ..core._tree import replace
from ..core._types import (
    Action,
    Coefficient,
    Count,
    Extras,
    Key,
    Memory,
    Number,
    Obs,
    Scalar,
    Space,
)
from ..losses._lambda_returns import returns_of_envs
from ..networks._categorical_actor import CategoricalActor
from ._base import AbstractOnPolicyAgent, check_method
from ._descent import AbstractDescending, bare_learner, over_minibatches
from ._state_values import raw_value, value_of


@final
class PPOInfo(eqx.Module):
    """The report on one update: means over its samples and epochs.

    Attributes:
        policy_loss: Minus the clipped objective.
        value_loss: Half the squared error of the critic, in the units that it learns.
        entropy: That of the actor.
        kl: An estimate of the divergence of the actor from the one that collected.
        clipped: The share of samples whose ratio was outside the clip.
    """

    policy_loss: Float[Array, "*members"]
    value_loss: Float[Array, "*members"]
    entropy: Float[Array, "*members"]
    kl: Float[Array, "*members"]
    clipped: Float[Array, "*members"]


@final
class PPO(AbstractOnPolicyAgent, AbstractDescending):
    """Proximal policy optimisation (Schulman et al., 2017), for discrete or continuous actions.

    With `r` the ratio of new to old probability, `G` the lambda-return and `A = G - V(s)`, it
    minimises `-min(r A, clip(r) A) + value_weight * (V(s) - G)**2 / 2 - entropy_weight * H`.

    Args:
        actor: A `CategoricalActor`, a `GaussianActor`, or a module with their call, `propose` and
            `assess`.
        critic: A `ValueNetwork`, or any module for which `critic(obs)` is a scalar.
        learning_rate: For both. Schedules count calls of `update`, not minibatches.
        gamma: The discount, from 0 to 1.
        lambda_: The mix of the returns: lower has less variance and more bias.
        clip: How far the ratio may leave 1. It may be a schedule.
        value_weight: The weight of the critic's loss.
        entropy_weight: The weight of the entropy. It may be a schedule.
        num_epochs: Passes over the steps of one update.
        num_minibatches: Gradient steps in each pass. It must divide the number of steps.
        normalize_advantages: Whether each update's advantages are brought to mean 0 and variance 1.
        normalize_values: Whether the critic learns returns standardised by the mean and variance of
            all returns so far, so that the scale of the rewards does not matter.
        optimizer: A function from the learning rate to an optax transformation.
        max_grad_norm: If given, gradients with a larger global norm are scaled down to it.
    """

    _learner: Learner
    _scale: Moments
    updates: Integer[Array, "*members"]
    learning_rate: Schedule
    max_grad_norm: Coefficient | None
    gamma: Coefficient
    lambda_: Coefficient
    clip: Schedule
    value_weight: Coefficient
    entropy_weight: Schedule
    num_epochs: int = eqx.field(static=True)
    num_minibatches: int = eqx.field(static=True)
    normalize_advantages: bool = eqx.field(static=True)
    normalize_values: bool = eqx.field(static=True)

    def __init__(
        self,
        actor: Any,
        critic: Any,
        *,
        learning_rate: Schedule = 3e-4,
        gamma: Number = 0.99,
        lambda_: Number = 0.95,
        clip: Schedule = 0.2,
        value_weight: Number = 0.5,
        entropy_weight: Schedule = 0.01,
        num_epochs: Count = 4,
        num_minibatches: Count = 4,
        normalize_advantages: bool = True,
        normalize_values: bool = True,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = 0.5,
    ):
        for method in ("propose", "assess"):
            check_method(actor, method, "actor", "rl.CategoricalActor")
        self._learner = bare_learner((actor, critic), optimizer, learning_rate)
        self._scale = Moments(())
        self.updates = jnp.zeros((), jnp.int32)
        self.learning_rate = as_schedule(learning_rate, "learning_rate")
        self.max_grad_norm = as_max_grad_norm(max_grad_norm)
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        self.lambda_ = as_coefficient(lambda_, "lambda_", high=1.0)
        self.clip = as_schedule(clip, "clip")
        self.value_weight = as_coefficient(value_weight, "value_weight")
        self.entropy_weight = as_schedule(entropy_weight, "entropy_weight")
        self.num_epochs = as_count(num_epochs, "num_epochs")
        self.num_minibatches = as_count(num_minibatches, "num_minibatches")
        self.normalize_advantages, self.normalize_values = normalize_advantages, normalize_values

    @property
    def actor(self) -> Any:
        """The network that acts, as trained so far."""
        return self._learner.model[0]

    @property
    def critic(self) -> Any:
        """The network behind `value`, whose outputs may be in other units."""
        return self._learner.model[1]

    def value(self, obs: Obs) -> Scalar:
        """The expected return from one observation, in the units of the rewards."""
        check_single(self, "value")
        return value_of(self.critic, self._scale, obs)

    def step(
        self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True
    ) -> tuple[Action, Memory, Extras]:
        if not explore:
            return self.actor(obs), None, None
        action, draw, log_prob = self.actor.propose(obs, key=key)
        return action, None, {"draw": draw, "log_prob": log_prob}

    def update(self, transitions: Transition, *, key: Key) -> tuple["PPO", PPOInfo]:
        """Several epochs over steps `[steps, envs]` that this agent took while exploring."""
        check_single(self, "update")
        if not isinstance(transitions.extras, dict) or "log_prob" not in transitions.extras:
            raise ValueError(
                "PPO needs the `extras` of its own `step`: collect with `rl.rollout(agent, ...)`, "
                "leaving `explore` on."
            )
        returns = returns_of_envs(transitions, self.value, self.gamma, self.lambda_).ravel()
        obs, extras = flatten_steps((transitions.obs, transitions.extras))
        advantages = returns - jax.vmap(self.value)(obs)
        if self.normalize_advantages:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        scale = self._scale.add(returns) if self.normalize_values else self._scale
        learner, info = over_minibatches(
            lambda learner, minibatch: self._descend(learner, self._loss, minibatch),
            self._learner,
            (obs, extras, advantages, scale.standardize(returns)),
            num_epochs=self.num_epochs,
            num_minibatches=self.num_minibatches,
            key=key,
        )
        updates = optax.safe_increment(self.updates)
        return replace(self, _learner=learner, _scale=scale, updates=updates), info

    def _loss(self, networks: tuple[Any, Any], minibatch: Any) -> tuple[Scalar, PPOInfo]:
        terms = jax.vmap(functools.partial(self._terms, *networks))(*minibatch)
        info = jax.tree.map(jnp.mean, terms)
        bonus = value_at(self.entropy_weight, self.updates) * info.entropy
        return info.policy_loss + self.value_weight * info.value_loss - bonus, info

    def _terms(
        self, actor: Any, critic: Any, obs: Obs, extras: Extras, advantage: Scalar, target: Scalar
    ) -> PPOInfo:
        log_prob, entropy = actor.assess(obs, extras["draw"])
        log_ratio, clip = log_prob - extras["log_prob"], value_at(self.clip, self.updates)
        ratio = jnp.exp(jnp.minimum(log_ratio, 20))  # An infinite ratio has a gradient of NaN.
        clipped = jnp.clip(ratio, 1 - clip, 1 + clip)
        return PPOInfo(
            policy_loss=-jnp.minimum(ratio * advantage, clipped * advantage),
            value_loss=(raw_value(critic, obs) - target) ** 2 / 2,
            entropy=entropy,
            kl=ratio - 1 - log_ratio,
            clipped=(ratio != clipped).astype(ratio.dtype),
        )

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        obs = zeros(observation_space)
        if isinstance(self.actor, CategoricalActor):
            actions = num_actions(action_space, "A CategoricalActor")
            check_mask(obs, actions)
            if (own := jax.eval_shape(lambda: self.actor.log_probs(obs)).size) != actions:
                raise ValueError(
                    f"`actor` chooses among {own} actions, but the environment has {actions}: "
                    "build it from `env.action_space`."
                )

        def try_out() -> None:
            action, expected = self.act(obs, key=jr.key(0)), zeros(action_space)
            conform(action, expected, "action")
            self.value(obs)

        jax.eval_shape(try_out)
