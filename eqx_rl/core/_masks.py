"""Legal actions, for an action space of one part or of several."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int32

from ..backend._random import fused, split
from ..support._tracing import concrete_values
from ..support._tree import describe, is_shaped
from ..support._types import Action, Key, Leaf, Legal, Node, Obs
from ._data import unmask
from ._spaces import Box, Discrete, Space, flatten_space, is_continuous, is_leaf_space, sample

Mask = ArrayLike | None  # Which actions are legal; `None` if all are.
_MOST_CHOICES = 2**12


def choices(part: Box | Discrete) -> tuple[int, int]:
    """The least value of each entry of a discrete part, and how many values it has.

    That is as a network sees it, which counts the actions of any `Discrete` from 0.
    """
    if isinstance(part, Discrete):
        return 0, part.n
    low, high = (np.unique(concrete_values(x)) for x in (part.low, part.high))
    if not low.size and part.dtype == bool:
        return 0, 2
    if low.size != 1 or high.size != 1 or int(high[0]) - int(low[0]) >= _MOST_CHOICES:
        raise ValueError(
            "The entries of a `Box` of integer actions need one `low` and one `high`, which are "
            f"not traced and less than {_MOST_CHOICES:,} apart. Use a tuple of `Discrete` spaces "
            "instead, or in Gymnasium a `MultiDiscrete`."
        )
    return int(low[0]), int(high[0]) - int(low[0]) + 1


def mask_shape(part: Box | Discrete) -> tuple[int, ...]:
    return *part.shape, choices(part)[1]


def masks_of(legal: Legal, action: Action, name: str = "legal") -> list[Leaf]:
    """For each part of an `action` or its space, its mask in `legal` or `None`.

    `legal` mirrors the action. A part without a mask is `None` there, or is left out of a dict.
    """
    if legal is None:
        return [None] * len(jax.tree.leaves(action, is_leaf=is_leaf_space))
    has_rows = is_shaped(legal) and legal.shape[:1] != ()
    if isinstance(action, Mapping):
        if isinstance(legal, Mapping) and legal.keys() <= action.keys():
            keys = [path[0].key for path, _ in _children(action)]
            return [x for k in keys for x in masks_of(legal.get(k), action[k], f"{name}[{k!r}]")]
    elif isinstance(action, Sequence):
        if (has_rows or isinstance(legal, Sequence)) and len(legal) == len(action):
            pairs = enumerate(zip(legal, action))
            return [x for i, pair in pairs for x in masks_of(*pair, f"{name}[{i}]")]
    elif has_rows or isinstance(legal, Box):
        return [legal]
    raise ValueError(
        f"`{name}` is {describe(legal)}, but must mirror the action, {describe(action)}: give a "
        "mask for each discrete part, and `None` for the others."
    )


def _children(node: Node) -> list[Node]:
    return jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)


def check_mask(obs: Obs, action_space: Space) -> None:
    """Refuses an observation whose mask does not fit the actions."""
    masks = masks_of(unmask(obs)[1], action_space)
    for (path, part), mask in zip(jax.tree.leaves_with_path(action_space, is_leaf_space), masks):
        if mask is None:
            continue
        name = f"`legal{jax.tree_util.keystr(path)}`"
        if is_continuous(part):
            raise ValueError(f"{name} masks continuous actions: make it `None`.")
        if (mask.shape, mask.dtype) != (shape := mask_shape(part), bool):
            raise ValueError(
                f"The space of {name} must be `rl.Box(False, True, {shape}, bool)`, got one of "
                f"shape {mask.shape} and dtype {mask.dtype}."
            )


def mask_logits(logits: Array, legal: Mask) -> Array:
    """Gives illegal actions probability 0, keeping the logits and their gradients finite."""
    if legal is None:
        return logits
    return jnp.where(legal, logits, -1e30)


def sample_legal(legal: Bool[ArrayLike, "*entries actions"], *, key: Key) -> Int32[Array, "..."]:
    """A uniform draw among the legal actions; 0 if there is none."""
    scores = jnp.where(legal, jr.uniform(fused(key), jnp.shape(legal)), -1)
    return jnp.argmax(scores, -1).astype(jnp.int32)


def sample_action(action_space: Space, legal: Legal, *, key: Key) -> Action:
    """A uniformly random legal action."""
    if legal is None:
        return sample(action_space, key=key)
    parts, structure = flatten_space(action_space)

    def one(part: Box | Discrete, mask: Leaf, key: Key) -> Array:
        if mask is None:
            return part.sample(key=key)
        index = sample_legal(jnp.asarray(mask, bool), key=key)
        return (index + _least(part)).astype(part.dtype)

    if is_leaf_space(action_space):
        keys = [key]
    else:
        keys = split(key, len(parts))
    return structure.unflatten(map(one, parts, masks_of(legal, action_space), keys))


def _least(part: Box | Discrete) -> Array:
    return jnp.asarray(part.start if isinstance(part, Discrete) else part.low, jnp.int32)


def is_allowed(part: Box | Discrete, mask: ArrayLike, value: ArrayLike) -> Bool[Array, ""]:
    """Whether one part of an action is legal."""
    index = (jnp.asarray(value, jnp.int32) - _least(part)).reshape(math.prod(part.shape))
    return jnp.asarray(mask).reshape(len(index), -1)[jnp.arange(len(index)), index].all()


def is_legal(action_space: Space, legal: Legal, action: Action) -> Bool[Array, ""]:
    parts = zip(
        flatten_space(action_space)[0], masks_of(legal, action_space), jax.tree.leaves(action)
    )
    return jnp.array([is_allowed(*x) for x in parts if x[1] is not None], bool).all()
