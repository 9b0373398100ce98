"""Actions of any space as vectors, which a network can take and a gradient can pass through."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Float

from ..backend._kernels import argmax
from ..backend._random import fused, split
from ..core._masks import choices, mask_logits, masks_of
from ..core._spaces import Box, Discrete, Space, flatten_space, is_continuous
from ..support._tree import TreeDef, conform, default_float, describe
from ..support._types import Action, Key, Legal
from ._bounds import Bounds

Vector: TypeAlias = Float[Array, " size"]


class DiscretePart(NamedTuple):
    """Each of its entries has one of `n` values, from `least` up."""

    shape: tuple[int, ...]
    dtype: np.dtype
    least: int
    n: int

    @staticmethod
    def of(part: Box | Discrete) -> "DiscretePart":
        return DiscretePart(part.shape, part.dtype, *choices(part))

    @property
    def outputs(self) -> int:
        return math.prod(self.shape) * self.n

    def value(self, indices: Array) -> Array:
        return (indices + self.least).reshape(self.shape).astype(self.dtype)


def refuse_without_actions(kind: str, **settings: object) -> None:
    """For a space with no actions of this `kind`: refuses any setting that is not `None`."""
    for name, value in settings.items():
        if value is not None:
            raise ValueError(f"`{name}` is for {kind} actions, and there are none: leave it out.")


def space_of_parts(
    parts: tuple[DiscretePart | None, ...], bounds: Bounds | None, structure: TreeDef
) -> Space:
    """The space of these discrete `parts` and, where they are `None`, the boxes of `bounds`."""
    boxes = iter(() if bounds is None else bounds._known_actions())
    return structure.unflatten(
        next(boxes) if x is None else Box(x.least, x.least + x.n - 1, x.shape, x.dtype)
        for x in parts
    )


@final
class ActionVectors(eqx.Module):
    """Turns actions into vectors and back, and a network's outputs into such vectors.

    A vector has a one-hot code for each `Discrete` part and each entry of a `Box` of integers, and
    then all floats, scaled to [-1, 1]. A network has one output for each of its entries: a logit,
    or a number that tanh squashes.

    Args:
        action_space: Any space whose boxes are bounded.

    Example:
        ```python
        vectors = rl.ActionVectors({"gear": rl.Discrete(3), "throttle": rl.Box(0, 1, (1,))})
        vector = vectors.encode({"gear": 1, "throttle": jnp.array([0.75])})  # [0, 1, 0, 0.5]
        ```
    """

    _bounds: Bounds | None
    _parts: tuple[DiscretePart | None, ...] = eqx.field(static=True)
    _structure: TreeDef = eqx.field(static=True)

    def __init__(self, action_space: Space):
        parts, structure = flatten_space(action_space)
        boxes = tuple(filter(is_continuous, parts))
        self._bounds = Bounds(boxes, "ActionVectors") if boxes else None
        self._parts = tuple(None if is_continuous(x) else DiscretePart.of(x) for x in parts)
        self._structure = TreeDef(structure)

    @property
    def num_floats(self) -> int:
        """How many continuous entries an action has."""
        return 0 if self._bounds is None else self._bounds.size

    @property
    def size(self) -> int:
        """The length of a vector."""
        return sum(part.outputs for part in self._discrete) + self.num_floats

    @property
    def space(self) -> Box:
        """The space of the vectors."""
        return Box(-1, 1, (self.size,))

    @property
    def _discrete(self) -> list[DiscretePart]:
        return [part for part in self._parts if part is not None]

    def _split(self, vector: Vector) -> tuple[list[Float[Array, "_entries _values"]], Array]:
        """A row for each entry of each discrete part, and the floats."""
        ends = np.cumsum([part.outputs for part in self._discrete], dtype=int)
        *codes, floats = jnp.split(vector, ends)
        return [x.reshape(-1, part.n) for x, part in zip(codes, self._discrete)], floats

    def _masks(self, legal: Legal) -> list[Array]:
        """The mask of each discrete part, in the shape of its rows."""
        masks = []
        for mask, part in zip(masks_of(legal, self._structure.skeleton()), self._parts):
            if part is None:
                continue
            if mask is None:
                mask = jnp.ones(part.outputs, bool)
            masks.append(jnp.reshape(mask, (-1, part.n)))
        return masks

    def _known_actions(self) -> Space:
        return space_of_parts(self._parts, self._bounds, self._structure)

    def check_space(self, action_space: Space) -> None:
        """Raises unless the actions of `action_space` have the same parts and choices."""
        if jax.tree.structure(ActionVectors(action_space)) != jax.tree.structure(self):
            raise ValueError(
                f"The networks were built for other actions than {describe(action_space)}: build "
                "them from `env.action_space`."
            )

    def encode(self, action: Action) -> Vector:
        """The vector of an action."""
        like = jax.eval_shape(lambda: self.decode(jnp.zeros(self.size)))
        codes = []
        floats = []
        for value, part in zip(jax.tree.leaves(conform(action, like, "action")), self._parts):
            if part is None:
                floats.append(value)
                continue
            indices = value.ravel().astype(jnp.int32) - part.least
            codes.append(jax.nn.one_hot(indices, part.n, dtype=default_float()))
        if self._bounds is not None:
            codes.append(self._bounds.to_unit(tuple(floats)))
        return _joined(codes)

    def decode(self, vector: Vector) -> Action:
        """The action of a vector. Of a code that is not one-hot, the largest entry counts."""
        codes, floats = self._split(vector)
        indices = iter(map(jax.vmap(argmax), codes))
        boxes = iter(() if self._bounds is None else self._bounds.from_unit(floats))
        return self._structure.unflatten(
            next(boxes) if part is None else part.value(next(indices)) for part in self._parts
        )

    def greedy(self, outputs: Vector, legal: Legal = None) -> Vector:
        """The vector of the legal choices with the largest logits, and of the squashed floats."""
        logits, floats = self._split(outputs)
        codes = []
        for rows, mask in zip(logits, self._masks(legal)):
            codes.append(_one_hot(jax.vmap(argmax)(mask_logits(rows, mask)), like=rows))
        return _joined([*codes, jnp.tanh(floats)])

    def with_choices(
        self, vector: Vector, legal: Legal, choose: Callable[..., Array], *, key: Key
    ) -> Vector:
        """`vector` with each discrete choice made anew, by `choose(code, legal, key)`."""
        old_codes, floats = self._split(vector)
        codes = []
        for rows, mask, part_key in zip(old_codes, self._masks(legal), split(key, len(old_codes))):
            indices = jax.vmap(choose)(rows, mask, split(part_key, len(rows)))
            codes.append(_one_hot(indices, like=rows))
        return _joined([*codes, floats])

    def sample(self, outputs: Vector, legal: Legal = None, *, key: Key) -> Vector:
        """`greedy`, except that each discrete choice is drawn from the softmax of its outputs."""
        noise = jr.gumbel(fused(key), (self.size - self.num_floats,), outputs.dtype)
        return self.greedy(outputs + jnp.pad(noise, (0, self.num_floats)), legal)

    def perturb(self, vector: Vector, noise: Float[Array, " floats"]) -> Vector:
        """`vector` with `noise` added to its floats, which stay within [-1, 1]."""
        codes, floats = self._split(vector)
        return _joined([*codes, jnp.clip(floats + noise, -1, 1)])


def _one_hot(indices: Array, like: Float[Array, "entries values"]) -> Array:
    return jax.nn.one_hot(indices, like.shape[1], dtype=like.dtype)


def _joined(parts: list[Array]) -> Vector:
    return jnp.concatenate([part.ravel() for part in parts])
