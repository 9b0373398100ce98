"""Taking each action several times."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp

from ..backend._random import split
from ..core._data import Step, unmask
from ..core._env import AbstractEnv, State, checked_step, refuse_turns
from ..core._info import checked_info
from ..core._masks import is_legal
from ..core._world import agent_axes
from ..support._arguments import as_count
from ..support._tree import as_arrays, conform, default_float, replace, select
from ..support._types import Action, Count, Flag, Key, Legal, Obs, Tree
from ._wrapper import AbstractWrapper

_FLAGS = "terminated", "truncated"


@final
class ActionRepeat(AbstractWrapper):
    """Takes each action `n` times, and sums the rewards. The rest of the `Step` is the last one's.

    It stops early where the episode ends, or where the action is no longer legal.

    Example:
        ```python
        at_most_125_decisions = rl.ActionRepeat(env, 4)
        ```
    """

    n: int = eqx.field(static=True)

    def __init__(self, env: AbstractEnv, n: Count):
        self._wrap(env)
        refuse_turns(env, "`ActionRepeat`")
        self.n = as_count(n, "n")

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        # Once it has stopped, each turn makes the last step again. Stepping on from a final state
        # could give a NaN, which would reach the gradient even though it is discarded.
        def turn(carry: Tree, _: None) -> Tree:
            state, i, is_new = carry
            new, step = self._one_step(state, action, keys[i])
            goes_on = ~(step.terminated | step.truncated) & self._is_still_legal(step.obs, action)
            counted = replace(step, reward=jnp.where(is_new, step.reward, 0))
            return (*select(goes_on, (new, i + 1), (state, i)), goes_on), (new, counted)

        keys = split(key, self.n)
        first = (as_arrays(state), jnp.int32(0), jnp.array(True))
        made = jax.lax.scan(turn, first, length=self.n)[1]
        state, step = jax.tree.map(lambda x: x[-1], made)
        return state, replace(step, reward=made[1].reward.sum(0))

    def _one_step(self, state: State, action: Action, key: Key) -> tuple[State, Step]:
        new, step = checked_step(self.env, state, action, key)
        flags = (conform(getattr(step, x), jnp.array(False), x) for x in _FLAGS)
        obs = as_arrays(step.obs)
        reward = jnp.asarray(step.reward, default_float())
        info = checked_info(step, agent_axes(self.env, obs))
        return conform(new, state, "next.state"), Step(obs, reward, *flags, info=info)

    def _is_still_legal(self, obs: Obs, action: Action) -> Flag:
        def one(legal: Legal, action: Action) -> Flag:
            return is_legal(self.action_space, legal, action)

        legal = unmask(obs)[1]
        if legal is None:
            return jnp.array(True)
        if agent_axes(self, obs):
            return jax.vmap(one)(legal, action).all()
        return one(legal, action)
