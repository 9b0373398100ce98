"""One compiled call that acts in the host environments of all members."""

import dataclasses
import functools
from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array

from ..core._env import HasSpaces, Spaces
from ..core._layout import Layout
from ..core._policy import AbstractPolicy
from ..core._random import fused, split, unfused
from ..core._spaces import Box, flatten_space, zeros
from ..core._structure import conform
from ..core._tree import as_arrays, select
from ..core._types import Action, Key, Leaf, Memory, Obs, Space, Tree
from ._compile import compiler_options
from ._packing import Packing


@final
@dataclasses.dataclass(frozen=True)
class Acting:
    """The shapes of one member's acting. Equal ones share their compiled programs.

    Attributes:
        inputs: `(obs, memory, is_starting, count)`, where `count` is that of the steps so far.
        outputs: `(action, memory, extras)`.
        bounds: The bytes of the actions' bounds, which programs hold as constants.
    """

    layout: Layout
    inputs: Packing
    outputs: Packing
    bounds: tuple[bytes, ...]
    spaces: Spaces = dataclasses.field(compare=False)

    @staticmethod
    def of(policy: Tree, env: HasSpaces, num_envs: int, layout: Layout, explore: bool) -> "Acting":
        """`policy` is one member's, and may hold shapes in place of arrays."""
        spaces = Spaces(env.observation_space, env.action_space)
        inputs, outputs = eqx.filter_eval_shape(_example, policy, spaces, num_envs, explore)
        bounds = tuple(np.asarray(x).tobytes() for x in jax.tree.leaves(env.action_space))
        return Acting(layout, Packing.of(inputs), Packing.of(outputs), bounds, spaces)

    def act(self, policy: AbstractPolicy, inputs: Tree, key: Key, explore: bool) -> list[Array]:
        """One member's packed outputs."""
        return self.outputs.pack(_act(policy, self.spaces, inputs, key, explore))

    def compile(self, f: Callable[..., Tree], donate: bool = False) -> Callable[..., Tree]:
        """`f(*args)` for each member. With `donate`, it updates its first argument in place."""

        @functools.wraps(f)
        def for_members(*args: Tree) -> Tree:
            return self.layout.map(lambda args: f(*args), args)

        donated, options = (0,) * donate, compiler_options()
        return jax.jit(for_members, donate_argnums=donated, compiler_options=options)


@eqx.filter_jit  # So that the shapes are traced once for all calls of `train` or `evaluate`.
def _example(policy: AbstractPolicy, spaces: Spaces, num_envs: int, explore: bool) -> Tree:
    keys = split(jr.key(0), num_envs)
    obs = jax.vmap(lambda _: zeros(spaces.observation_space))(keys)
    memory = jax.vmap(lambda key: as_arrays(policy.start(key=key)))(keys)
    inputs = obs, memory, jnp.ones(num_envs, bool), jnp.zeros((), jnp.uint32)
    return inputs, _act(policy, spaces, inputs, keys[0], explore)


def _act(policy: AbstractPolicy, spaces: Spaces, inputs: Tree, key: Key, explore: bool) -> Tree:
    def one(obs: Obs, memory: Memory, is_starting: Array, key: Key) -> Tree:
        start_key, step_key = split(key)
        memory = select(is_starting, as_arrays(policy.start(key=start_key)), memory)
        action, *rest = policy.step(obs, memory, key=step_key, explore=explore)
        action = conform(action, zeros(spaces.action_space), "action")
        return _without_nan(action, spaces.action_space), *as_arrays(rest)

    obs, memory, is_starting, count = inputs
    keys = split(unfused(jr.fold_in(fused(key), count)), len(is_starting))
    return jax.vmap(one)(obs, memory, is_starting, keys)


def _without_nan(action: Action, space: Space) -> Action:
    """A diverged member's NaN would raise in its environment, and so stop all the members."""

    def mend(x: Array, part: Leaf) -> Array:
        is_float = isinstance(part, Box) and eqx.is_inexact_array(x)
        return jnp.where(jnp.isnan(x), jnp.clip(0, part.low, part.high), x) if is_float else x

    parts, structure = flatten_space(space)
    return structure.unflatten(map(mend, jax.tree.leaves(action), parts))
