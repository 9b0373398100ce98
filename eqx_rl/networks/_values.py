"""Networks that value an observation, or each discrete action in it."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..core._calls import call
from ..core._spaces import Discrete, Space, num_actions
from ..core._sums import Moments
from ..support._arguments import as_count
from ..support._types import (
    Activation,
    ComputeDtype,
    Count,
    Counts,
    Initializer,
    Key,
    Network,
    Obs,
    Scalar,
)
from ._mlp import with_small_output
from ._network import AbstractNetwork
from ._roles import BodyFunction, EncoderFunction


@final
class QNetwork(AbstractNetwork):
    """The value of each action in one observation, from an encoder, a body and a linear head.

    Args:
        observation_space: Any space.
        action_space: A `Discrete` space.
        encoder: Your own module from an observation to a vector. By default, an `Encoder`.
        body: Your own module from that vector to another, in place of the hidden layers.
        hidden: The widths of the hidden layers. With a `body`, there are none unless you give them.
            By default they are `(128, 128)`, or none after a `body`.
        dueling: Whether to form `Q = V + A - mean(A)` from a state value and advantages (Wang et
            al., 2016). Unlike in the paper, the two share all hidden layers.
        noisy: Whether the `MLP` has learned noise, which is drawn when a call is given a key.
        layer_norm: Whether the hidden layers are normalised.
        num_atoms: If given, each action has this many outputs, which `CategoricalDQN` reads as
            logits and `QuantileDQN` as quantiles.
        activation: Applied after each hidden layer.
        conv_norm: Whether each convolution's channels get a layer norm.
        weight_init: One of `jax.nn.initializers`, for the convolutions and all dense layers; their
            biases then start at 0. By default a network that convolves has `he_normal()`, and any
            other draws both as `eqx.nn.Linear` does.
        compute_dtype: With `jnp.bfloat16`, the convolutions and hidden layers compute in that.
            Weights, gradients and outputs stay in float32, and your own parts are not cast.
        key: For the initial weights.

    Example:
        ```python
        body = eqx.nn.MLP(4, 32, width_size=32, depth=1, final_activation=jnp.tanh, key=key)
        q_network = rl.QNetwork(env.observation_space, env.action_space, body=body, key=key)
        values = q_network(jnp.zeros(4))  # [2]
        ```
    """

    dueling: bool = eqx.field(static=True)
    num_atoms: int | None = eqx.field(static=True)

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        encoder: EncoderFunction | None = None,
        body: BodyFunction | None = None,
        hidden: Counts | None = None,
        dueling: bool = False,
        noisy: bool = False,
        layer_norm: bool = False,
        num_atoms: Count | None = None,
        activation: Activation = jax.nn.relu,
        conv_norm: bool = False,
        weight_init: Initializer | None = None,
        compute_dtype: ComputeDtype = None,
        key: Key,
    ):
        actions = num_actions(action_space, "A Q-network (for DQN and its relatives)")
        self.dueling = dueling
        if num_atoms is None:
            self.num_atoms = None
        else:
            self.num_atoms = as_count(num_atoms, "num_atoms")
        size = (actions + dueling) * (self.num_atoms or 1)
        self._build(
            observation_space,
            size,
            encoder,
            body,
            hidden,
            key,
            usual_hidden=(128, 128),
            activation=activation,
            layer_norm=layer_norm,
            weight_init=weight_init,
            noisy=noisy,
            compute_dtype=compute_dtype,
            conv_norm=conv_norm,
        )
        self._note_starts(action_space)
        if encoder is None and body is None:
            self._add_item_head(observation_space, actions, self.num_atoms or 1, weight_init, key)

    def _known_actions(self) -> Discrete:
        return Discrete(self.mlp._out_size // (self.num_atoms or 1) - self.dueling)

    def __call__(self, obs: Obs, *, key: Key | None = None) -> Float[Array, "actions ..."]:
        outputs = self._outputs(obs, key)
        if self.num_atoms is not None:
            outputs = outputs.reshape(-1, self.num_atoms)
        if not self.dueling:
            return outputs
        value = outputs[:1]
        advantages = outputs[1:]
        return value + advantages - advantages.mean(0, keepdims=True)


@final
class ValueNetwork(AbstractNetwork):
    """The value of one observation, as a scalar.

    By default `hidden` is `(64, 64)`, or none after a `body`.

    Args:
        observation_space: Any space.
        encoder: As for `QNetwork`, and so are `body` and `hidden`.
        layer_norm: Whether the hidden layers are normalised.
        activation: Applied after each hidden layer.
        conv_norm: As for `QNetwork`, and so are `weight_init` and `compute_dtype`.
        key: For the initial weights.
    """

    def __init__(
        self,
        observation_space: Space,
        *,
        encoder: EncoderFunction | None = None,
        body: BodyFunction | None = None,
        hidden: Counts | None = None,
        layer_norm: bool = False,
        activation: Activation = jax.nn.relu,
        conv_norm: bool = False,
        weight_init: Initializer | None = None,
        compute_dtype: ComputeDtype = None,
        key: Key,
    ):
        self._build(
            observation_space,
            1,
            encoder,
            body,
            hidden,
            key,
            usual_hidden=(64, 64),
            privileged=True,
            activation=activation,
            layer_norm=layer_norm,
            weight_init=weight_init,
            compute_dtype=compute_dtype,
            conv_norm=conv_norm,
        )

    def __call__(self, obs: Obs, *, key: Key | None = None) -> Scalar:
        return self._outputs(obs, key)[0]


@final
class PolicyValueNetwork(AbstractNetwork):
    """The logits of a policy, `[actions]`, and a scalar value, as `TreeSearch` wants them.

    At first the policy is nearly uniform and the value nearly 0. The action space is `Discrete`,
    and the other arguments are those of `ValueNetwork`.

    By default `hidden` is `(64, 64)`, or none after a `body`.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        encoder: EncoderFunction | None = None,
        body: BodyFunction | None = None,
        hidden: Counts | None = None,
        layer_norm: bool = False,
        activation: Activation = jax.nn.relu,
        conv_norm: bool = False,
        weight_init: Initializer | None = None,
        compute_dtype: ComputeDtype = None,
        key: Key,
    ):
        size = num_actions(action_space, "A `PolicyValueNetwork` (for AlphaZero)") + 1
        self._build(
            observation_space,
            size,
            encoder,
            body,
            hidden,
            key,
            usual_hidden=(64, 64),
            activation=activation,
            layer_norm=layer_norm,
            weight_init=weight_init,
            compute_dtype=compute_dtype,
            conv_norm=conv_norm,
        )
        self.mlp = with_small_output(self.mlp)

    def __call__(self, obs: Obs, *, key: Key | None = None) -> tuple[Array, Scalar]:
        outputs = self._outputs(obs, key)
        return outputs[:-1], outputs[-1]


def raw_value(critic: Network, obs: Obs, key: Key | None = None) -> Scalar:
    """`critic(obs)`, checked to be a scalar. It is in the units that the critic learns."""
    value = call(critic, obs, key=key)
    if jnp.shape(value) != ():
        raise ValueError(
            f"`critic(obs)` must give a scalar, as `rl.ValueNetwork` does, got shape {value.shape}."
        )
    return value


def value_of(critic: Network, scale: Moments, obs: Obs) -> Scalar:
    """The value of `obs`, by a critic that learns returns standardised with `scale`."""
    return scale.restore(raw_value(critic, obs))
