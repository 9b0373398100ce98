"""The interface of a policy, and the simplest policies."""

import abc
from collections.abc import Callable
from typing import TypeAlias, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr

from ._data import Extras
from ._env import HasSpaces, agent_axes
from ._masks import sample_action
from ._population import refuse_list
from ._random import split
from ._spaces import unmask
from ._tree import as_arrays
from ._types import Action, Key, Obs, Tree

Memory: TypeAlias = Tree
Decision: TypeAlias = tuple[Action, Memory, Extras]
"""What a policy's `step` returns: the action, the next memory, and what to store with the step."""


class AbstractPolicy(eqx.Module):
    """Chooses actions, perhaps with a memory that lasts one episode.

    Wherever a policy is asked for, a callable `policy(obs, key=key) -> action` will do.
    """

    @property
    def population_shape(self) -> tuple[int, ...]:
        """The leading member axes: `()` for one policy."""
        return ()

    @property
    def _team_shape(self) -> tuple[int, ...]:
        """The agent axes of its observations: `(agents,)` for a `Team`, and otherwise `()`."""
        return ()

    def start(self, *, key: Key) -> Memory:
        """The memory with which an episode begins: a PyTree of arrays, by default `None`."""
        return None

    @abc.abstractmethod
    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        """The action for one observation, the next memory, and what to store with the step."""


Policy: TypeAlias = AbstractPolicy | Callable[..., Action]


@final
class _Stateless(AbstractPolicy):
    function: Callable[..., Action]

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        return self.function(obs, key=key), None, None


@final
class OpenLoop(AbstractPolicy):
    """Plays the same `actions`, `[steps, ...]`, in every episode, and then repeats the last."""

    actions: Action

    def __init__(self, actions: Action):
        self.actions = as_arrays(jnp.asarray(actions) if isinstance(actions, list) else actions)
        if any(x.shape[:1] in ((), (0,)) for x in jax.tree.leaves(self.actions)):
            raise ValueError("`actions` needs a leading axis, with the action of each step.")

    def start(self, *, key: Key) -> Memory:
        return jnp.zeros((), jnp.int32)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        action = jax.tree.map(lambda x: x[jnp.minimum(memory, len(x) - 1)], self.actions)
        return action, memory + 1, None


def as_policy(policy: object, function: str) -> AbstractPolicy:
    """Wraps a callable as an `AbstractPolicy`. Errors name the calling `function`."""
    if isinstance(policy, AbstractPolicy):
        return policy
    refuse_list(policy, function)
    if not callable(policy):
        raise TypeError(
            f"`{function}` takes an agent, an `AbstractPolicy` or a callable `policy(obs, key=key)`"
            f", got a {type(policy).__name__}. If that is a run, pass `run.agent`."
        )
    return _Stateless(policy)


def weights_of(policy: AbstractPolicy, obs: Obs) -> Tree:
    """The arrays that `policy` depends on, including those that a function closes over."""
    if not isinstance(policy, _Stateless):
        return policy
    return jax.make_jaxpr(lambda obs, key: policy.function(obs, key=key))(obs, jr.key(0)).consts


def check_single(policy: AbstractPolicy, function: str) -> None:
    if policy.population_shape != ():
        raise ValueError(
            f"`{function}` is for one member, got a population of shape {policy.population_shape}. "
            "Map the call with `eqx.filter_vmap`, or pick one with `rl.member`."
        )


def random_action(env: HasSpaces, obs: Obs, *, key: Key) -> Action:
    """A uniformly random legal action, one for each agent in a shared world."""

    def one(obs: Obs, key: Key) -> Action:
        return sample_action(env.action_space, unmask(obs)[1], key=key)

    agents = agent_axes(env, obs)
    return jax.vmap(one)(obs, split(key, agents)) if agents else one(obs, key)
