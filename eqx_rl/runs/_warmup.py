"""Random actions before an agent begins to learn."""

from typing import final

import equinox as eqx
import jax

from ..core._env import HasSpaces
from ..core._policy import AbstractPolicy, random_action
from ..core._random import split
from ..core._structure import conform
from ..core._tree import any_member, as_arrays, select
from ..core._types import Decision, Flag, Key, Memory, Obs


@final
class WarmingUp(AbstractPolicy):
    """A policy whose actions are replaced with random legal ones until it is `ready`."""

    policy: AbstractPolicy
    env: HasSpaces
    ready: Flag

    def start(self, *, key: Key) -> Memory:
        return self.policy.start(key=key)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        policy_key, random_key = split(key)
        random = random_action(self.env, obs, key=random_key)

        def act() -> Decision:
            action, *rest = self.policy.step(obs, memory, key=policy_key, explore=explore)
            return select(self.ready, conform(action, random, "action"), random), *as_arrays(rest)

        # Skip the policy only if it has a memory, as a planner does: any other costs less than a
        # branch. One that stores extras must run all the same.
        if memory is None or eqx.filter_eval_shape(act)[2] is not None:
            return act()
        idle = random, memory, None
        return jax.lax.cond(
            any_member(self.ready), lambda: select(self.ready, act(), idle), lambda: idle
        )
