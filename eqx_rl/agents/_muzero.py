"""MuZero."""

import functools
import math
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from ..backend._random import split
from ..core._calls import check_single, extra_key, map_batch
from ..core._data import (
    Batch,
    Masked,
    Transition,
    first_steps,
    unmask,
    windows_of,
    with_finite_ends,
)
from ..core._learner import Learner, Optimizer, Schedule, Target
from ..core._masks import check_mask
from ..core._policy import Decision, Memory
from ..core._spaces import Discrete, Space, zeros
from ..losses._two_hot import from_two_hot, two_hot_loss
from ..losses._unroll import unroll_targets
from ..networks._roles import DynamicsFunction, EncoderFunction, PredictionFunction
from ..planners._tree_search import SearchResult, TreeSearch, check_is_search
from ..support._arguments import as_coefficient, as_count
from ..support._tracing import is_traced
from ..support._tree import conform, copy, replace
from ..support._types import (
    Action,
    Coefficient,
    Count,
    Key,
    Leaf,
    Network,
    Networks,
    Number,
    Obs,
    Scalar,
    Tree,
)
from ._base import AbstractReplayAgent
from ._latent_model import LatentModel
from ._learning import AbstractLearningAgent, AuxLoss, ValueMetrics, as_aux_loss, setting_at


@final
class MuZeroInfo(ValueMetrics):
    """The report on one update.

    Attributes:
        priorities: The absolute error of each sample's first value.
        loss: The weighted mean of the whole loss. The next fields are the means of its parts.
        value: The mean of each sample's first value.
    """

    priorities: Float[Array, "..."]
    loss: Float[Array, "*members"]
    reward_loss: Float[Array, "*members"]
    value_loss: Float[Array, "*members"]
    policy_loss: Float[Array, "*members"]
    consistency_loss: Float[Array, "*members"]
    entropy: Float[Array, "*members"]
    value: Float[Array, "*members"]


@final
class MuZero(AbstractReplayAgent, AbstractLearningAgent):
    """MuZero (Schrittwieser et al., 2020): it acts by searching a model of latent states.

    The model is unrolled along recorded actions, and learns the rewards, the n-step returns and the
    search's policies. Each step stores the extras `{"policy": ..., "value": ...}` of its search.

    Args:
        representation: `Representation`, or any module from an observation to a latent array.
        dynamics: `LatentDynamics`, or any from `(latent, action)` to `(latent, reward logits)`.
        prediction: `Prediction`, or any from a latent to `(policy logits, value logits)`.
        search: A `TreeSearch`.
        learning_rate: A number or a schedule. Schedules count calls of `update`.
        gamma: The discount, from 0 to 1.
        unroll_steps: How many steps the model is unrolled.
        n_steps: The length of the returns.
        max_reward: The reward's logits are over `[-max_reward, max_reward]`, and targets outside
            are clipped. A range that is far too wide learns slowly. By default it is 20.
        max_value: Likewise for the value; by default 1,000.
        value_weight: The weight of the value's loss.
        consistency_weight: The weight of the squared distance between each unrolled latent and the
            target network's latent of the true observation (after Ye et al., 2021).
        entropy_weight: The weight of a bonus for the policy's entropy.
        fresh_values: Whether all returns end on the target network's value, rather than on the
            stored value of the search, which grows stale.
        reanalyze: The share of each batch whose policies are searched anew, and whose values are
            fresh. It is a size. Each such sample costs `unroll_steps + 1` searches.
        tau: How far the target networks move towards the networks at each update.
        optimizer: A function from the learning rate to an optax transformation.
        max_grad_norm: If given, gradients with a larger global norm are scaled down to it.
        aux_loss: `aux_loss(networks, transitions, key)` is added to the loss. It is given
            the three networks as a tuple.
    """

    search: TreeSearch
    target: Target
    gamma: Coefficient
    max_reward: Coefficient
    max_value: Coefficient
    value_weight: Coefficient
    consistency_weight: Coefficient
    entropy_weight: Coefficient
    unroll_steps: int = eqx.field(static=True)
    n_steps: int = eqx.field(static=True)
    fresh_values: bool = eqx.field(static=True)
    reanalyze: float = eqx.field(static=True)
    updates = setting_at("learner.updates")

    def __init__(
        self,
        representation: EncoderFunction,
        dynamics: DynamicsFunction,
        prediction: PredictionFunction,
        search: TreeSearch,
        *,
        learning_rate: Schedule = 2e-3,
        gamma: Number = 0.99,
        unroll_steps: Count = 3,
        n_steps: Count = 5,
        max_reward: Number | None = None,
        max_value: Number | None = None,
        value_weight: Number = 1.0,
        consistency_weight: Number = 1.0,
        entropy_weight: Number = 0.01,
        fresh_values: bool = True,
        reanalyze: Number = 0.0,
        tau: Number = 0.05,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = 5.0,
        aux_loss: AuxLoss | None = None,
    ):
        check_is_search(search)
        networks = representation, dynamics, prediction
        self.search = copy(search)
        self.learner = Learner(
            networks, learning_rate=learning_rate, optimizer=optimizer, max_grad_norm=max_grad_norm
        )
        self.aux_loss = as_aux_loss(aux_loss)
        self.target = Target(networks, tau=tau)
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        if max_reward is None:
            max_reward = 20.0
        if max_value is None:
            max_value = 1_000.0
        self.max_reward = as_coefficient(max_reward, "max_reward", 1e-30, 1e30)
        self.max_value = as_coefficient(max_value, "max_value", 1e-30, 1e30)
        self.value_weight = as_coefficient(value_weight, "value_weight")
        self.consistency_weight = as_coefficient(consistency_weight, "consistency_weight")
        self.entropy_weight = as_coefficient(entropy_weight, "entropy_weight")
        self.unroll_steps = as_count(unroll_steps, "unroll_steps")
        self.n_steps = as_count(n_steps, "n_steps")
        self.fresh_values = fresh_values
        self.reanalyze = _as_share(reanalyze)

    @property
    def representation(self) -> Network:
        return self.learner.model[0]

    @property
    def dynamics(self) -> Network:
        return self.learner.model[1]

    @property
    def prediction(self) -> Network:
        return self.learner.model[2]

    @property
    def tau(self) -> Leaf:
        return self.target.tau

    @property
    def window(self) -> int:
        return self.unroll_steps + self.n_steps + 1

    def _model(self, networks: Networks) -> LatentModel:
        return LatentModel(networks, self.max_reward, self.max_value)

    def prior_action(self, obs: Obs) -> Action:
        """The likeliest action of the policy network: the cheap way to act, without a search."""
        check_single(self, "prior_action")
        model = self._model(self.learner.model)
        logits, _ = model.predict(model.encode(obs))
        return self.search.greedy_action(logits, unmask(obs)[1])

    def _search(self, obs: Obs, key: Key, explore: bool) -> SearchResult:
        model = self._model(self.learner.model)
        legal = unmask(obs)[1]
        latent = model.encode(obs)
        root = latent if legal is None else Masked(latent, legal)
        settings = {"predict": model.predict, "gamma": self.gamma, "explore": explore}
        return self.search.optimize(model.step, latent, root, **settings, key=key)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        check_single(self, "step")
        found = self._search(obs, key, explore)
        return found.action, None, {"policy": found.policy, "value": found.value}

    def update(self, batch: Batch, *, key: Key) -> tuple["MuZero", MuZeroInfo]:
        """One gradient step on the weighted mean loss of `batch`, and one move of the targets."""
        check_single(self, "update")
        windows, mask = windows_of(batch, self.window)
        if not isinstance(windows.extras, dict) or not {"policy", "value"} <= windows.extras.keys():
            raise ValueError(
                "MuZero needs the `extras` of its own `step`: build the buffer from "
                "`rl.example_transition(env, agent)`."
            )
        renewed = math.ceil(self.reanalyze * len(mask))
        policies = self._policies(windows, renewed, key)
        fresh = (jnp.arange(len(mask)) < renewed) | self.fresh_values

        def loss(networks: Networks) -> tuple[Scalar, MuZeroInfo]:
            sample_loss = functools.partial(self._sample_loss, networks)
            each = map_batch(
                sample_loss, (windows, mask, policies, fresh), key=extra_key(key, "loss")
            )
            total = jnp.mean(batch.weights * each.loss)
            info = replace(jax.tree.map(jnp.mean, each), priorities=each.priorities, loss=total)
            return self.with_aux_loss(total, info, networks, first_steps(windows), key)

        learner, info = self.descend(self.learner, loss)
        return replace(self, learner=learner, target=self.target.track(learner.model)), info

    def _policies(self, windows: Transition, renewed: int, key: Key) -> Array:
        """The policy's targets, searched anew for the first `renewed` windows."""
        positions = self.unroll_steps + 1
        policies = windows.extras["policy"][:, :positions]
        if not renewed:
            return policies
        obs = jax.tree.map(lambda x: x[:renewed, :positions], windows.obs)
        search = jax.vmap(jax.vmap(lambda obs, key: self._search(obs, key, True).policy))
        return policies.at[:renewed].set(search(obs, split(key, (renewed, positions))))

    def _sample_loss(self, networks: Networks, sample: Tree, key: Key) -> MuZeroInfo:
        window, mask, policies, fresh = sample
        target = self._model(self.target.model)
        steps = self.unroll_steps
        settings = {"fresh": fresh, "gamma": self.gamma, "n_steps": self.n_steps}
        targets = unroll_targets(window, mask, window.extras["value"], target.value, **settings)
        taken = with_finite_ends(jax.tree.map(lambda x: x[:steps], window))
        first = jax.tree.map(lambda x: x[0], window.obs)
        latents, rewards, logits, values = self._model(networks).unroll(first, taken.action, key)

        def total(losses: Array, counted: Array) -> Scalar:
            """The first position counts fully, and the unrolled ones share as much again."""
            losses = jnp.where(counted, losses.reshape(len(losses), -1).sum(1), 0)
            return losses[-steps:].mean() + losses[:-steps].sum()

        scalar_loss = jax.vmap(two_hot_loss, (0, 0, None))
        log_probs = jax.nn.log_softmax(logits)
        reward_losses = scalar_loss(rewards, targets.reward[:-1], self.max_reward)
        reward = total(reward_losses, targets.known[:-1])
        value = total(scalar_loss(values, targets.value, self.max_value), targets.known)
        policy = total(-policies * log_probs, targets.real)
        entropy = total(-jnp.exp(log_probs) * log_probs, targets.real)
        distances = (latents - jax.vmap(target.encode)(taken.next_obs)) ** 2 / latents[0].size
        consistency = total(distances, targets.real[:-1])
        loss = reward + self.value_weight * value + policy - self.entropy_weight * entropy
        loss += self.consistency_weight * consistency
        first_value = from_two_hot(values[0], self.max_value)
        error = jnp.abs(first_value - targets.value[0])
        parts = reward, value, policy, consistency, entropy
        return MuZeroInfo(error, loss, *parts, first_value, td_error=error)

    def check_networks(self, observation_space: Space, action_space: Space) -> None:
        obs = zeros(observation_space)
        action = zeros(action_space)
        if isinstance(action_space, Discrete):
            check_mask(obs, action_space)
        self.search.check_actions(action_space)
        jax.eval_shape(lambda: conform(self.prior_action(obs), action, "action"))


def _as_share(value: Any) -> float:
    if is_traced(value) or jnp.shape(value) != () or not 0 <= value <= 1:
        raise ValueError(
            f"`reanalyze` must be a plain number in [0, 1], got {value!r}. It is a size, so it "
            "cannot differ between members."
        )
    return float(value)
