"""How an agent calls a network that holds a `RecurrentEncoder`.

The agent first runs each such encoder itself: one step in acting, whole sequences in learning. It
then calls the network on a `Recalled` observation, with a `_Reader` in the encoder's place. So the
rest of a network, and of a loss, is the same with memory as without.
"""

import itertools
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..core._calls import extra_key
from ..core._data import Transition, remask, unmask
from ..core._policy import Memory
from ..core._weights import detach
from ..support._tree import conform, holds, replace, select
from ..support._types import Key, Network, Networks, Obs, T
from ._recurrent import RecurrentEncoder


@final
class Recalled(eqx.Module):
    """An observation, with the `features` that each of an agent's recurrent encoders gave it."""

    obs: Obs
    features: tuple[Array, ...]


@final
class _Reader(eqx.Module):
    """Stands in for a `RecurrentEncoder` that has been run, with its weights and attributes."""

    source: RecurrentEncoder
    index: int = eqx.field(static=True)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "source":
            raise AttributeError(name)
        return getattr(self.source, name)

    def __call__(self, obs: Obs, *, key: Key | None = None) -> Array:
        if not isinstance(recalled := unmask(obs)[0], Recalled):
            raise TypeError(
                "A network must hand its `RecurrentEncoder` the very observation that it was "
                "given. To change the observation first, do so in that encoder's own `encoder=`."
            )
        return recalled.features[self.index]


def _is_recurrent(node: object) -> bool:
    return isinstance(node, RecurrentEncoder)


def _encoders(networks: Networks) -> list[RecurrentEncoder]:
    return list(filter(_is_recurrent, jax.tree.leaves(networks, is_leaf=_is_recurrent)))


def with_readers(networks: T) -> T:
    """`networks` for observations that have their features from the memory already."""
    index = itertools.count()
    swap = lambda node: _Reader(node, next(index)) if _is_recurrent(node) else node  # noqa: E731
    return jax.tree.map(swap, networks, is_leaf=_is_recurrent)


def _with_features(obs: Obs, features: tuple[Array, ...]) -> Obs:
    return remask(Recalled(unmask(obs)[0], features), obs)


def has_memory(networks: Networks) -> bool:
    """Whether any of `networks` holds a `RecurrentEncoder`."""
    return holds(networks, RecurrentEncoder)


def count_memories(networks: Networks) -> int:
    return len(_encoders(networks))


def refuse_without_memory(**settings: object) -> None:
    """For networks without a memory: refuses any of these `settings` that is not `None`."""
    if given := [name for name, x in settings.items() if x is not None]:
        raise TypeError(
            f"`{given[0]}` is for a network with a memory, and there is none. Leave it out, or "
            "give the network a `RecurrentEncoder`, as a preset's `recurrent=True` does."
        )


def first_memory(networks: Networks) -> Memory:
    """The first state of each recurrent encoder, or `None` if there is none."""
    return tuple(encoder.start() for encoder in _encoders(networks)) or None


def recall(networks: T, obs: Obs, memory: Memory, key: Key | None = None) -> tuple[T, Obs, Memory]:
    """One step of the memory: networks, the observation to call them on, and the next memory."""
    if not (encoders := _encoders(networks)):
        return networks, obs, None
    if memory is None:
        raise TypeError(
            "This agent has a memory, which the call needs: that of `agent.start(key=key)` at an "
            "episode's start, and later the one that `agent.step` returns."
        )
    memory = conform(memory, first_memory(networks), "memory")
    key = extra_key(key, "memory")
    features, memory = zip(*(x.step(obs, state, key=key) for x, state in zip(encoders, memory)))
    return with_readers(networks), _with_features(obs, features), memory


def replay(
    networks: T, steps: Transition, memory: Memory, key: Key | None = None
) -> tuple[T, Transition]:
    """`recall` for `steps` with axes `[steps, sequences]`, from each sequence's first `memory`.

    The memory starts afresh after each end of an episode, so no gradient crosses one. A `next_obs`
    is seen with the memory that leads to it, also where the episode ends.
    """
    if not (encoders := _encoders(networks)):
        return networks, steps
    key = extra_key(key, "memory")
    now, ahead, _ = zip(*(x._replay(steps, state, key) for x, state in zip(encoders, memory)))
    obs = _with_features(steps.obs, now)
    next_obs = _with_features(steps.next_obs, ahead)
    return with_readers(networks), replace(steps, obs=obs, next_obs=next_obs)


def memory_after(networks: Networks, steps: Transition, memory: Memory) -> Memory:
    """The memory with which the step after `steps`, `[steps, sequences]`, begins."""
    last = tuple(x._replay(steps, first, None)[2] for x, first in zip(_encoders(networks), memory))
    has_ended = jnp.logical_or(steps.terminated, steps.truncated)[-1]
    return jax.vmap(select, (0, None, 0))(has_ended, first_memory(networks), last)


def as_data(steps: Transition, networks: Networks) -> Transition:
    """`steps` as constants to a loss of `networks`, except for the features from a memory."""
    recalled, rest = eqx.partition(steps, _is_recalled, is_leaf=_is_recalled)
    return eqx.combine(recalled, detach(rest, beside=networks), is_leaf=_is_recalled)


def _is_recalled(node: object) -> bool:
    return isinstance(node, Recalled)


def without_features(obs: Obs) -> Obs:
    """An observation as it came from the environment."""
    recalled, _ = unmask(obs)
    if isinstance(recalled, Recalled):
        return remask(recalled.obs, obs)
    return obs


def seen_by(network: Network, obs: Obs) -> Obs:
    """`obs` for one of an agent's networks: as it came, if that one has no memory."""
    return obs if holds(network, _Reader) else without_features(obs)
