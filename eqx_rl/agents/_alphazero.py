"""Self-play with a search of the true rules."""

import functools
from typing import final

import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from jaxtyping import Array, Float, Integer

from ..backend._kernels import argmax, log_softmax
from ..backend._random import fused, split
from ..core._calls import call, check_single, map_batch
from ..core._data import Transition, unmask
from ..core._env import Position
from ..core._learner import Learner, Optimizer, Schedule, as_schedule, value_at
from ..core._masks import check_mask, mask_logits, sample_action
from ..core._policy import Decision, Memory, Needs
from ..core._spaces import Space, num_actions, zeros
from ..losses._rollout_terms import LambdaReturns, RolloutTarget, ValuedRollout
from ..networks._densities import categorical_entropy, draw_category
from ..networks._encoder import network_inputs
from ..networks._recall import has_memory
from ..networks._roles import PolicyValueFunction
from ..planners._search_policy import SearchPolicy
from ..planners._tree_search import TreeSearch, check_is_search
from ..support._arguments import as_coefficient
from ..support._tree import conform, copy, replace
from ..support._types import Coefficient, Count, Key, Network, Networks, Number, Obs, Scalar, Tree
from ._base import AbstractOnPolicyAgent
from ._epochs import Epochs
from ._learning import (
    AbstractLearningAgent,
    AuxLoss,
    UpdateMetrics,
    as_aux_loss,
    checked_term,
    chosen_term,
    setting_at,
)


@final
class AlphaZeroInfo(UpdateMetrics):
    """The report on one update: the means of the two losses, and of the policy's entropy."""

    policy_loss: Float[Array, "*members"]
    value_loss: Float[Array, "*members"]
    entropy: Float[Array, "*members"]


@final
class AlphaZero(AbstractOnPolicyAgent, AbstractLearningAgent):
    """AlphaZero (Silver et al., 2018): it plays both sides of a game, searching the true rules.

    The network learns the search's policy, and the lambda-return of the player to move. Runs,
    `rollout`, `match` and `Against` give the agent the game's state, so there it searches. `act`
    has only an observation, and plays the network's own move.

    Args:
        network: A `PolicyValueNetwork`, or any module from an observation to `(logits, value)`.
        search: A `TreeSearch`.
        lambda_: 1 learns the outcomes of games, and less leans on the network's later values. By
            default it is 0.8.
        epsilon: The chance of a random move in self-play, so that it also meets the positions that
            a weak opponent leads to. Returns stop at such a move, on the search's value.
        value_weight: The weight of the value's loss.

    The other arguments are those of `PPO`.

    Example:
        ```python
        game = rl.PgxEnv("tic_tac_toe")
        network = rl.PolicyValueNetwork(game.observation_space, game.action_space, key=key)
        agent = rl.AlphaZero(network, rl.TreeSearch(game.action_space))
        ```
    """

    updates: Integer[Array, "*members"]
    gamma: Coefficient
    epochs: Epochs
    td_target: RolloutTarget
    search: TreeSearch
    epsilon: Schedule
    value_weight: Coefficient

    lambda_ = setting_at("td_target.lambda_")
    num_epochs = setting_at("epochs.num_epochs")
    num_minibatches = setting_at("epochs.num_minibatches")

    def __init__(
        self,
        network: PolicyValueFunction,
        search: TreeSearch,
        *,
        learning_rate: Schedule = 2e-3,
        gamma: Number = 1.0,
        lambda_: Number | None = None,
        epsilon: Schedule = 0.4,
        value_weight: Number = 1.0,
        num_epochs: Count = 2,
        num_minibatches: Count = 8,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = 5.0,
        td_target: RolloutTarget | None = None,
        aux_loss: AuxLoss | None = None,
    ):
        check_is_search(search)
        self.search = copy(search)
        self.learner = Learner(
            network, learning_rate=learning_rate, optimizer=optimizer, max_grad_norm=max_grad_norm
        )
        self.aux_loss = as_aux_loss(aux_loss)
        self.updates = jnp.zeros((), jnp.int32)
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        self.epochs = Epochs(num_epochs, num_minibatches)
        self.td_target = chosen_term(
            td_target,
            "td_target(rollout)",
            functools.partial(LambdaReturns, lambda_=0.8),
            lambda_=lambda_,
        )
        if has_memory(network):
            raise TypeError("AlphaZero keeps no memory: give it no `RecurrentEncoder`.")
        self.epsilon = as_schedule(epsilon, "epsilon", high=1.0)
        self.value_weight = as_coefficient(value_weight, "value_weight")

    @property
    def network(self) -> Network:
        """The network that learns."""
        return self.learner.model

    @property
    def needs(self) -> Needs:
        return Needs(position=True)

    def minibatch_sizes(self, horizon: int, num_envs: int) -> list[int]:
        return [self.epochs.minibatch_size(self.learner.model, horizon, num_envs)]

    def predict(self, obs: Obs) -> tuple[Float[Array, " actions"], Scalar]:
        """The network's log-probability of each move, and its value for the player to move."""
        check_single(self, "predict")
        return _predict(self.network, obs)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        if not isinstance(obs, Position):
            log_probs = self.predict(obs)[0]
            return draw_category(log_probs, key) if explore else argmax(log_probs), None, None
        search_key, chance_key, move_key = split(key, 3)
        policy = SearchPolicy(self.search, self.predict, gamma=self.gamma)
        position = replace(obs, takes_turns=obs.takes_turns is not False)
        action, _, extras = policy.step(position, None, key=search_key, explore=explore)
        if not explore:
            return action, None, None
        random = sample_action(obs.env.action_space, unmask(obs.obs)[1], key=move_key)
        is_random = jr.uniform(fused(chance_key)) < value_at(self.epsilon, self.updates)
        return jnp.where(is_random, random, action), None, extras | {"is_random": is_random}

    def update(self, transitions: Transition, *, key: Key) -> tuple["AlphaZero", AlphaZeroInfo]:
        """Several epochs over moves `[steps, envs]` of its own self-play."""
        check_single(self, "update")
        if not isinstance(extras := transitions.extras, dict) or "is_random" not in extras:
            raise ValueError(
                "AlphaZero needs the `extras` of its own search: collect with "
                "`rl.rollout(agent, ...)`, leaving `explore` on."
            )
        reward = jnp.where(extras["is_random"], extras["value"], transitions.reward)
        cut = replace(
            transitions, reward=reward, terminated=transitions.terminated | extras["is_random"]
        )
        # The next value is the opponent's, so the discount is negative.
        rollout = ValuedRollout.of(cut, lambda obs: self.predict(obs)[1], -self.gamma)
        returns = checked_term(self.td_target(rollout), rollout.values.shape, "td_target")
        learner, info = self.epochs.train(
            self.descend, self.learner, self._loss, (transitions, returns), key=key
        )
        return replace(self, learner=learner, updates=optax.safe_increment(self.updates)), info

    def _loss(self, networks: Networks, minibatch: Tree, key: Key) -> tuple[Scalar, AlphaZeroInfo]:
        def terms(step: Transition, target: Scalar, key: Key) -> AlphaZeroInfo:
            log_probs, value = _predict(networks, step.obs, key)
            policy = step.extras["policy"]
            policy_loss = -jnp.sum(jnp.where(policy > 0, policy * log_probs, 0))
            return AlphaZeroInfo(
                policy_loss, (value - target) ** 2 / 2, categorical_entropy(log_probs)
            )

        info = jax.tree.map(jnp.mean, map_batch(terms, *minibatch, key=key))
        loss = info.policy_loss + self.value_weight * info.value_loss
        return self.with_aux_loss(loss, info, networks, minibatch[0], key)

    def check_networks(self, observation_space: Space, action_space: Space) -> None:
        obs = zeros(observation_space)
        actions = num_actions(action_space, "AlphaZero")
        check_mask(obs, action_space)
        self.search.check_actions(action_space)
        like = jnp.zeros(actions), jnp.zeros(())
        jax.eval_shape(
            lambda: conform(tuple(call(self.network, network_inputs(obs))), like, "network(obs)")
        )


def _predict(network: Network, obs: Obs, key: Key | None = None) -> tuple[Array, Scalar]:
    logits, value = call(network, network_inputs(obs), key=key)
    return log_softmax(mask_logits(logits, unmask(obs)[1])), value
