"""The form that our networks share, and the value networks, which are little more than it."""

from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..backend._random import split
from ..core._calls import call, extra_key
from ..core._data import unmask
from ..core._spaces import Discrete, Space, num_actions, starts_of, zeros
from ..support._arguments import as_count
from ..support._tree import default_float, replace
from ..support._types import (
    UNSAVED,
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
from ._conv import init_after
from ._encoder import Encoder, encode
from ._items import ItemHead, describes_items
from ._mlp import MLP, with_small_output
from ._parts import Origins, output_size
from ._recall import first_memory, recall
from ._roles import BodyFunction, EncoderFunction


class AbstractNetwork(eqx.Module):
    """`mlp(body(encoder(obs)))`, with or without a body. A subclass says what the outputs mean."""

    encoder: Network
    body: Network
    mlp: MLP
    _origins: Origins = eqx.field(static=True, metadata=UNSAVED)
    _action_starts: tuple[int, ...] = eqx.field(static=True, default=(), kw_only=True)
    """The `start` of each part of the action space, if any is not 0. Outputs count from 0."""
    _item_head: ItemHead | None = eqx.field(default=None, kw_only=True)

    def _build(
        self,
        space: Space,
        out_size: int,
        encoder: EncoderFunction | None,
        body: BodyFunction | None,
        hidden: Counts | None,
        key: Key,
        *,
        usual_hidden: Counts,
        conv_norm: bool = False,
        privileged: bool = False,
        **layers: Any,
    ) -> None:
        encoder_key, mlp_key = split(key)
        own, size = own_encoder(space, encoder, conv_norm, privileged, layers, encoder_key)
        self.encoder = encoder if own is None else own
        self._origins = Origins(encoder=encoder, body=body)
        self._action_starts = ()
        self._item_head = None
        layers["weight_init"] = init_after(self.encoder, layers.get("weight_init"))
        if body is not None:
            size = body_size(body, size)
        hidden = hidden_layers(hidden, usual_hidden, body is not None, layers)
        self.body = body
        self.mlp = MLP(size, out_size, hidden=hidden, **layers, key=mlp_key)
        check_compute_dtype(self.mlp, own)

    def _add_item_head(
        self, space: Space, actions: int, per_action: int, weight_init: Initializer | None, key: Key
    ) -> None:
        """If there is a mask, and a row of the observation for each action.

        The network must have built its own encoder, and have no body.
        """
        if unmask(space)[1] is None or not describes_items(self.encoder, actions):
            return
        self._item_head = ItemHead(
            self.encoder,
            actions,
            per_action,
            activation=self.mlp.activation,
            weight_init=weight_init,
            key=extra_key(key, "item head"),
        )

    def _note_starts(self, action_space: Space) -> None:
        starts = starts_of(action_space)
        self._action_starts = starts if any(starts) else ()

    def _outputs(self, obs: Obs, key: Key | None) -> Array:
        features = encode(self.encoder, obs, key)
        if self.body is not None:
            features = call(self.body, features, key=extra_key(key, "body"))
        outputs = self.mlp(features, key=key)
        if self._item_head is None:
            return outputs
        scores = self._item_head(features).ravel()
        # A dueling network's value comes before the actions' outputs.
        return outputs + jnp.pad(scores, (len(outputs) - len(scores), 0))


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


def encoded_once(networks: tuple[Network, ...], obs: Obs, key: Key) -> tuple[Network, ...]:
    """Networks that share an encoder, for calls on `obs` only, with its features in its place.

    XLA would merge their forward passes, but not their backward ones.
    """
    if not all(isinstance(network, AbstractNetwork) for network in networks):
        return networks
    features = encode(networks[0].encoder, obs, key)
    return tuple(replace(network, encoder=lambda _: features) for network in networks)


def own_encoder(
    space: Space,
    given: EncoderFunction | None,
    conv_norm: bool,
    privileged: bool,
    layers: dict[str, Any],
    key: Key,
) -> tuple[Encoder | None, int]:
    """An `Encoder`, unless the user has given one, and the number of features either way."""
    if given is None:
        shared = {name: layers.get(name) for name in ("compute_dtype", "weight_init")}
        own = Encoder(space, conv_norm=conv_norm, privileged=privileged, **shared, key=key)
        return own, own.size
    if conv_norm:
        raise ValueError(
            "`conv_norm` cannot reach into the `encoder` that you gave. Build it in there, as in "
            "`rl.Encoder(observation_space, conv_norm=True, key=key)`."
        )
    return None, encoder_size(given, space)


def hidden_layers(
    hidden: Counts | None, usual: Counts, has_body: bool, layers: dict[str, Any]
) -> Counts:
    """The widths that the caller asked for. By default a body takes the place of the `usual`."""
    if hidden is not None:
        return hidden
    if not has_body:
        return usual
    defaults = {"layer_norm": False, "batch_norm": False, "dropout": 0.0, "activation": jax.nn.relu}
    for name, default in defaults.items():
        if (given := layers.get(name, default)) is not default and (eqx.is_array(given) or given):
            raise ValueError(
                f"`{name}` applies to the hidden layers, which `body` has replaced. Build it into "
                "the body, or pass `hidden=` for further layers after the body."
            )
    return ()


def check_compute_dtype(mlp: MLP, own: Encoder | None) -> None:
    convolves = own is not None and own._convolves
    if mlp.compute_dtype is not None and len(mlp.layers) == 1 and not convolves:
        raise ValueError(
            "`compute_dtype` applies to the library's convolutions and hidden layers, and this "
            "network has none. Cast inside your own `encoder` or `body`, or pass `hidden=`."
        )


def encoder_size(encoder: EncoderFunction, space: Space) -> int:
    def first_features(encoder: Network, obs: Obs) -> Array:
        return call(*recall(encoder, obs, first_memory(encoder))[:2])

    obs = zeros(unmask(space)[0])
    return output_size(encoder, "encoder", obs, "one observation", first_features)


def body_size(body: BodyFunction, in_size: int) -> int:
    return output_size(body, "body", jnp.zeros(in_size, default_float()), "the features")
