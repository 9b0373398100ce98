"""The interface of a policy, and the simplest policies."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Integer, UInt32

from ..backend._random import as_key, split
from ..support._arguments import as_int32_leaf
from ..support._tree import as_arrays, replace
from ..support._types import Action, Key, Number, Obs, Tree
from ._data import Extras, Transition, unmask
from ._env import AbstractEnv, HasSpaces, State
from ._masks import sample_action
from ._population import refuse_list
from ._world import agent_axes, by_side, has_sides

Memory: TypeAlias = Any
Decision: TypeAlias = tuple[Action, Memory, Extras]
"""What a policy's `step` returns: the action, the next memory, and what to store with the step."""


@final
@dataclasses.dataclass(frozen=True, kw_only=True)
class Needs:
    """What a policy asks of whatever collects with it. It is the policy's attribute `needs`.

    Attributes:
        agents: The leading axes of its observations: `(n,)` for a team of `n`.
        central_critic: Whether its transitions have `critic_obs` and `next_critic_obs`, which are
            values of `critic_space(env)`.
        position: Whether `step` is given the rules and the state in place of the observation, so
            that it can search them.
        whole_team: Whether it acts for one agent, but learns from the steps of all together. A
            `SharedTeam` then gives it batches `[batch, window, agents]`.
        novelty: Whether its buffer stores each step's `novelty`, from `episodic_bonus`.
    """

    agents: tuple[int, ...] = ()
    central_critic: bool = False
    position: bool = False
    whole_team: bool = False
    novelty: bool = False


class AbstractPolicy(eqx.Module):
    """Chooses actions, perhaps with a memory that lasts one episode.

    Wherever a policy is asked for, a callable `policy(obs, key=key) -> action` will do.
    """

    @property
    def population_shape(self) -> tuple[int, ...]:
        """The leading member axes: `()` for one policy."""
        return ()

    @property
    def needs(self) -> Needs:
        """What the collector must give it, beyond one observation."""
        return Needs()

    def example_step(self, step: Tree) -> Tree:
        """`step`, a `Transition` of zeros, as a buffer holds it: with room for the extras."""
        if not isinstance(step, Transition):  # A dict by side, which only `Teams` can fill in.
            return step
        agents = self.needs.agents
        obs = jax.tree.map(lambda x: jnp.broadcast_to(x, agents + x.shape), step.obs)

        def first_extras(key: Key) -> Extras:
            _, _, extras = self.step(obs, self.start(key=key), key=key)
            return as_arrays(extras)

        shapes = eqx.filter_eval_shape(first_extras, jr.key(0))
        extras = jax.tree.map(lambda x: jnp.zeros(x.shape[len(agents) :], x.dtype), shapes)
        if self.needs.novelty:
            step = replace(step, novelty=jnp.zeros_like(step.reward))
        return replace(step, extras=extras)

    def _in_numbers_of(self, spaces: HasSpaces) -> "AbstractPolicy":
        """This policy for `Discrete` spaces that do not begin at 0. Most know their numbers."""
        return self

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


def decide(
    policy: AbstractPolicy, env: AbstractEnv, state: State, obs: Obs, memory: Memory, **how: Any
) -> Decision:
    """`policy.step`, with the rules and the state for a policy that searches them."""
    if policy.needs.position:
        obs = env._position(state, obs)
    return policy.step(obs, memory, **how)


def weights_of(policy: AbstractPolicy, obs: Obs) -> Tree:
    """The arrays that `policy` depends on, including those that a function closes over."""
    if not isinstance(policy, _Stateless):
        return policy
    return jax.make_jaxpr(lambda obs, key: policy.function(obs, key=key))(obs, jr.key(0)).consts


def random_action(env: HasSpaces, obs: Obs, *, key: Key) -> Action:
    """A uniformly random legal action, one for each agent in a shared world."""

    def one(obs: Obs, key: Key) -> Action:
        return sample_action(env.action_space, unmask(obs)[1], key=key)

    if has_sides(env):
        keys = iter(split(key, len(obs)))
        return by_side(lambda own, obs: random_action(own, obs, key=next(keys)), env, obs)
    agents = agent_axes(env, obs)
    if agents:
        return jax.vmap(one)(obs, split(key, agents))
    return one(obs, key)


@final
class HeldMemory(eqx.Module):
    """The policy's own memory, and the seed of its noise with the steps that this has left."""

    inner: Memory
    noise: UInt32[Array, "*leading 2"]


@final
class HeldNoise(AbstractPolicy):
    """A policy that is given the same key for several steps in a row.

    Noise that is drawn afresh at each step cancels out, so an agent dithers where it started. With
    its key held, an epsilon-greedy agent repeats its random action (Dabney et al., 2021), and a
    Gaussian actor keeps its offset from the mean, much as with pink noise (Eberhard et al., 2023).
    Any one step is as random as before.

    A key lasts `n` steps or more with probability `1 / n`, so that about as much time is spent in
    stretches of 2 to 4 steps as in those of 32 to 64. Each episode begins with a new one.

    A run collects with this for as many steps as its agent's `held_steps()` says. Ours do without
    it once the rewards that they learn from differ. Use it yourself with `rollout`.

    Args:
        policy: An agent, another `AbstractPolicy`, or a callable `policy(obs, key=key)`.
        max_steps: The most steps for which a key is held.

    Example:
        ```python
        random = lambda obs, key: env.action_space.sample(key=key)
        steps, _ = rl.rollout(rl.HeldNoise(random, 16), env, steps=100, key=key)
        ```
    """

    policy: AbstractPolicy
    max_steps: Integer[Array, "*members"]

    def __init__(self, policy: Policy, max_steps: Number):
        self.policy = as_policy(policy, "HeldNoise")
        self.max_steps = as_int32_leaf(max_steps, "max_steps")

    @property
    def population_shape(self) -> tuple[int, ...]:
        return self.policy.population_shape

    @property
    def needs(self) -> Needs:
        return self.policy.needs

    def start(self, *, key: Key) -> Memory:
        return HeldMemory(self.policy.start(key=key), jnp.zeros(2, jnp.uint32))

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        words = jr.key_data(as_key(key))
        # The words of a key that a collector has split are random already. Hashing them again
        # would slow a small agent's step.
        draw = words[-1]
        new_seed = words[0] ^ draw
        duration = np.uint32(2**32 - 1) // jnp.maximum(draw, np.uint32(1))
        duration = jnp.minimum(duration, self.max_steps.astype(np.uint32))
        seed, steps_left = jnp.unstack(memory.noise)
        is_over = steps_left == 0
        seed = jnp.where(is_over, new_seed, seed)
        steps_left = jnp.where(is_over, duration, steps_left)
        action, inner, extras = self.policy.step(
            obs, memory.inner, key=jr.key(seed), explore=explore
        )
        return action, HeldMemory(inner, jnp.stack([seed, steps_left - 1])), extras
