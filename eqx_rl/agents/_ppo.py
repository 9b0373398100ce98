"""Proximal policy optimisation."""

import functools
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from ..core._calls import call, map_batch, map_steps
from ..core._data import Transition
from ..core._learner import Optimizer
from ..core._masks import check_mask, choices
from ..core._policy import Decision, Memory, check_single
from ..core._schedules import Schedule, as_schedule, value_at
from ..core._spaces import Space, flatten_space, is_continuous, num_actions, zeros
from ..core._sums import Moments, mean_where
from ..losses._lambda_returns import batched_lambda_returns
from ..networks._actors import CategoricalActor
from ..networks._composite_actor import CompositeActor
from ..networks._distribution_actor import check_actor, with_method
from ..networks._network import encoded_once
from ..networks._parts import shared_parts, with_parts
from ..networks._recall import first_memory, has_memory, recall, seen_by
from ..networks._roles import DistributionFunction, LikelihoodActor, ValueFunction
from ..networks._values import raw_value, value_of
from ..support._arguments import as_coefficient, as_count
from ..support._gradients import safe_sqrt
from ..support._tree import replace
from ..support._types import Coefficient, Count, Key, Number, Obs, Scalar, Tree
from ._base import AbstractOnPolicyAgent
from ._epochs import AbstractEpochAgent
from ._exploration import first_need, needs_held_noise
from ._learning import AuxLoss, ValueMetrics, explained_variance, value_limit

_SEARCHING_UPDATES = 40


@final
class PPOInfo(ValueMetrics):
    """The report on one update: means over its samples and epochs.

    Attributes:
        policy_loss: Minus the clipped objective.
        value_loss: Half the squared error of the critic, in the units that it learns.
        entropy: That of the actor.
        kl: An estimate of the divergence of the actor from the one that collected.
        clipped: The share of samples whose ratio was outside the clip.
        value: The critic's mean value before the update, in the units of the rewards.
        explained_variance: The share of the returns' variance that those values account for.
    """

    policy_loss: Float[Array, "*members"]
    value_loss: Float[Array, "*members"]
    entropy: Float[Array, "*members"]
    kl: Float[Array, "*members"]
    clipped: Float[Array, "*members"]
    value: Float[Array, "*members"] | None = None
    explained_variance: Float[Array, "*members"] | None = None


@final
class PPO(AbstractOnPolicyAgent, AbstractEpochAgent):
    """Proximal policy optimisation (Schulman et al., 2017), for actions of any space.

    With `r` the ratio of new to old probability, `G` the lambda-return and `A = G - V(s)`, it
    minimises `-min(r A, clip(r) A) + value_weight * (V(s) - G)**2 / 2 - entropy_weight * H`.

    Args:
        actor: A `CategoricalActor`, a `GaussianActor` or a `CompositeActor`; a module with their
            call, `propose` and `assess`; or one whose call returns a distrax distribution.
        critic: A `ValueNetwork`, or any module for which `critic(obs)` is a scalar.
        learning_rate: For both. Schedules count calls of `update`, not minibatches.
        gamma: The discount, from 0 to 1.
        lambda_: The mix of the returns: lower has less variance and more bias.
        clip: How far the ratio may leave 1. It may be a schedule.
        value_weight: The weight of the critic's loss.
        entropy_weight: The weight of the entropy. It may be a schedule.
        num_epochs: Passes over the steps of one update.
        num_minibatches: Gradient steps in each pass. It must divide the number of steps, or with a
            memory the number of sequences. By default it is 8, or the most of 4, 2 and 1 that does.
        normalize_advantages: Whether each update's advantages are brought to mean 0 and variance 1.
        advantage_floor: In that, they are divided by no less than this share of the returns'
            deviation. Once a task is solved they are only noise, which must not be blown up.
        normalize_values: Whether the critic learns returns standardised by the mean and variance of
            all returns so far, so that the scale of the rewards does not matter.
        hold_noise: A run keeps a draw of the actor's noise for up to so many steps; see
            `HeldNoise`. With 1, the actions are independent and the gradient is the paper's.
        optimizer: A function from the learning rate to an optax transformation.
        max_grad_norm: If given, gradients with a larger global norm are scaled down to it.
        aux_loss: `aux_loss((actor, critic), transitions, key)` is added to the loss.
        share_encoder: Whether the critic uses the actor's `encoder`, which both losses then train.
            By default they share any one module that both were given as `encoder=` or `body=`.
        sequence_length: With a `RecurrentEncoder`, minibatches are made of sequences of this many
            steps, which is as far back as a gradient goes. By default each environment's steps are
            one sequence.
        value_clip: If given, the critic gains nothing by moving a value further than this in one
            update, in the units that it learns: its loss is the larger of the plain error and that
            of the clipped value.
        max_kl: If given, an update ends before the first minibatch whose `kl` exceeds it.
        central_critic: For a team in a shared world: whether the critic is built on
            `critic_space(env)`, and so sees the whole world (MAPPO; Yu et al., 2022). It then has
            no memory, shares nothing with the actor, and plays no part in acting.

    Example:
        ```python
        actor = rl.CategoricalActor(env.observation_space, env.action_space, key=key)
        agent = rl.PPO(actor, rl.ValueNetwork(env.observation_space, key=key), clip=0.1)
        ```
    """

    _scale: Moments
    clip: Schedule
    value_weight: Coefficient
    entropy_weight: Schedule
    normalize_advantages: bool = eqx.field(static=True)
    normalize_values: bool = eqx.field(static=True)
    _shared: tuple[str, ...] = eqx.field(static=True)
    hold_noise: int = eqx.field(static=True)
    _needs_held_noise: Bool[Array, "*members"] | None
    advantage_floor: Coefficient | None = None
    value_clip: Schedule | None = None
    max_kl: Coefficient | None = None
    central_critic: bool = eqx.field(default=False, static=True)

    def __init__(
        self,
        actor: LikelihoodActor | DistributionFunction,
        critic: ValueFunction,
        *,
        learning_rate: Schedule = 1e-3,
        gamma: Number = 0.99,
        lambda_: Number = 0.95,
        clip: Schedule = 0.2,
        value_weight: Number = 0.5,
        entropy_weight: Schedule = 0.01,
        num_epochs: Count = 4,
        num_minibatches: Count | None = None,
        normalize_advantages: bool = True,
        advantage_floor: Number | None = 0.1,
        normalize_values: bool = True,
        hold_noise: Count = 64,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = 0.5,
        aux_loss: AuxLoss | None = None,
        share_encoder: bool | None = None,
        sequence_length: Count | None = None,
        value_clip: Schedule | None = None,
        max_kl: Number | None = None,
        central_critic: bool = False,
    ):
        check_actor(actor, ("propose", "assess"), "rl.CategoricalActor")
        self._shared = shared_parts(actor, critic, share_encoder)
        self.central_critic = central_critic
        if central_critic and (self._shared or has_memory(critic)):
            raise ValueError(
                "A central critic has an input of its own, which acting never sees. So give it no "
                "part of the actor, and no `RecurrentEncoder`."
            )
        networks = actor, with_parts(critic, self._shared, None)
        self._set_learner(networks, learning_rate, optimizer, max_grad_norm, aux_loss)
        self._scale = Moments(())
        self._set_epochs(gamma, lambda_, num_epochs, num_minibatches, sequence_length)
        self.clip = as_schedule(clip, "clip")
        self.value_weight = as_coefficient(value_weight, "value_weight")
        self.entropy_weight = as_schedule(entropy_weight, "entropy_weight")
        self.normalize_advantages, self.normalize_values = normalize_advantages, normalize_values
        self.hold_noise = as_count(hold_noise, "hold_noise")
        self._needs_held_noise = first_need(self.hold_noise)
        self.advantage_floor = None
        if advantage_floor is not None:
            self.advantage_floor = as_coefficient(advantage_floor, "advantage_floor")
        self.value_clip = None if value_clip is None else as_schedule(value_clip, "value_clip")
        self.max_kl = None if max_kl is None else as_coefficient(max_kl, "max_kl")

    @property
    def actor(self) -> Tree:
        """The network that acts, as trained so far."""
        return self._learner.model[0]

    @property
    def critic(self) -> Tree:
        """The network behind `value`, whose outputs may be in other units."""
        return self._joined(self._learner.model)[1]

    @property
    def _networks(self) -> Tree:
        return self.actor, self.critic

    @property
    def _has_central_critic(self) -> bool:
        return self.central_critic

    def _joined(self, networks: Tree) -> Tree:
        """The actor, and the critic with the parts that it shares with the actor."""
        return networks[0], with_parts(networks[1], self._shared, networks[0])

    def value(self, obs: Obs, memory: Memory = None) -> Scalar:
        """The expected return from one observation, in the units of the rewards.

        A recurrent agent needs the `memory` that `step` would be given with it. A central critic
        takes a value of `critic_space(env)` as `obs`.
        """
        check_single(self, "value")
        if self.central_critic:
            return self._value(self._learner.model, obs)
        return self._value(*recall(self._learner.model, obs, memory)[:2])

    def _value(self, networks: Tree, obs: Obs) -> Scalar:
        critic = self._joined(networks)[1]
        return value_of(critic, self._scale, seen_by(critic, obs))

    def start(self, *, key: Key) -> Memory:
        return first_memory(self._learner.model)

    def _recall_actor(self, obs: Obs, memory: Memory) -> tuple[Tree, Obs, Memory]:
        (actor, _), obs, memory = recall(self._learner.model, obs, memory)
        return actor, seen_by(actor, obs), memory

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        actor, obs, next_memory = self._recall_actor(obs, memory)
        actor = with_method(actor, "propose")
        if not explore:
            return call(actor, obs), next_memory, None
        action, draw, log_prob = actor.propose(obs, key=key)
        stored = {"memory": memory} if self._is_recurrent else {}
        return action, next_memory, {"draw": draw, "log_prob": log_prob} | stored

    def update(self, transitions: Transition, *, key: Key) -> tuple["PPO", PPOInfo]:
        """Several epochs over steps `[steps, envs]` that this agent took while exploring."""
        check_single(self, "update")
        has_extras = isinstance(transitions.extras, dict) and "log_prob" in transitions.extras
        if not has_extras or (self.central_critic and transitions.critic_obs is None):
            raise ValueError(
                "PPO needs the `extras` of its own `step`: collect with `rl.rollout(agent, ...)`, "
                "leaving `explore` on."
            )
        networks, seen = self._replayed(transitions)
        if self.central_critic:
            seen = replace(seen, obs=seen.critic_obs, next_obs=seen.next_critic_obs)
        # Until it has seen a return, a critic's outputs have no units. Taken as values, they would
        # swamp small rewards, and stay in the statistics.
        is_blank = (self._scale.count == 0) & self.normalize_values

        def value(obs: Obs) -> Scalar:
            return jnp.where(is_blank, 0, self._value(networks, obs))

        returns = batched_lambda_returns(seen, value, self.gamma, self.lambda_).ravel()
        values = map_steps(value, seen.obs).ravel()
        advantages = returns - values
        active = jax.tree.map(jnp.ravel, seen.active)
        scale = self._scale.add(returns, active) if self.normalize_values else self._scale
        if self.normalize_advantages:
            spread = scale.std if self.normalize_values else safe_sqrt(returns.var(where=active))
            advantages = self._normalized(advantages, spread, active)
        outputs = None if self.value_clip is None else self._scale.standardize(values)
        targets = advantages, scale.standardize(returns), outputs
        targets = jax.tree.map(lambda x: x.reshape(seen.reward.shape), targets)
        stop = None if self.max_kl is None else lambda info: info.kl > self.max_kl
        learner, info = self._train_on_rollout((transitions, *targets), key, stop)
        info = replace(
            info,
            value=mean_where(values, active),
            explained_variance=explained_variance(returns - values, returns, active),
            td_error=mean_where(jnp.abs(returns - values), active),
            value_limit=value_limit(transitions.reward, self.gamma),
        )
        holds = needs_held_noise(transitions, self.hold_noise, self.updates < _SEARCHING_UPDATES)
        return self._updated(learner, _scale=scale, _needs_held_noise=holds), info

    def _normalized(self, advantages: Array, spread_of_returns: Scalar, active: Tree) -> Array:
        spread = safe_sqrt(advantages.var(where=active))
        if self.advantage_floor is not None:
            spread = jnp.maximum(spread, self.advantage_floor * spread_of_returns)
        return (advantages - advantages.mean(where=active)) / jnp.where(spread > 0, spread, 1)

    def _loss(self, networks: Tree, minibatch: Tree, key: Key) -> tuple[Scalar, PPOInfo]:
        networks = self._joined(networks)
        terms = map_batch(functools.partial(self._terms, networks), *minibatch, key=key)
        info = jax.tree.map(lambda x: mean_where(x, minibatch[0].active), terms)
        bonus = value_at(self.entropy_weight, self.updates) * info.entropy
        loss = info.policy_loss + self.value_weight * info.value_loss - bonus
        return self._with_aux_loss(loss, info, networks, minibatch[0], key)

    def _terms(
        self,
        networks: Tree,
        step: Transition,
        advantage: Scalar,
        target: Scalar,
        old_value: Scalar | None,
        key: Key,
    ) -> PPOInfo:
        (actor, critic), extras = networks, step.extras
        obs = seen_by(actor, step.obs)
        critic_obs = step.critic_obs if self.central_critic else seen_by(critic, step.obs)
        if "encoder" in self._shared:
            actor, critic = encoded_once(networks, obs, key)
        actor = with_method(actor, "propose")
        # With one key for both, a shared part makes one forward pass.
        log_prob, entropy = call(actor, obs, extras["draw"], key=key, method="assess")
        log_ratio, clip = log_prob - extras["log_prob"], value_at(self.clip, self.updates)
        ratio = jnp.exp(jnp.minimum(log_ratio, 20))  # An infinite ratio has a gradient of NaN.
        clipped = jnp.clip(ratio, 1 - clip, 1 + clip)
        return PPOInfo(
            policy_loss=-jnp.minimum(ratio * advantage, clipped * advantage),
            value_loss=self._value_loss(raw_value(critic, critic_obs, key), old_value, target),
            entropy=entropy,
            kl=ratio - 1 - log_ratio,
            clipped=(ratio != clipped).astype(ratio.dtype),
        )

    def _value_loss(self, value: Scalar, old: Scalar | None, target: Scalar) -> Scalar:
        if self.value_clip is None or old is None:
            return (value - target) ** 2 / 2
        limit = value_at(self.value_clip, self.updates)
        clipped = jnp.clip(value, old - limit, old + limit)
        return jnp.maximum((value - target) ** 2, (clipped - target) ** 2) / 2

    def _check_networks(self, observation_space: Space, action_space: Space) -> None:
        obs, memory = zeros(observation_space), first_memory(self._learner.model)
        actor = with_method(self.actor, "propose")
        if isinstance(actor, CategoricalActor):
            num_actions(action_space, "A CategoricalActor")
        if isinstance(actor, CategoricalActor | CompositeActor) or actor is not self.actor:
            check_mask(obs, action_space)
            _check_choices(eqx.filter_eval_shape(self._choices, obs, memory), action_space)
        value = (lambda _: None) if self.central_critic else lambda obs: self.value(obs, memory)
        self._try_out(obs, action_space, value)

    def _choices(self, obs: Obs, memory: Memory) -> list[int | None]:
        actor, obs, _ = self._recall_actor(obs, memory)
        return with_method(actor, "propose")._choices(obs)


def _check_choices(own: list[int | None], action_space: Space) -> None:
    """`own` has the number of values that the actor gives each part, if that is categorical."""
    for n, part in zip(own, flatten_space(action_space)[0]):
        if n is not None and not is_continuous(part) and n != (actions := choices(part)[1]):
            raise ValueError(
                f"`actor` chooses among {n} actions, but the environment has {actions}: build it "
                "from `env.action_space`."
            )
