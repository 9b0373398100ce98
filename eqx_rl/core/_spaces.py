"""Spaces. Any PyTree whose leaves are a `Box` or a `Discrete` is a space too."""

import math
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, TypeAlias, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Integer, Shaped

from ..backend._random import fused, random_index, split
from ..support._arguments import INT32_MAX, as_count, as_counts
from ..support._tracing import concrete_values, is_traced
from ..support._types import Count, Flag, Key, Tree

Space: TypeAlias = Any


@final
class Box(eqx.Module):
    """Arrays of one shape and dtype, between inclusive bounds that may be infinite.

    Args:
        low: A number, or an array that broadcasts to `shape`.
        high: Likewise.
        shape: By default, that of the bounds.
        dtype: A float, integer or boolean dtype.
        layout: For images, a letter for each axis, which tells `Encoder` how to convolve them:
            `H` and `W` for height and width, `C` for channels, and `T` for stacked frames. So
            `"CHW"` or `"THWC"`. `"flat"` says that it is no image. By default `Encoder` goes by
            the shape, and refuses one that is ambiguous.
        privileged: Whether only critics may see this part of an observation, since a deployed
            policy will not have it.

    Example:
        ```python
        space = rl.Box(-1.0, 1.0, (3,))
        assert space.contains(space.sample(key=key))
        ```
    """

    low: Shaped[ArrayLike, "*shape"]
    high: Shaped[ArrayLike, "*shape"]
    shape: tuple[int, ...] = eqx.field(static=True)
    dtype: np.dtype = eqx.field(static=True)
    layout: str | None = eqx.field(static=True)
    # The largest upper bound of a uint8 box. An encoder needs it also where the bounds are traced.
    _byte_limit: int | None = eqx.field(static=True)
    privileged: bool = eqx.field(static=True, default=False)

    def __init__(
        self,
        low: ArrayLike | Sequence[Tree],
        high: ArrayLike | Sequence[Tree],
        shape: Count | Iterable[Count] | None = None,
        dtype: DTypeLike | None = jnp.float32,
        *,
        layout: str | None = None,
        privileged: bool = False,
    ):
        if shape is None:
            shape = np.broadcast_shapes(np.shape(low), np.shape(high))
        self.shape = as_counts(shape, "shape")
        self.dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
        self.low = _as_bound(low, "low", self.shape, self.dtype)
        self.high = _as_bound(high, "high", self.shape, self.dtype)
        if not concrete_values(self.low <= self.high).all():  # pyright: ignore[reportOperatorIssue]
            raise ValueError(f"`low` must not be above `high` or NaN, got {low} and {high}.")
        self.layout = _as_layout(layout, self.shape)
        self.privileged = bool(privileged)
        is_known = self.dtype == np.uint8 and not is_traced(self.high)
        self._byte_limit = int(np.max(self.high)) if is_known else None

    def sample(self, *, key: Key) -> Array:
        """A uniform draw. Where a bound is infinite, a normal draw folded into the box."""
        low = jnp.asarray(self.low)
        high = jnp.asarray(self.high)
        if not jnp.issubdtype(self.dtype, jnp.floating):
            wide = self.dtype if self.dtype == np.uint32 else jnp.result_type(int)
            top = jnp.minimum(high.astype(wide), np.array(jnp.iinfo(wide).max - 1, wide)) + 1
            return jr.randint(fused(key), self.shape, low.astype(wide), top, wide).astype(
                self.dtype
            )
        u = jr.uniform(fused(key), self.shape, self.dtype, minval=float(jnp.finfo(self.dtype).eps))
        normal = jax.scipy.special.ndtri(u.astype(jnp.result_type(float))).astype(self.dtype)
        has_low = is_bounded(low)
        has_high = is_bounded(high)
        one_sided = jnp.where(has_low, low + jnp.abs(normal), high - jnp.abs(normal))
        unbounded = jnp.where(has_low | has_high, one_sided, normal)
        return jnp.where(has_low & has_high, jnp.minimum(low + u * (high - low), high), unbounded)

    def contains(self, value: ArrayLike) -> Flag:
        """Whether `value` has this shape and lies within the bounds."""
        value = jnp.asarray(value)
        if value.shape != self.shape:
            return jnp.array(False)
        return jnp.all((self.low <= value) & (value <= self.high))


def _as_layout(layout: str | None, shape: tuple[int, ...]) -> str | None:
    if layout is None or layout == "flat":
        return layout
    letters = set(layout)
    if not (len(layout) == len(letters) == len(shape) and set("HW") <= letters <= set("THWC")):
        raise ValueError(
            f'`layout` must be "flat", or have a letter for each axis of the shape {shape}: H, W, '
            f'and perhaps C and T, as in "CHW". Got {layout!r}.'
        )
    return layout


def is_bounded(bound: Any) -> Any:
    """Whether `bound` is finite. gymnax and Gymnasium write "no bound" as the largest float32."""
    return abs(bound) < np.finfo(np.float32).max


def _as_bound(bound: Tree, name: str, shape: tuple[int, ...], dtype: np.dtype) -> ArrayLike:
    # Known bounds stay in NumPy, where constructors can read them even under `jit`.
    traced = is_traced(bound)
    xp: ModuleType = jnp if traced else np
    bound = xp.asarray(bound)
    if jnp.issubdtype(dtype, jnp.integer) and not traced:
        bound = np.clip(bound.astype(object), np.iinfo(dtype).min, np.iinfo(dtype).max)
    try:
        return xp.broadcast_to(bound, shape).astype(dtype)
    except ValueError:
        raise ValueError(
            f"`{name}` has shape {np.shape(bound)}, which does not broadcast to {shape}."
        ) from None


@final
class Discrete(eqx.Module):
    """`n` consecutive integers, as int32 scalars.

    They begin at 0. Only the spaces of a Gymnasium environment or dataset have another `start`.
    """

    n: int = eqx.field(static=True)
    start: int = eqx.field(static=True, default=0)

    def __init__(self, n: Count, *, start: Count = 0):
        self.n = as_count(n, "n")
        self.start = as_count(start, "start", minimum=-INT32_MAX)
        if self.n + max(self.start, 0) > INT32_MAX:
            raise ValueError(f"`n` must fit an int32, got {self.n:,}: use a tuple of spaces.")

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.int32)

    def sample(self, *, key: Key) -> Integer[Array, ""]:
        """A uniform draw."""
        index = random_index(key, self.n)
        return index + self.start if self.start else index

    def contains(self, value: ArrayLike) -> Flag:
        """Whether `value` is one of the integers."""
        value = jnp.asarray(value)
        if value.shape != () or not jnp.issubdtype(value.dtype, jnp.integer):
            return jnp.array(False)
        return (value >= self.start) & (value < self.start + self.n)


def is_leaf_space(space: object) -> bool:
    return isinstance(space, Box | Discrete)


def is_continuous(part: Box | Discrete) -> bool:
    return jnp.issubdtype(part.dtype, jnp.floating)


def flatten_space(space: Space) -> tuple[list[Box | Discrete], Any]:
    leaves, structure = jax.tree.flatten(space, is_leaf=is_leaf_space)
    if not leaves or not all(map(is_leaf_space, leaves)):
        raise TypeError(
            f"Expected a space: an `rl.Box`, an `rl.Discrete`, or a dict or tuple of them. Got "
            f"{space!r}. For Gymnasium's spaces, take those of `rl.GymnasiumEnv(env)`."
        )
    return leaves, structure


def zeros(space: Space) -> Tree:
    """A value with the structure, shapes and dtypes of `space`."""
    leaves, structure = flatten_space(space)
    pairs = zip(leaves, starts_of(space))
    return structure.unflatten([jnp.full(x.shape, start, x.dtype) for x, start in pairs])


def starts_of(space: Space) -> tuple[int, ...]:
    """For each part of `space`, the number that its values are counted from."""
    return tuple(x.start if isinstance(x, Discrete) else 0 for x in flatten_space(space)[0])


def shifted(value: Tree, starts: tuple[int, ...], sign: int) -> Tree:
    """`value` with `sign` times the start of each part added to it."""
    if not any(starts):
        return value
    leaves, structure = jax.tree.flatten(value)
    pairs = zip(leaves, starts, strict=True)
    return structure.unflatten(x + sign * start if start else x for x, start in pairs)


def sample(space: Space, *, key: Key) -> Tree:
    """A draw from any space."""
    leaves, structure = flatten_space(space)
    keys = split(key, len(leaves))
    return structure.unflatten([leaf.sample(key=k) for leaf, k in zip(leaves, keys)])


def num_actions(action_space: Space, user: str) -> int:
    """Returns the size of a `Discrete` space. For any other, raises an error that names `user`."""
    if not isinstance(action_space, Discrete):
        refuse_composite(action_space, user)
        is_float = is_continuous(action_space)
        if is_float:
            kind = "a continuous `Box`"
        else:
            kind = "a `Box` of integers (or a `MultiBinary`)"
        raise TypeError(
            f"{user} needs a `Discrete` action space, got {kind}. Use `rl.presets.ppo`, or "
            "wrap the environment so that an integer picks from a list of actions."
        )
    return action_space.n


def refuse_composite(action_space: Space, user: str) -> None:
    if is_leaf_space(action_space):
        return
    parts = flatten_space(action_space)[0]
    sizes = [part.n for part in parts if isinstance(part, Discrete)]
    if len(sizes) == len(parts):
        raise TypeError(
            f"{user} takes one action at a time, but this action space has discrete parts of sizes "
            f"{sizes}, as a Gymnasium `MultiDiscrete` does. Use `rl.presets.ppo`, or wrap the "
            f"environment so that one `Discrete({math.prod(sizes)})` action picks a combination."
        )
    raise TypeError(
        f"{user} takes one action at a time, but this action space is a "
        f"{type(action_space).__name__} of {len(parts)} parts. Use `rl.presets.ppo`, or join them "
        "into one `Box` or one `Discrete` with `rl.MapAction`."
    )


def continuous_parts(action_space: Space, user: str) -> list[Box]:
    """The parts of `action_space`, if all are bounded boxes of floats. Errors name `user`."""
    parts = flatten_space(action_space)[0]
    is_float = list(map(is_continuous, parts))
    sizes = [part.n for part in parts if isinstance(part, Discrete)]
    if len(sizes) == len(parts) and not is_leaf_space(action_space):
        raise TypeError(
            f"{user} needs continuous actions, but this action space has discrete parts of sizes "
            f"{sizes}, as a Gymnasium `MultiDiscrete` does. Use `rl.presets.ppo`, or `rl.DQN` with "
            f"a wrapper in which one `Discrete({math.prod(sizes)})` action picks a combination."
        )
    if not all(is_float) and not is_leaf_space(action_space):
        raise TypeError(
            f"{user} needs continuous actions, but {is_float.count(False)} of the {len(parts)} "
            "parts of this action space are discrete. Use `rl.presets.ppo`, which takes any dict "
            "or tuple."
        )
    return [continuous_actions(part, user) for part in parts]


def continuous_actions(action_space: Space, user: str) -> Box:
    """Returns `action_space` if it is a bounded `Box` of floats, or raises, naming `user`."""
    refuse_composite(action_space, user)
    if not isinstance(action_space, Box) or not is_continuous(action_space):
        raise TypeError(
            f"{user} needs a continuous action space, a `Box` of floats, got {action_space!r}. For "
            "discrete actions use `rl.DQN`."
        )
    if not concrete_values(is_bounded(action_space.low) & is_bounded(action_space.high)).all():
        raise ValueError(
            f"{user} needs finite bounds on its actions, but the space is unbounded: give the "
            "`Box` a finite `low` and `high`."
        )
    return action_space
