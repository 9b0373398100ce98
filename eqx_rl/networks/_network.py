"""The form that our networks share: an encoder, an optional body, and an MLP as the head."""

import functools
import weakref
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..core._calls import call, extra_key
from ..core._random import split
from ..core._spaces import Space, unmask, zeros
from ..core._structure import describe, holds
from ..core._tree import replace
from ..core._types import Counts, Key, Obs, T, Tree, default_float
from ._encoder import Encoder
from ._mlp import MLP
from ._roles import BodyFunction, EncoderFunction

# By `id`, the modules that were passed as `encoder=` or `body=`. Only those are shared unasked.
_GIVEN: "weakref.WeakValueDictionary[int, eqx.Module]" = weakref.WeakValueDictionary()


@final
class DefaultWidths(tuple[int, ...]):
    """Hidden layers that the caller did not choose, and that a `body` takes the place of."""


class AbstractNetwork(eqx.Module):
    """`mlp(body(encoder(obs)))`. A subclass says what the outputs mean."""

    encoder: Tree
    body: Tree
    mlp: MLP

    def _build(
        self,
        space: Space,
        out_size: int,
        encoder: EncoderFunction | None,
        body: BodyFunction | None,
        hidden: Counts,
        key: Key,
        **layers: Tree,
    ) -> None:
        encoder_key, mlp_key = split(key)
        own = functools.partial(Encoder, space, compute_dtype=layers.get("compute_dtype"))
        self.encoder = own(key=encoder_key) if encoder is None else encoder
        size = self.encoder.size if encoder is None else encoder_size(encoder, space)
        if body is not None:
            size, hidden = body_size(body, size), after_body(hidden, layers)
        self.body, self.mlp = body, MLP(size, out_size, hidden=hidden, **layers, key=mlp_key)
        check_compute_dtype(self.mlp, self.encoder if encoder is None else None)

    def _outputs(self, obs: Obs, key: Key | None) -> Array:
        features = encode(self.encoder, obs, key)
        if self.body is not None:
            features = call(self.body, features, key=extra_key(key, 1))
        return self.mlp(features, key=key)


def inputs(obs: Obs) -> Obs:
    """An observation as arrays, without its mask of legal actions."""
    return jax.tree.map(jnp.asarray, unmask(obs)[0])


def encode(encoder: Tree, obs: Obs, key: Key | None) -> Array:
    if isinstance(encoder, Encoder):
        return encoder(obs)
    return call(encoder, inputs(obs), key=extra_key(key))


def after_body(hidden: Counts, layers: dict[str, Tree]) -> Counts:
    """The hidden layers between a body and the output: none, unless the caller asked for them."""
    if not isinstance(hidden, DefaultWidths):
        return hidden
    for name, default in [("layer_norm", False), ("dropout", 0.0), ("activation", jax.nn.relu)]:
        if (given := layers.get(name, default)) is not default and (eqx.is_array(given) or given):
            raise ValueError(
                f"`{name}` applies to the hidden layers, which `body` has replaced. Build it into "
                "the body, or pass `hidden=` for further layers after the body."
            )
    return ()


def check_compute_dtype(mlp: MLP, own: Encoder | None) -> None:
    convolves = own is not None and any(part.conv is not None for part in own._parts)
    if mlp.compute_dtype is not None and len(mlp.layers) == 1 and not convolves:
        raise ValueError(
            "`compute_dtype` applies to the library's convolutions and hidden layers, and this "
            "network has none. Cast inside your own `encoder` or `body`, or pass `hidden=`."
        )


def encoder_size(encoder: EncoderFunction, space: Space) -> int:
    return _output_size(encoder, "encoder", zeros(unmask(space)[0]), "one observation")


def body_size(body: BodyFunction, in_size: int) -> int:
    return _output_size(body, "body", jnp.zeros(in_size, default_float()), "the features")


def _output_size(part: Tree, name: str, example: Tree, what: str) -> int:
    """Tries out a part of the user's, so that one that does not fit is refused at once."""
    try:
        output = eqx.filter_eval_shape(call, part, example)
    except Exception as error:
        remedy = "Build it for that input, without a batch axis."
        if holds(part, eqx.nn.StateIndex):
            remedy = "Agents pass no `eqx.nn.State`: use `rl.BatchNorm` for batch statistics."
        elif "requires a key" in str(error):
            remedy = "Give its `__call__` a parameter `key=None`, and pass that to its dropout."
        message = f"`{name}` fails on {what}, {describe(example)}. {remedy} It raised {error!r}."
        raise ValueError(message) from error
    shape, size = getattr(output, "shape", ()), getattr(part, "size", None)
    if len(shape) != 1 or size not in (None, shape[0]):
        raise ValueError(
            f"`{name}` must give one vector, of length `{name}.size` if it has one. Its `size` is "
            f"{size}, and it gave {describe(output)}: flatten the output, or correct `size`."
        )
    if isinstance(part, eqx.Module):
        _GIVEN[id(part)] = part
    return shape[0]


def shared_parts(owner: Tree, other: Tree, share_encoder: bool | None) -> tuple[str, ...]:
    """Which of "encoder" and "body" two networks share: by default, what both were given."""
    # Only their own fields count: a `Frozen` network forwards attributes, but keeps to its copy.
    ours, theirs = (getattr(x, "__dict__", {}) for x in (owner, other))
    if share_encoder is None:
        given = [name for name in ("encoder", "body") if id(ours.get(name)) in _GIVEN]
        return tuple(name for name in given if ours[name] is theirs.get(name))
    if share_encoder and (ours.get("encoder") is None or theirs.get("encoder") is None):
        raise TypeError(
            "`share_encoder=True` needs an attribute `encoder` on both networks: build each with "
            "`encoder=`."
        )
    return ("encoder",) * share_encoder


def with_parts(network: T, names: tuple[str, ...], owner: Tree) -> T:
    """`network` with the shared parts of `owner`, or without any if that is `None`."""
    return replace(network, **{x: getattr(owner, x, None) for x in names}) if names else network
