"""Short-horizon actor-critic."""

from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Integer

from ..core._arguments import as_coefficient, as_count
from ..core._data import Transition, flatten_steps
from ..core._learner import Learner, Optimizer, as_max_grad_norm
from ..core._moments import Moments
from ..core._policy import check_single
from ..core._schedules import Schedule, as_schedule
from ..core._target import Target
from ..core._tree import replace, select
from ..core._types import Coefficient, Count, Key, Leaf, Number, Obs, Scalar
from ..losses._lambda_returns import returns_of_envs
from ._base import Collect, check_method
from ._descent import bare_learner, over_minibatches
from ._pathwise import AbstractPathwiseActor
from ._state_values import raw_value, value_of


@final
class SHACInfo(eqx.Module):
    """The report on one update: `grad_norm` and `skipped` as for APG, and the critic's loss."""

    grad_norm: Float[Array, "*members"]
    skipped: Float[Array, "*members"]
    value_loss: Float[Array, "*members"]


@final
class SHAC(AbstractPathwiseActor):
    """Short-horizon actor-critic (Xu et al., 2022): APG with a learned value at the horizon.

    The actor climbs `sum(gamma**t * r_t) + gamma**h * V_target(s_h)`. The critic then learns the
    lambda-returns of the same steps, standardised by the mean and variance of all so far.

    Args:
        critic: A `ValueNetwork`, or any module for which `critic(obs)` is a scalar. The actor
            follows its slope, so give it a smooth activation.
        lambda_: The mix of the critic's returns.
        tau: How far the target critic moves towards the critic after each update.
        num_epochs: The critic's passes over the steps of one update.
        num_minibatches: Its gradient steps in each pass. It must divide the number of steps.

    The other arguments are those of `APG`, and serve both networks.
    """

    _actor: Learner
    _critic: Learner
    _target: Target
    _scale: Moments
    updates: Integer[Array, "*members"]
    skipped: Integer[Array, "*members"]
    learning_rate: Schedule
    max_grad_norm: Coefficient | None
    gamma: Coefficient
    lambda_: Coefficient
    num_epochs: int = eqx.field(static=True)
    num_minibatches: int = eqx.field(static=True)

    def __init__(
        self,
        actor: Any,
        critic: Any,
        *,
        learning_rate: Schedule = 2e-3,
        gamma: Number = 0.99,
        lambda_: Number = 0.95,
        tau: Number = 0.8,
        num_epochs: Count = 4,
        num_minibatches: Count = 4,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = 1.0,
    ):
        check_method(actor, "sample", "actor", "rl.GaussianActor")
        self._actor = bare_learner(actor, optimizer, learning_rate)
        self._critic = bare_learner(critic, optimizer, learning_rate)
        self._target, self._scale = Target(critic, tau=tau), Moments(())
        self.updates, self.skipped = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        self.learning_rate = as_schedule(learning_rate, "learning_rate")
        self.max_grad_norm = as_max_grad_norm(max_grad_norm)
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        self.lambda_ = as_coefficient(lambda_, "lambda_", high=1.0)
        self.num_epochs = as_count(num_epochs, "num_epochs")
        self.num_minibatches = as_count(num_minibatches, "num_minibatches")

    @property
    def critic(self) -> Any:
        """The network behind `value`, whose outputs may be in other units."""
        return self._critic.model

    @property
    def tau(self) -> Leaf:
        return self._target.tau

    def value(self, obs: Obs) -> Scalar:
        """The expected return from one observation, in the units of the rewards."""
        check_single(self, "value")
        return value_of(self.critic, self._scale, obs)

    def _terminal_value(self, obs: Obs) -> Scalar:
        return value_of(self._target.model, self._scale, obs)

    def update(self, collect: Collect, *, key: Key) -> tuple["SHAC", SHACInfo, Any]:
        agent, info, transitions, rest = self._update_actor(collect)
        critic, scale, loss = self._update_critic(transitions, key)
        agent = replace(
            agent, _critic=critic, _scale=scale, _target=self._target.track(critic.model)
        )
        return agent, SHACInfo(info.grad_norm, info.skipped, loss), rest

    def _update_critic(self, transitions: Transition, key: Key) -> tuple[Learner, Moments, Scalar]:
        returns = returns_of_envs(transitions, self._terminal_value, self.gamma, self.lambda_)
        scale = select(jnp.isfinite(returns).all(), self._scale.add(returns.ravel()), self._scale)
        critic, loss = over_minibatches(
            lambda critic, minibatch: self._descend_if_finite(critic, _loss, *minibatch)[:2],
            self._critic,
            flatten_steps((transitions.obs, scale.standardize(returns))),
            num_epochs=self.num_epochs,
            num_minibatches=self.num_minibatches,
            key=key,
        )
        return critic, scale, loss


def _loss(critic: Any, obs: Obs, targets: Array) -> tuple[Scalar, Scalar]:
    loss = jnp.mean((jax.vmap(lambda obs: raw_value(critic, obs))(obs) - targets) ** 2 / 2)
    return loss, loss
