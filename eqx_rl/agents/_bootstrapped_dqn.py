"""Deep exploration with an ensemble of Q-networks."""

import math
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from jaxtyping import Array, Float

from ..backend._random import fused, random_index, split
from ..core._calls import call
from ..core._data import Extras
from ..core._learner import Optimizer
from ..core._policy import Decision, Memory, check_single
from ..core._population import leading_size
from ..core._schedules import Schedule
from ..core._spaces import unmask
from ..losses._n_step import NStep
from ..losses._td import bootstrapped, double_q_value, greedy, td_loss
from ..networks._layers import shares_noise
from ..networks._parts import inputs
from ..networks._recall import has_memory
from ..networks._roles import ValueFunction
from ..support._arguments import as_coefficient
from ..support._tree import copy
from ..support._types import Coefficient, Counts, Key, Number, Obs, Scalar, Tree
from ._learning import AuxLoss
from ._q_learning import AbstractQAgent, network_outputs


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

    The other arguments are those of `DQN`, except that `epsilon` is 0 by default.
    """

    priors: Tree
    prior_scale: Coefficient
    mask_probability: Coefficient
    huber_delta: Coefficient
    num_heads: int = eqx.field(static=True)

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
        epsilon: Schedule = 0.0,
        double: bool = True,
        huber_delta: Number = math.inf,
        tau: Number = 1.0,
        target_period: Number = 4,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = None,
        aux_loss: AuxLoss | None = None,
    ):
        if has_memory((q_network, priors)):
            raise TypeError(
                "BootstrappedDQN's heads cannot have a `RecurrentEncoder`. Use `rl.DQN`, or give "
                "them a history with `rl.FrameStack`."
            )
        self.num_heads, self._sequences = leading_size(q_network, "q_network"), None
        if priors is not None and (count := leading_size(priors, "priors")) != self.num_heads:
            raise ValueError(
                f"There are {self.num_heads} heads but {count} `priors`: give one each."
            )
        self._set_learner(q_network, learning_rate, optimizer, max_grad_norm, aux_loss)
        self._set_targets(gamma, n_steps, tau, target_period)
        self._set_choices(epsilon, double, hold_noise=1)  # Each step draws a mask of its own.
        self.priors = copy(priors)
        self.prior_scale = as_coefficient(prior_scale, "prior_scale")
        self.mask_probability = as_coefficient(mask_probability, "mask_probability", high=1.0)
        self.huber_delta = as_coefficient(huber_delta, "huber_delta")

    def uncertainty(self, obs: Obs) -> Float[Array, " actions"]:
        """The heads' disagreement: the standard deviation of their values of each action."""
        check_single(self, "uncertainty")
        return self._outputs(self.q_network, inputs(obs), None).std(1)

    def start(self, *, key: Key) -> Memory:
        return random_index(key, self.num_heads)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        noise_key, action_key, mask_key = split(key, 3)
        mask = jr.bernoulli(fused(mask_key), self.mask_probability, (self.num_heads,))
        if not explore:
            return greedy(self.q_values(obs), unmask(obs)[1]), memory, mask
        values = self._outputs(self.q_network, inputs(obs), noise_key)[:, memory]
        return self._explore(values, obs, action_key), memory, mask

    def _outputs(self, network: Tree, obs: Obs, key: Key | None) -> Float[Array, "actions heads"]:
        def head(network: Tree, prior: Tree, key: Key | None) -> Array:
            values = network_outputs(network, obs, key, ("actions",))
            return values if prior is None else values + self.prior_scale * call(prior, obs)

        is_shared = shares_noise(network)
        keys, axis = (key, None) if key is None or is_shared else (split(key, self.num_heads), 0)
        each = eqx.filter_vmap(head, in_axes=(eqx.if_array(0), eqx.if_array(0), axis))
        return each(network, self.priors, keys).T

    def _value(self, output: Array) -> Scalar:
        return output.mean()

    def _next_output(self, chooser: Array, target: Array, legal: Tree) -> Array:
        return jax.vmap(double_q_value, (1, 1, None))(chooser, target, legal)

    def _loss(self, output: Array, ahead: NStep, next_output: Array, extras: Extras) -> Scalar:
        if extras is None or jnp.shape(extras) != output.shape:
            raise ValueError(
                f"Each transition's `extras` must be a mask of the {self.num_heads} heads: build "
                "the buffer from `rl.example_transition(env, agent)`, and store what `step` gives."
            )
        targets = bootstrapped(ahead.reward, ahead.discount, next_output)
        losses = jax.vmap(td_loss, (0, 0, None))(output, targets, self.huber_delta)
        return jnp.where(extras, losses, 0).mean()
