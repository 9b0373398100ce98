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

from ..backend._compile import compiler_options, for_our_devices
from ..backend._data_axis import spread
from ..backend._layout import Layout
from ..backend._random import fused, split, unfused
from ..core._env import Spaces
from ..core._policy import AbstractPolicy, Memory
from ..core._spaces import Box, Space, flatten_space, zeros
from ..host._gymnasium import GymnasiumEnv
from ..support._structure import conform
from ..support._tree import as_arrays, select
from ..support._types import Action, Key, Leaf, Obs, Tree
from ._packing import Packing


@final
@dataclasses.dataclass(frozen=True)
class Signature:
    """All that the programs of a host loop depend on. Equal signatures share their programs.

    Attributes:
        tree: One member's run or policy.
        shapes: Those of the spaces.
        bounds: The bytes of the actions' bounds, which programs hold as constants.
    """

    tree: Packing
    layout: Layout
    num_envs: int
    shapes: Packing
    bounds: tuple[bytes, ...]
    spaces: Spaces = dataclasses.field(compare=False)

    @staticmethod
    def of(tree: Tree, env: GymnasiumEnv, layout: Layout) -> "Signature":
        spaces = Spaces(env.observation_space, env.action_space)
        own = Packing.of(tree, len(layout.shape))
        bounds = tuple(np.asarray(x).tobytes() for x in jax.tree.leaves(env.action_space))
        return Signature(own, layout, env.num_envs, Packing.of(spaces), bounds, spaces)


@final
class Acting:
    """Acting for one member, whose `policy` may hold shapes in place of arrays.

    Attributes:
        inputs: `(obs, memory, is_starting, count)`, where `count` is that of the steps so far.
        outputs: `(action, memory, extras)`.
    """

    def __init__(self, signature: Signature, policy: AbstractPolicy, explore: bool):
        self._layout, self._spaces, self._explore = signature.layout, signature.spaces, explore
        shapes = eqx.filter_eval_shape(_example, policy, self._spaces, signature.num_envs, explore)
        self.inputs, self.outputs = map(Packing.of, shapes)

    def act(self, policy: AbstractPolicy, inputs: Tree, key: Key) -> list[Array]:
        """One member's packed outputs."""
        return self.outputs.pack(_act(policy, self._spaces, inputs, key, self._explore))

    def compile(
        self, f: Callable[..., Tree], donate: bool = False, mapped: int | None = None
    ) -> Callable[..., Tree]:
        """`f(*args)` for each member. With `donate`, it updates its first argument in place.

        If `mapped` is given, only so many arguments have a member axis.
        """

        @for_our_devices
        @functools.wraps(f)
        def for_members(*args: Tree) -> Tree:
            own = args[:mapped]
            return self._layout.map(lambda own, *rest: f(*own, *rest), own, *args[len(own) :])

        donated, options = (0,) * donate, compiler_options()
        return jax.jit(for_members, donate_argnums=donated, compiler_options=options)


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
    return jax.vmap(one)(*spread((obs, memory, is_starting, keys)))


def _without_nan(action: Action, space: Space) -> Action:
    """A diverged member's NaN would raise in its environment, and so stop all the members."""

    def mend(x: Array, part: Leaf) -> Array:
        is_float = isinstance(part, Box) and eqx.is_inexact_array(x)
        return jnp.where(jnp.isnan(x), jnp.clip(0, part.low, part.high), x) if is_float else x

    parts, structure = flatten_space(space)
    return structure.unflatten(map(mend, jax.tree.leaves(action), parts))
