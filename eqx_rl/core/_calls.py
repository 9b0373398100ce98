"""Calling a module of any kind: on one member, with a key if it takes one, in a batch."""

import abc
import inspect
import zlib
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.random as jr
import numpy as np

from ..backend._kernels import on_cpu
from ..backend._random import fused, split, unfused
from ..support._types import Key, Network, Node, Tree
from ._data import flatten_steps

# The activations of many steps of so many items, or of so many environments, would not fit a cache.
_LARGE_STEP = 2**14
_WIDE_STEP = 2**9

BATCH_AXIS = "batch"
"""The name of the `vmap` over a loss's samples, along which `BatchNorm` takes its statistics."""


@runtime_checkable
class HasMembers(Protocol):
    @property
    def population_shape(self) -> tuple[int, ...]: ...


class AbstractRandomLayer(eqx.Module):
    """One of our layers that draws noise whenever it is given a key."""

    @abc.abstractmethod
    def without_noise(self) -> Node:
        """What stands in for this layer in a deterministic call."""


def call(
    network: Network, *args: Tree, key: Key | None = None, method: str | None = None, **kwargs: Any
) -> Tree:
    """Calls `network`, or its `method`, and passes `key` if that has a parameter of this name.

    Without a key the call is deterministic: dropout and noise are turned off. A network that
    requires a key all the same is given a constant one.
    """
    if method is None:
        function = network
    else:
        function = getattr(network, method)
    try:
        parameter = inspect.signature(function).parameters["key"]
    except (KeyError, ValueError):  # Some compiled functions have no signature.
        return function(*args, **kwargs)
    if key is None:
        network = jax.tree.map_with_path(_turn_off, network, is_leaf=_is_random_layer)
        if method is None:
            function = network
        else:
            function = getattr(network, method)
        key = jr.key(0) if parameter.default is parameter.empty else None
    return function(*args, key=key, **kwargs)


def _is_random_layer(node: object) -> bool:
    return isinstance(node, AbstractRandomLayer)


def _turn_off(path: tuple[object, ...], node: Node) -> Node:
    """Equinox's random layers have a leaf `inference`, which turns them off."""
    if _is_random_layer(node):
        return node.without_noise()
    if node is False and path[-1:] == (jax.tree_util.GetAttrKey("inference"),):
        return True
    return node


def extra_key(key: Key | None, purpose: str) -> Tree:
    """A key for this `purpose`, independent of all draws and splits of `key`; `None` without one.

    An optional part, such as the user's dropout, thus changes no other random number of a run.
    """
    if key is None:
        return None
    # The splits of a key are its lowest counters, so this takes one from the upper half.
    counter = zlib.crc32(purpose.encode()) | 2**31
    return unfused(jr.fold_in(fused(key), np.uint32(counter)))


def map_batch(f: Callable[..., Tree], *batches: Tree, key: Key, shared_key: bool = False) -> Tree:
    """`f(*samples, key)` for each sample, with a key of its own unless the key is shared."""
    if shared_key:
        keys = key
    else:
        keys = split(key, len(jax.tree.leaves(batches)[0]))
    axes = (0,) * len(batches) + (None if shared_key else 0,)
    return jax.vmap(f, axes, axis_name=BATCH_AXIS)(*batches, keys)


def map_steps(f: Callable[[Tree], Tree], steps: Tree) -> Tree:
    """`f` for each of the samples `[steps, envs]`. A CPU takes large ones a step at a time."""
    leaves = jax.tree.leaves(steps)
    is_large = sum(x.size // len(x) for x in leaves) >= _LARGE_STEP
    if on_cpu() and (is_large or leaves[0].shape[1] >= _WIDE_STEP):
        return jax.lax.map(jax.vmap(f), steps)
    results = jax.vmap(f)(flatten_steps(steps))
    return jax.tree.map(lambda x: x.reshape(leaves[0].shape[:2] + x.shape[1:]), results)


def check_single(policy: HasMembers, function: str) -> None:
    """Raises if `policy` is a population, naming the `function` that was called on it."""
    if policy.population_shape != ():
        raise ValueError(
            f"`{function}` is for one member, got a population of shape {policy.population_shape}. "
            "Map the call with `eqx.filter_vmap`, or pick one with `rl.member`."
        )
