"""The form that our networks share: an encoder, an optional body, and an MLP as the head."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..backend._random import split
from ..core._calls import call, extra_key
from ..core._data import unmask
from ..core._spaces import Space, starts_of, zeros
from ..support._tree import default_float, replace
from ..support._types import UNSAVED, Counts, Initializer, Key, Network, Obs
from ._conv import init_after
from ._encoder import Encoder, encode
from ._items import ItemHead, describes_items
from ._mlp import MLP
from ._parts import Origins, output_size
from ._recall import first_memory, recall
from ._roles import BodyFunction, EncoderFunction


class AbstractNetwork(eqx.Module):
    """`mlp(body(encoder(obs)))`. A subclass says what the outputs mean."""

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
