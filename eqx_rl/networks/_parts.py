"""The parts that a user gives a network: calling them, trying them out, and sharing them."""

import weakref
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..core._calls import call, extra_key
from ..core._spaces import unmask
from ..core._structure import describe, holds
from ..core._tree import replace
from ..core._types import Key, Obs, T, Tree
from ._encoder import Encoder

# By `id`, the modules that were passed as `encoder=` or `body=`. Only those are shared unasked.
_GIVEN: "weakref.WeakValueDictionary[int, eqx.Module]" = weakref.WeakValueDictionary()


def inputs(obs: Obs) -> Obs:
    """An observation as arrays, without its mask of legal actions."""
    return jax.tree.map(jnp.asarray, unmask(obs)[0])


def encode(encoder: Tree, obs: Obs, key: Key | None) -> Array:
    if isinstance(encoder, Encoder):
        return encoder(obs)
    return call(encoder, inputs(obs), key=extra_key(key))


def output_size(
    part: Tree, name: str, example: Tree, what: str, apply: Callable[..., Tree] = call
) -> int:
    """Tries out a part of the user's, so that one that does not fit is refused at once."""
    try:
        output = eqx.filter_eval_shape(apply, part, example)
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
