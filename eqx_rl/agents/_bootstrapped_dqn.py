"""Deep exploration with an ensemble of Q-networks."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from jaxtyping import Array, Float

from ..backend._random import fused, random_index, split
from ..core._calls import call, check_single
from ..core._data import Extras, unmask
from ..core._learner import Learner, Optimizer, Schedule, Target
from ..core._policy import Decision, Memory
from ..core._population import leading_size
from ..losses._td import GreedyTarget, HuberLoss, QLoss, QSample, QTarget, greedy
from ..networks._encoder import network_inputs
from ..networks._mlp import shares_noise
from ..networks._recall import has_memory
from ..networks._roles import ValueFunction
from ..support._arguments import as_coefficient, as_int32_leaf, as_n_steps
from ..support._tree import copy, replace
from ..support._types import Coefficient, Counts, Key, Network, Number, Obs
from ._exploration import (
    AbstractExploration,
    EpsilonGreedy,
    NoiseHold,
    chosen_exploration,
    explored_action,
)
from ._learning import AuxLoss, as_aux_loss, chosen_term, setting_at
from ._q_learning import AbstractQAgent, network_outputs
from ._sequence_replay import StepLoss


@final
class BootstrappedDQN(AbstractQAgent):
    """Bootstrapped DQN with randomized priors (Osband et al., 2016 and 2018).

    Head `k` values actions as `q_network[k](obs) + prior_scale * priors[k](obs)`, where the prior
    never learns, and bootstraps from its own target. One head, drawn at the start, acts for a whole
    episode: it is the agent's memory. Each step is stored with a random mask of the heads that may
    learn from it, so build the buffer from `example_transition(env, agent)`. Without exploration
    the agent is greedy in the mean of the heads.

    Args:
        q_network: A stack of networks, one for each head, each giving `[actions]`.
        priors: As many networks again, with weights of their own; or `None` for no priors.
        prior_scale: Make it five times the returns that might be found, or more.
        mask_probability: The chance that a head may learn from a step.

    The other arguments are those of `DQN`, except that `epsilon` is 0 by default. The terms of
    the loss are given one head at a time.
    """

    priors: Network
    prior_scale: Coefficient
    mask_probability: Coefficient
    huber_delta = setting_at("td_loss.huber_delta")
    num_heads: int = eqx.field(static=True)
    value_networks = ()  # A stack of heads cannot be called, and lacks the priors.

    def __init__(
        self,
        q_network: ValueFunction,
        priors: ValueFunction | None = None,
        *,
        prior_scale: Number = 5.0,
        mask_probability: Number = 0.5,
        learning_rate: Schedule = 1e-3,
        gamma: Number = 0.99,
        n_steps: Counts = 1,
        epsilon: Schedule | None = None,
        double: bool | None = None,
        huber_delta: Number | None = None,
        tau: Number = 1.0,
        target_period: Number = 4,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = None,
        exploration: AbstractExploration | None = None,
        td_target: QTarget | None = None,
        td_loss: QLoss | None = None,
        aux_loss: AuxLoss | None = None,
    ):
        if has_memory((q_network, priors)):
            raise TypeError(
                "BootstrappedDQN's heads cannot have a `RecurrentEncoder`. Use `rl.DQN`, or give "
                "them a history with `rl.FrameStack`."
            )
        self.num_heads = leading_size(q_network, "q_network")
        self.sequences = None
        if priors is not None and (count := leading_size(priors, "priors")) != self.num_heads:
            raise ValueError(
                f"There are {self.num_heads} heads but {count} `priors`: give one each."
            )
        self.learner = Learner(
            q_network, learning_rate=learning_rate, optimizer=optimizer, max_grad_norm=max_grad_norm
        )
        self.aux_loss = as_aux_loss(aux_loss)
        self.target = Target(
            self.learner.model, tau=tau, period=as_int32_leaf(target_period, "target_period")
        )
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        self.n_steps = as_n_steps(n_steps)
        self.takes_short_windows = False
        self.exploration = chosen_exploration(exploration, epsilon, default=EpsilonGreedy(0.0))
        self.noise_hold = NoiseHold(1)  # Each step draws a mask of its own.
        self.td_target = chosen_term(td_target, "td_target(sample)", GreedyTarget, double=double)
        self.td_loss = chosen_term(
            td_loss, "td_loss(sample, target)", HuberLoss, huber_delta=huber_delta
        )
        self.priors = copy(priors)
        self.prior_scale = as_coefficient(prior_scale, "prior_scale")
        self.mask_probability = as_coefficient(mask_probability, "mask_probability", high=1.0)

    def uncertainty(self, obs: Obs) -> Float[Array, " actions"]:
        """The heads' disagreement: the standard deviation of their values of each action."""
        check_single(self, "uncertainty")
        return self.outputs(self.q_network, obs, None).std(1)

    def start(self, *, key: Key) -> Memory:
        return random_index(key, self.num_heads)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        noise_key, action_key, mask_key = split(key, 3)
        mask = jr.bernoulli(fused(mask_key), self.mask_probability, (self.num_heads,))
        if not explore:
            return greedy(self.q_values(obs), unmask(obs)[1]), memory, mask
        values = self.outputs(self.q_network, obs, noise_key)[:, memory]
        action = explored_action(self.exploration, values, obs, self.updates, action_key)
        return action, memory, mask

    def outputs(self, network: Network, obs: Obs, key: Key | None) -> Float[Array, "actions heads"]:
        obs = network_inputs(obs)

        def head(network: Network, prior: Network, key: Key | None) -> Array:
            values = network_outputs(network, obs, key, ("actions",))
            if prior is None:
                return values
            return values + self.prior_scale * call(prior, obs)

        key_axis = None
        if key is not None and not shares_noise(network):
            key = split(key, self.num_heads)
            key_axis = 0
        each_head = eqx.filter_vmap(head, in_axes=(eqx.if_array(0), eqx.if_array(0), key_axis))
        return each_head(network, self.priors, key).T

    def sample_loss(self, sample: QSample, extras: Extras) -> StepLoss:
        if extras is None or jnp.shape(extras) != (self.num_heads,):
            raise ValueError(
                f"Each transition's `extras` must be a mask of the {self.num_heads} heads: build "
                "the buffer from `rl.example_transition(env, agent)`, and store what `step` gives."
            )
        names = "values", "target_values", "next_values", "next_target_values"

        def head_loss(values: dict[str, Array]) -> StepLoss:
            return AbstractQAgent.sample_loss(self, replace(sample, **values), None)

        heads = jax.vmap(head_loss, 1)({name: getattr(sample, name) for name in names})
        heads = heads._replace(loss=jnp.where(extras, heads.loss, 0))
        return jax.tree.map(jnp.mean, heads)
