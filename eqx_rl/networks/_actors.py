"""Networks that choose actions."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, ArrayLike, Float, Integer

from ..backend._kernels import argmax, log_softmax
from ..backend._random import fused
from ..core._data import unmask
from ..core._masks import mask_logits
from ..core._spaces import Discrete, Space, num_actions
from ..support._arguments import as_constant
from ..support._tree import conform
from ..support._types import (
    Action,
    Activation,
    ComputeDtype,
    Counts,
    Initializer,
    Key,
    Network,
    Number,
    Obs,
    Scalar,
)
from . import _densities as densities
from ._bounds import Bounds
from ._mlp import with_small_output
from ._network import AbstractNetwork
from ._roles import BodyFunction, EncoderFunction


@final
class CategoricalActor(AbstractNetwork):
    """A softmax over discrete actions, at first nearly uniform. Illegal ones get no probability.

    By default `hidden` is `(64, 64)`, or none after a `body`.

    Args:
        observation_space: Any space. If it is `Masked`, the mask is respected.
        action_space: A `Discrete` space.
        encoder: As for `QNetwork`, and so are `body` and `hidden`.
        activation: Applied after each hidden layer.
        conv_norm: As for `QNetwork`, and so are `weight_init` and `compute_dtype`.
        key: For the initial weights.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        encoder: EncoderFunction | None = None,
        body: BodyFunction | None = None,
        hidden: Counts | None = None,
        activation: Activation = jax.nn.relu,
        conv_norm: bool = False,
        weight_init: Initializer | None = None,
        compute_dtype: ComputeDtype = None,
        key: Key,
    ):
        actions = num_actions(action_space, "CategoricalActor")
        self._build(
            observation_space,
            actions,
            encoder,
            body,
            hidden,
            key,
            usual_hidden=(64, 64),
            activation=activation,
            weight_init=weight_init,
            compute_dtype=compute_dtype,
            conv_norm=conv_norm,
        )
        self._note_starts(action_space)
        if encoder is None and body is None:
            self._add_item_head(observation_space, actions, 1, weight_init, key)
        self.mlp = with_small_output(self.mlp)

    def _choices(self, obs: Obs) -> list[int | None]:
        return [self._outputs(obs, None).size]

    def _known_actions(self) -> Discrete:
        return Discrete(self.mlp._out_size)

    def log_prob(self, obs: Obs, action: ArrayLike, *, key: Key | None = None) -> Scalar:
        """The log-probability of a given action. A key turns dropout on."""
        index = conform(action, jnp.zeros((), jnp.int32), "action")
        return densities.of_category(self.log_probs(obs, key=key), index)

    def log_probs(self, obs: Obs, *, key: Key | None = None) -> Float[Array, " actions"]:
        """The log-probability of each action."""
        return log_softmax(mask_logits(self._outputs(obs, key), unmask(obs)[1]))

    def __call__(self, obs: Obs, *, key: Key | None = None) -> Integer[Array, ""]:
        """The likeliest action. It ignores `key`."""
        return argmax(self.log_probs(obs))

    def propose(self, obs: Obs, *, key: Key) -> tuple[Array, Integer[Array, ""], Scalar]:
        """A drawn action, the same again as the draw for `assess`, and its log-probability."""
        log_probs = self.log_probs(obs)
        action = densities.draw_category(log_probs, key)
        return action, action, densities.of_category(log_probs, action)

    def assess(
        self, obs: Obs, draw: Integer[Array, ""], *, key: Key | None = None
    ) -> tuple[Scalar, Scalar]:
        """The log-probability of an earlier `draw`, and the entropy. A key turns dropout on."""
        log_probs = self.log_probs(obs, key=key)
        return densities.of_category(log_probs, draw), densities.categorical_entropy(log_probs)


@final
class GaussianActor(AbstractNetwork):
    """A diagonal Gaussian that is squashed by tanh and scaled to the bounds of the actions.

    By default `hidden` is `(256, 256)`, or none after a `body`.

    Args:
        observation_space: Any space.
        action_space: A `Box` of floats, of any shape and with any finite bounds, or a dict or
            tuple of them.
        encoder: As for `QNetwork`, and so are `body` and `hidden`.
        activation: Applied after each hidden layer.
        std: If given, the Gaussian starts near mean 0 and this deviation in every observation.
            Otherwise its mean is that of a random network, and its deviation is near 1.
        min_std: The least deviation, the same for all members. Give PPO about 0.05: where the
            deviation nears 0, its ratios of densities explode and a good policy can be lost.
        std_gain: The logarithm of the deviation is the network's output times this, the same for
            all members. Give PPO about 0.1, or the deviation falls before the mean has learned.
        batch_norm: As for `MLP`, and so is `weight_norm`.
        conv_norm: As for `QNetwork`, and so are `weight_init` and `compute_dtype`.
        key: For the initial weights.
    """

    _bounds: Bounds
    min_std: float = eqx.field(static=True)
    std_gain: float = eqx.field(static=True)

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        encoder: EncoderFunction | None = None,
        body: BodyFunction | None = None,
        hidden: Counts | None = None,
        activation: Activation = jax.nn.relu,
        std: Number | None = None,
        min_std: Number = 2e-9,
        std_gain: Number = 1.0,
        batch_norm: bool = False,
        weight_norm: bool = False,
        conv_norm: bool = False,
        weight_init: Initializer | None = None,
        compute_dtype: ComputeDtype = None,
        key: Key,
    ):
        self._bounds = Bounds(action_space, "GaussianActor")
        self.min_std = as_constant(min_std, "min_std", 1e-9, 1.0)
        self.std_gain = as_constant(std_gain, "std_gain", 1e-9, 1e9)
        size = 2 * self._bounds.size
        self._build(
            observation_space,
            size,
            encoder,
            body,
            hidden,
            key,
            usual_hidden=(256, 256),
            activation=activation,
            batch_norm=batch_norm,
            weight_norm=weight_norm,
            weight_init=weight_init,
            compute_dtype=compute_dtype,
            conv_norm=conv_norm,
        )
        if std is not None and weight_norm:
            raise ValueError(
                "`std` needs a small last layer, which `weight_norm` undoes: drop one."
            )
        if std is not None:
            bias = densities.gaussian_outputs(std, self.min_std, self._bounds.size, self.std_gain)
            self.mlp = with_small_output(self.mlp, bias)

    def _gaussian(self, obs: Obs, key: Key | None = None) -> tuple[Array, Array]:
        return densities.gaussian(self._outputs(obs, key), self.min_std, self.std_gain)

    def __call__(self, obs: Obs, *, key: Key | None = None) -> Action:
        """The action at the Gaussian's mean. It ignores `key`."""
        return self._bounds.from_unit(jnp.tanh(self._gaussian(obs)[0]))

    def sample(self, obs: Obs, *, key: Key) -> tuple[Action, Scalar]:
        """A reparameterised action and its log-density, which is finite even where tanh saturates.

        The density is that of the action in [-1, 1], before it is scaled, so entropies do not
        depend on the units of the actions.
        """
        mean, std = self._gaussian(obs, key)
        unit, log_prob = densities.squash(mean, std, jr.normal(fused(key), mean.shape, mean.dtype))
        return self._bounds.from_unit(unit), log_prob

    def log_prob(self, obs: Obs, action: Action, *, key: Key | None = None) -> Scalar:
        """The log-density of a given action, in the units of `sample`'s, finite at the bounds."""
        return densities.of_squashed(*self._gaussian(obs, key), self._bounds.to_unit(action))

    def propose(self, obs: Obs, *, key: Key) -> tuple[Action, Float[Array, " size"], Scalar]:
        """An action, the Gaussian draw that was squashed into it, and that draw's log-density.

        A ratio of two such densities is that of the action's, and stays exact where tanh saturates.
        """
        draw, log_prob = densities.draw_gaussian(*self._gaussian(obs), key)
        return self._bounds.from_unit(jnp.tanh(draw)), draw, log_prob

    def assess(
        self, obs: Obs, draw: Float[Array, " size"], *, key: Key | None = None
    ) -> tuple[Scalar, Scalar]:
        """The log-density of an earlier `draw`, and an estimate of the action's entropy.

        That is the Gaussian's exact entropy, plus the log-slope of tanh at `draw`.
        """
        return densities.assess_gaussian(*self._gaussian(obs, key), draw)


@final
class DeterministicActor(AbstractNetwork):
    """A network whose output is squashed by tanh and scaled to the bounds of the actions.

    Its arguments are those of `GaussianActor`, without the deviation's and the two norms.

    By default `hidden` is `(256, 256)`, or none after a `body`.
    """

    _bounds: Bounds

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        encoder: EncoderFunction | None = None,
        body: BodyFunction | None = None,
        hidden: Counts | None = None,
        activation: Activation = jax.nn.relu,
        conv_norm: bool = False,
        weight_init: Initializer | None = None,
        compute_dtype: ComputeDtype = None,
        key: Key,
    ):
        self._bounds = Bounds(action_space, "DeterministicActor")
        size = self._bounds.size
        self._build(
            observation_space,
            size,
            encoder,
            body,
            hidden,
            key,
            usual_hidden=(256, 256),
            activation=activation,
            weight_init=weight_init,
            compute_dtype=compute_dtype,
            conv_norm=conv_norm,
        )

    def __call__(self, obs: Obs, *, key: Key | None = None) -> Action:
        """The action. A key turns on the dropout of an encoder or a body."""
        return self._bounds.from_unit(jnp.tanh(self._outputs(obs, key)))

    def perturb(self, action: Action, noise: Array) -> Action:
        """`action + noise` kept in bounds, with noise in units of half the range of the actions.

        The noise for a dict or tuple of actions is one vector.
        """
        unit = self._bounds.to_unit(action) + noise.ravel()
        return self._bounds.from_unit(jnp.clip(unit, -1, 1))


def squared_distance(actor: Network, action: Action, other: Action) -> Scalar:
    """The mean squared difference of two actions: for our actors, in units of half their range."""
    if isinstance(actor, DeterministicActor | GaussianActor):
        action, other = map(actor._bounds.to_unit, (action, other))
    pairs = zip(jax.tree.leaves(action), jax.tree.leaves(other), strict=True)
    return jnp.mean(jnp.concatenate([jnp.ravel(a - b) for a, b in pairs]) ** 2)
