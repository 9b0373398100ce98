"""Networks that value continuous actions."""

import contextlib
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..backend._random import split
from ..core._calls import call, extra_key
from ..core._spaces import Space
from ..core._weights import Frozen
from ..support._arguments import as_coefficient, as_count
from ..support._tree import map_arrays
from ..support._types import (
    UNSAVED,
    Action,
    Activation,
    ComputeDtype,
    Count,
    Counts,
    Initializer,
    Key,
    Leaf,
    Network,
    Number,
    Obs,
    Scalar,
    Tree,
)
from ._bounds import Bounds
from ._conv import init_after
from ._encoder import Encoder, encode
from ._mlp import MLP
from ._network import (
    body_size,
    check_compute_dtype,
    hidden_layers,
    own_encoder,
)
from ._parts import Origins
from ._roles import BodyFunction, EncoderFunction


@final
class _Critic(eqx.Module):
    encoder: Encoder | None
    body: Network
    mlp: MLP
    body_takes_action: bool = eqx.field(static=True)

    def __call__(self, obs: Obs, action: Array, key: Key | None) -> Float[Array, " outputs"]:
        """Without an encoder of its own, it is given the shared encoder's features as `obs`."""
        x = obs if self.encoder is None else self.encoder(obs)
        if self.body_takes_action:
            x = call(self.body, jnp.concatenate([x, action]), key=extra_key(key, "body"))
            return self.mlp(x, key=key)
        if self.body is not None:
            x = call(self.body, x, key=extra_key(key, "body"))
        return self.mlp(jnp.concatenate([x, action]), key=key)


@final
class CriticEnsemble(eqx.Module):
    """Independent critics as one vmapped module: `critics(obs, action)` is `[num_critics]`.

    Args:
        observation_space: Any space.
        action_space: A bounded `Box` of floats, or a dict or tuple of them. The critics see an
            action as one vector, scaled to [-1, 1].
        num_critics: How many critics there are.
        encoder: Your own module from an observation to a vector, which all critics share. By
            default, each has an `Encoder` of its own.
        body: Your own module in place of the hidden layers, of which each critic trains a copy.
            It is given the features and then the action, as one vector. If it takes only the
            features, the action joins after it, and the hidden layers stay.
        hidden: The widths of the hidden layers.
            By default they are `(256, 256)`, or none after a `body`.
        dropout: The rate of dropout in the hidden layers, which applies when a call has a key.
        layer_norm: Whether the hidden layers are normalised.
        batch_norm: As for `MLP`, and so is `weight_norm`. An action from the actor and one from
            replay must then share a batch, as they do in `XQC`.
        num_atoms: If given, each critic predicts a distribution over this many evenly spaced
            returns, and its value is the mean.
        max_value: The atoms reach from minus this to this; by default 5. Give the agent's
            `ScaledRewards` the same number as `max_return`.
        activation: Applied after each hidden layer.
        conv_norm: As for `QNetwork`, and so are `weight_init` and `compute_dtype`.
        key: For the initial weights.
    """

    encoder: Network
    _critics: _Critic
    _bounds: Bounds
    num_critics: int = eqx.field(static=True)
    _origins: Origins = eqx.field(static=True, metadata=UNSAVED)
    num_atoms: int | None = eqx.field(default=None, static=True)
    _max_value: Frozen | None = None

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        num_critics: Count = 2,
        encoder: EncoderFunction | None = None,
        body: BodyFunction | None = None,
        hidden: Counts | None = None,
        dropout: Number = 0.0,
        layer_norm: bool = False,
        batch_norm: bool = False,
        weight_norm: bool = False,
        num_atoms: Count | None = None,
        max_value: Number | None = None,
        activation: Activation = jax.nn.relu,
        conv_norm: bool = False,
        weight_init: Initializer | None = None,
        compute_dtype: ComputeDtype = None,
        key: Key,
    ):
        self._bounds = bounds = Bounds(action_space, "CriticEnsemble")
        self.num_critics = as_count(num_critics, "num_critics")
        self.encoder = encoder
        self._origins = Origins(encoder=encoder)
        self.num_atoms, self._max_value = _as_support(num_atoms, max_value)
        layers = {
            "activation": activation,
            "dropout": dropout,
            "layer_norm": layer_norm,
            "batch_norm": batch_norm,
            "weight_norm": weight_norm,
            "weight_init": weight_init,
            "compute_dtype": compute_dtype,
        }

        def make(key: Key) -> _Critic:
            encoder_key, mlp_key = split(key)
            own, size = own_encoder(
                observation_space, encoder, conv_norm, True, layers, encoder_key
            )
            layers["weight_init"] = init_after((own, encoder), weight_init)
            size, takes_action = _head_inputs(body, size, bounds.size)
            widths = hidden_layers(hidden, (256, 256), takes_action, layers)
            mlp = MLP(size, self.num_atoms or 1, hidden=widths, **layers, key=mlp_key)
            check_compute_dtype(mlp, own)
            return _Critic(own, body, mlp, takes_action)

        self._critics = eqx.filter_vmap(make)(split(key, self.num_critics))

    def __call__(
        self, obs: Obs, action: Action, *, key: Key | None = None, only: Array | None = None
    ) -> Float[Array, " critics"]:
        """Each critic's value of `action`, or those of the critics whose indices are in `only`."""
        return values_of(self.outputs(obs, action, key=key, only=only), self.atoms)

    @property
    def max_value(self) -> Leaf:
        if self._max_value is None:
            return None
        return self._max_value.module

    @property
    def atoms(self) -> Float[Array, "*members atoms"] | None:
        """The returns that the logits are for, if the critics predict distributions."""
        if self.num_atoms is None:
            return None
        limit = jax.lax.stop_gradient(self.max_value)
        return jnp.linspace(-limit, limit, self.num_atoms, axis=-1)

    def outputs(
        self, obs: Obs, action: Action, *, key: Key | None = None, only: Array | None = None
    ) -> Float[Array, "critics outputs"]:
        """Each critic's logits or, without atoms, its one value."""
        if only is None:
            critics = self._critics
        else:
            critics = map_arrays(lambda x: x[only], self._critics)
        count = self.num_critics if only is None else len(only)
        keys = None if key is None else split(key, count)
        # With an action of its own for each critic, a caller's batch axis lands behind the critics'
        # axis from the first layer on. Otherwise XLA transposes every activation to put it there.
        units = jnp.tile(self._bounds.to_unit(action), (count, 1))
        if self.encoder is None:
            seen = obs
        else:
            seen = encode(self.encoder, obs, key)
        each = eqx.filter_vmap(lambda critic, unit, key: critic(seen, unit, key))
        return each(critics, units, keys)


def values_of(outputs: Float[Array, "critics n"], atoms: Array | None) -> Float[Array, " critics"]:
    if atoms is None:
        return outputs[:, 0]
    return jax.vmap(_mean, (0, None))(outputs, atoms)


@jax.custom_jvp
def _mean(logits: Float[Array, " atoms"], atoms: Float[Array, " atoms"]) -> Scalar:
    return jnp.sum(jax.nn.softmax(logits) * atoms)


@_mean.defjvp
def _mean_jvp(primals: Tree, tangents: Tree) -> tuple[Scalar, Scalar]:
    """Softmax's own backward pass has a sum, which on a CPU takes a twelfth of XQC's time."""
    logits, atoms = primals
    dlogits, datoms = tangents
    probs = jax.nn.softmax(logits)
    mean = _mean(logits, atoms)
    return mean, jnp.sum(probs * (atoms - mean) * dlogits + probs * datoms)


def _as_support(num_atoms: Count | None, limit: Number | None) -> tuple[int | None, Frozen | None]:
    if num_atoms is not None:
        limit = as_coefficient(5.0 if limit is None else limit, "max_value", low=1e-30)
        return as_count(num_atoms, "num_atoms", minimum=2), Frozen(limit)
    if limit is not None:
        raise ValueError("`max_value` is the end of the atoms: give `num_atoms`, or leave it out.")
    return None, None


def _head_inputs(body: BodyFunction | None, features: int, actions: int) -> tuple[int, bool]:
    """The length of the input of a critic's `MLP`, and whether the body takes the action."""
    if body is None:
        return features + actions, False
    try:
        return body_size(body, features + actions), True
    except ValueError:
        with contextlib.suppress(ValueError):
            return body_size(body, features) + actions, False
        raise
