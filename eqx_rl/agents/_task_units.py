"""A wrapped agent's networks and methods, as they take and give the task's own units.

A view's statistics are frozen, so it can be the network of a new agent. It
computes nothing until it is called, so `eqx.tree_at` can reach through it to a layer.
"""

from typing import Any, final

import equinox as eqx

from ..core._calls import call
from ..core._weights import Frozen
from ..support._types import Key, Network, Obs

VALUE_METHODS = frozenset({"q_values", "value", "uncertainty"})
"""The methods of our agents that take an observation, and give a number in units of reward."""
_NETWORK_METHODS = frozenset({"sample", "propose", "assess", "log_prob", "log_probs", "outputs"})


@final
class OnRawObservations(eqx.Module):
    """A network or a method that normalises its first argument. It has the network's attributes."""

    _inner: Network
    _normalizer: Frozen

    def __call__(self, obs: Obs, *args: Any, key: Key | None = None, **kwargs: Any) -> Any:
        return call(self._inner, self._normalizer(obs), *args, key=key, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_inner":
            raise AttributeError(name)
        value = getattr(self._inner, name)
        if name in _NETWORK_METHODS:
            return OnRawObservations(value, self._normalizer)
        if hasattr(value, "__self__") and name != "perturb" and not name.startswith("_"):
            raise AttributeError(
                f"`{name}` may expect normalised observations: call it on the network of "
                "`agent.agent`, with `agent.normalize(obs)`."
            )
        return value


@final
class InRawRewards(eqx.Module):
    """A network or a method whose values are scaled back. It has the network's attributes."""

    _inner: Network
    _wrapper: Frozen

    def __call__(self, *args: Any, key: Key | None = None, **kwargs: Any) -> Any:
        return self._wrapper.scale * call(self._inner, *args, key=key, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_inner":
            raise AttributeError(name)
        return getattr(self._inner, name)
