"""Showing an agent its last few observations."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp

from ..core._data import Step, remask, unmask
from ..core._env import AbstractEnv, State, checked_reset, checked_step
from ..core._images import stacked_box
from ..core._spaces import Box, Discrete, Space, is_leaf_space, zeros
from ..core._world import agent_axes
from ..support._arguments import as_count
from ..support._tree import conform, replace
from ..support._types import Action, Count, Key, Obs
from ._wrapper import AbstractWrapper


@final
class FrameStack(AbstractWrapper):
    """The last `n` observations of an episode along a new first axis, oldest first.

    The first observation fills the stack. Each part of a dict is stacked, and a mask of legal
    actions is the newest alone. A `Discrete` part becomes a `Box` of integers, so networks no
    longer one-hot it: do that first, with `MapObs`. A buffer with `frame_axis=0` stores each frame
    once. The state is `(env's state, stack)`.

    Example:
        ```python
        assert rl.FrameStack(env, 3).observation_space.shape == (3, 4)
        ```
    """

    n: int = eqx.field(static=True)

    def __init__(self, env: AbstractEnv, n: Count):
        self._wrap(env)
        self.n = as_count(n, "n")
        _ = self.observation_space  # It refuses what cannot be stacked.

    @property
    def observation_space(self) -> Space:
        space = self.env.observation_space
        return remask(jax.tree.map(self._stacked, unmask(space)[0], is_leaf=is_leaf_space), space)

    def _stacked(self, part: Box | Discrete) -> Box:
        if isinstance(part, Discrete):
            return Box(0, part.n - 1, (self.n,), part.dtype, layout="flat")
        return stacked_box(part, self.n)

    def inner_state(self, state: State) -> State:
        return state[0]

    def _as_frame(self, obs: Obs) -> tuple[Obs, int]:
        """`obs` as a stack of one, without its mask, and the axis of that: 1 in a shared world."""
        agents = agent_axes(self.env, obs)
        frame = unmask(conform(obs, zeros(self.env.observation_space), "obs", agents))[0]
        return jax.tree.map(lambda x: jnp.expand_dims(x, len(agents)), frame), len(agents)

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        state, obs = checked_reset(self.env, key)
        frame, axis = self._as_frame(obs)
        stack = jax.tree.map(lambda x: jnp.repeat(x, self.n, axis), frame)
        return (state, stack), remask(stack, obs)

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        inner, step = checked_step(self.env, state[0], action, key)
        frame, axis = self._as_frame(step.obs)
        kept = jax.tree.map(lambda x: jax.lax.slice_in_dim(x, 1, None, axis=axis), state[1])
        stack = jax.tree.map(lambda *xs: jnp.concatenate(xs, axis), kept, frame)
        return (inner, stack), replace(step, obs=remask(stack, step.obs))
