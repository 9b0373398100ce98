"""Short-horizon actor-critic."""

from typing import final

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from ..core._calls import map_batch
from ..core._data import Transition, flatten_steps
from ..core._learner import Learner, Optimizer
from ..core._policy import check_single
from ..core._schedules import Schedule
from ..core._sums import Moments
from ..core._target import Target
from ..losses._lambda_returns import batched_lambda_returns
from ..networks._parts import shared_parts, with_parts
from ..networks._roles import ReparameterizedActor, ValueFunction
from ..networks._values import raw_value, value_of
from ..support._tree import replace, select
from ..support._types import Count, Key, Leaf, Number, Obs, Scalar, Tree
from ._base import Collect, check_method
from ._epochs import AbstractEpochAgent
from ._learning import AuxLoss, UpdateMetrics
from ._pathwise import AbstractPathwiseActor


@final
class SHACInfo(UpdateMetrics):
    """The report on one update: `grad_norm` and `skipped` as for APG, and the critic's loss."""

    skipped: Float[Array, "*members"]
    value_loss: Float[Array, "*members"]


@final
class SHAC(AbstractPathwiseActor, AbstractEpochAgent):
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
        share_encoder: As for `PPO`, except that only the actor's loss trains what is shared.

    The other arguments are those of `APG`, and serve both networks. `aux_loss` is given
    `(actor, critic)`, and is added to the loss of each.
    """

    _critic: Learner
    _target: Target
    _scale: Moments
    _shared: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self,
        actor: ReparameterizedActor,
        critic: ValueFunction,
        *,
        learning_rate: Schedule = 3e-3,
        gamma: Number = 0.97,
        lambda_: Number = 0.95,
        tau: Number = 0.8,
        num_epochs: Count = 4,
        num_minibatches: Count = 4,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = 1.0,
        aux_loss: AuxLoss | None = None,
        share_encoder: bool | None = None,
    ):
        check_method(actor, "sample", "actor", "rl.GaussianActor")
        self._set_learner(actor, learning_rate, optimizer, max_grad_norm, aux_loss)
        self._shared = shared_parts(actor, critic, share_encoder)
        critic = with_parts(critic, self._shared, None)
        self._critic = self._learner._follower(critic)
        self._target, self._scale = Target(critic, tau=tau), Moments(())
        self._set_epochs(gamma, lambda_, num_epochs, num_minibatches)
        self.skipped = jnp.zeros((), jnp.int32)

    @property
    def critic(self) -> Tree:
        """The network behind `value`, whose outputs may be in other units."""
        return self._joined(self._critic.model)

    @property
    def _networks(self) -> Tree:
        return self.actor, self.critic

    def _joined(self, critic: Tree) -> Tree:
        return with_parts(critic, self._shared, self.actor)

    @property
    def tau(self) -> Leaf:
        return self._target.tau

    def value(self, obs: Obs) -> Scalar:
        """The expected return from one observation, in the units of the rewards."""
        check_single(self, "value")
        return value_of(self.critic, self._scale, obs)

    def _terminal_value(self, obs: Obs) -> Scalar:
        return value_of(self._joined(self._target.model), self._scale, obs)

    def update(self, collect: Collect, *, key: Key) -> tuple["SHAC", SHACInfo, Tree]:
        agent, info, transitions, rest = self._update_actor(collect, key)
        critic, scale, loss = self._update_critic(transitions, key)
        target = self._target.track(critic.model)
        agent = replace(agent, _critic=critic, _scale=scale, _target=target)
        info = SHACInfo(info.skipped, loss, aux_loss=info.aux_loss, grad_norm=info.grad_norm)
        return agent, info, rest

    def _update_critic(self, transitions: Transition, key: Key) -> tuple[Learner, Moments, Scalar]:
        returns = batched_lambda_returns(
            transitions, self._terminal_value, self.gamma, self.lambda_
        )
        scale = select(jnp.isfinite(returns).all(), self._scale.add(returns.ravel()), self._scale)
        self._count_rows(*returns.shape)
        samples = flatten_steps((transitions, scale.standardize(returns)))
        critic, loss = self._train_epochs(self._critic, samples, key)
        return critic, scale, loss

    def _train_on(self, critic: Learner, minibatch: Tree, key: Key) -> tuple[Learner, Scalar]:
        return self._descend_if_finite(critic, self._loss, minibatch, key)[:2]

    def _loss(self, critic: Tree, minibatch: Tree, key: Key) -> tuple[Scalar, Scalar]:
        (steps, targets), critic = minibatch, self._joined(critic)
        values = map_batch(lambda obs, key: raw_value(critic, obs, key), steps.obs, key=key)
        loss = jnp.mean((values - targets) ** 2 / 2)
        return self._with_aux_loss(loss, UpdateMetrics(), (self.actor, critic), steps, key)[0], loss
