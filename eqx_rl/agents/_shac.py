"""Short-horizon actor-critic."""

from typing import final

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from ..core._calls import check_single, map_batch
from ..core._data import Transition
from ..core._learner import Learner, Optimizer, Schedule, Target
from ..core._sums import Moments
from ..losses._rollout_terms import LambdaReturns, RolloutTarget, ValuedRollout
from ..networks._network import raw_value
from ..networks._parts import shared_parts, with_parts
from ..networks._roles import ReparameterizedActor, ValueFunction
from ..support._arguments import as_coefficient
from ..support._tree import replace, select
from ..support._types import Count, Key, Leaf, Network, Networks, Number, Obs, Scalar, Tree
from ._base import Collect, check_method
from ._epochs import Epochs
from ._learning import AuxLoss, UpdateMetrics, as_aux_loss, checked_term, chosen_term, setting_at
from ._pathwise import AbstractPathwiseActor


@final
class SHACInfo(UpdateMetrics):
    """The report on one update: `grad_norm` and `skipped` as for APG, and the critic's loss."""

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
        lambda_: The mix of the critic's returns; by default 0.95.
        td_target: As for `PPO`: what the critic learns.
        tau: How far the target critic moves towards the critic after each update.
        num_epochs: The critic's passes over the steps of one update.
        num_minibatches: Its gradient steps in each pass. It must divide the number of steps.
        share_encoder: As for `PPO`, except that only the actor's loss trains what is shared.

    The other arguments are those of `APG`, and serve both networks. `aux_loss` is given
    `(actor, critic)`, and is added to the loss of each.
    """

    critic_learner: Learner
    target: Target
    return_moments: Moments
    epochs: Epochs
    td_target: RolloutTarget
    shared: tuple[str, ...] = eqx.field(static=True)

    lambda_ = setting_at("td_target.lambda_")
    num_epochs = setting_at("epochs.num_epochs")
    num_minibatches = setting_at("epochs.num_minibatches")

    def minibatch_sizes(self, horizon: int, num_envs: int) -> list[int]:
        return [self.epochs.minibatch_size(self.critic_learner.model, horizon, num_envs)]

    def __init__(
        self,
        actor: ReparameterizedActor,
        critic: ValueFunction,
        *,
        learning_rate: Schedule = 3e-3,
        gamma: Number = 0.97,
        lambda_: Number | None = None,
        tau: Number = 0.8,
        num_epochs: Count = 4,
        num_minibatches: Count = 4,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = 1.0,
        td_target: RolloutTarget | None = None,
        aux_loss: AuxLoss | None = None,
        share_encoder: bool | None = None,
    ):
        check_method(actor, "sample", "actor", "rl.GaussianActor")
        self.learner = Learner(
            actor, learning_rate=learning_rate, optimizer=optimizer, max_grad_norm=max_grad_norm
        )
        self.aux_loss = as_aux_loss(aux_loss)
        self.shared = shared_parts(actor, critic, share_encoder)
        critic = with_parts(critic, self.shared, None)
        self.critic_learner = self.learner.follower(critic)
        self.target = Target(critic, tau=tau)
        self.return_moments = Moments(())
        self.updates = jnp.zeros((), jnp.int32)
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        self.epochs = Epochs(num_epochs, num_minibatches)
        self.td_target = chosen_term(
            td_target, "td_target(rollout)", LambdaReturns, lambda_=lambda_
        )
        self.skipped = jnp.zeros((), jnp.int32)

    @property
    def critic(self) -> Network:
        """The network behind `value`, whose outputs may be in other units."""
        return self._joined(self.critic_learner.model)

    @property
    def networks(self) -> Networks:
        return self.actor, self.critic

    def _joined(self, critic: Network) -> Network:
        return with_parts(critic, self.shared, self.actor)

    @property
    def tau(self) -> Leaf:
        return self.target.tau

    def value(self, obs: Obs) -> Scalar:
        """The expected return from one observation, in the units of the rewards."""
        check_single(self, "value")
        return self.return_moments.restore(raw_value(self.critic, obs))

    def terminal_value(self, obs: Obs) -> Scalar:
        value = self.return_moments.restore(raw_value(self._joined(self.target.model), obs))
        # Until it has seen a return, a critic's outputs have no units. They would swamp rewards.
        return jnp.where(self.return_moments.count == 0, 0, value)

    def update(self, collect: Collect, *, key: Key) -> tuple["SHAC", SHACInfo, Tree]:
        agent, info, transitions, rest = self.update_actor(collect, key)
        critic, scale, loss = self._update_critic(transitions, key)
        target = self.target.track(critic.model)
        agent = replace(agent, critic_learner=critic, return_moments=scale, target=target)
        info = SHACInfo(info.skipped, loss, aux_loss=info.aux_loss, grad_norm=info.grad_norm)
        return agent, info, rest

    def _update_critic(self, transitions: Transition, key: Key) -> tuple[Learner, Moments, Scalar]:
        rollout = ValuedRollout.of(transitions, self.terminal_value, self.gamma)
        returns = checked_term(self.td_target(rollout), rollout.values.shape, "td_target")
        moments = self.return_moments
        moments = select(jnp.isfinite(returns).all(), moments.add(returns.ravel()), moments)

        def descend(critic: Learner, *args: Tree) -> tuple[Learner, Scalar]:
            critic, loss, _, _ = self.descend_if_finite(critic, *args)
            return critic, loss

        samples = transitions, moments.standardize(returns)
        critic, loss = self.epochs.train(descend, self.critic_learner, self._loss, samples, key=key)
        return critic, moments, loss

    def _loss(self, critic: Network, minibatch: Tree, key: Key) -> tuple[Scalar, Scalar]:
        steps, targets = minibatch
        critic = self._joined(critic)
        values = map_batch(lambda obs, key: raw_value(critic, obs, key), steps.obs, key=key)
        loss = jnp.mean((values - targets) ** 2 / 2)
        total, _ = self.with_aux_loss(loss, UpdateMetrics(), (self.actor, critic), steps, key)
        return total, loss
