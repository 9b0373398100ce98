"""Exploration that keeps its direction for a while."""

from typing import final

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Integer, UInt32

from ..support._arguments import as_int32_leaf, as_key
from ..support._types import Key, Number, Obs
from ._policy import AbstractPolicy, Decision, Memory, Needs, Policy, as_policy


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
        fresh = jnp.stack([new_seed, jnp.minimum(duration, self.max_steps.astype(np.uint32))])
        noise = jnp.where(memory.noise[1] == 0, fresh, memory.noise)
        action, inner, extras = self.policy.step(
            obs, memory.inner, key=jr.key(noise[0]), explore=explore
        )
        return action, HeldMemory(inner, noise - np.array([0, 1], np.uint32)), extras
