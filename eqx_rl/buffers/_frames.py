"""Storing each frame of stacked observations once."""

import math
from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32, Shaped, UInt32

from ..core._data import Transition
from ..support._arguments import as_count
from ..support._tree import describe, replace
from ..support._types import Count, Items, Obs, Tree

# The room for the first frames of episodes, as a share of the capacity: what episodes of one step
# need, or else as much as is cheap, which a buffer's or an item's bytes decide.
_LEAST_SPARE = 0.1
_MOST_SPARE = 2.0
_CHEAP_BYTES = 2**23
_CHEAP_BYTES_PER_ITEM = 768
Numbers = UInt32[Array, "..."]


@final
class Frames(eqx.Module):
    """A ring of the frames of one image in the observation, which transitions refer to by number.

    A frame is shared only if it equals, bit for bit, the one that a stack would have in its place.
    So any data comes back as it was given, however episodes start, and unstacked data only uses up
    the ring sooner. Numbers count the frames written, and may wrap around.

    Attributes:
        latest: The numbers of each environment's last `next_obs`.
        axis: That of the stack in one observation.
    """

    pixels: Shaped[Array, "..."]
    cursor: Int32[Array, "*members"]
    written: UInt32[Array, "*members"]
    latest: UInt32[Array, "*members envs stack"]
    axis: int = eqx.field(static=True)

    def __init__(self, image: Array, axis: int, capacity: int, width: int, spare: float | None):
        self.axis = axis % image.ndim
        stack = image.shape[axis]
        frame = image.shape[: self.axis] + image.shape[self.axis + 1 :]
        if spare is None:
            cheap = max(_CHEAP_BYTES / capacity, _CHEAP_BYTES_PER_ITEM)
            spare = cheap / (math.prod(frame) * image.dtype.itemsize)
            spare = min(max(spare, _LEAST_SPARE), _MOST_SPARE)
        size = max(capacity + math.ceil(spare * capacity) + stack * width, 4 * stack * width)
        self.pixels = jnp.zeros((size, *frame), image.dtype)
        self.cursor = jnp.zeros((), jnp.int32)
        self.written = jnp.full((), size, jnp.uint32)
        self.latest = jnp.zeros((width, stack), jnp.uint32)  # Too old to be shared.

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        frame = self.pixels.shape[self.cursor.ndim + 1 :]
        shape = *frame[: self.axis], self.latest.shape[-1], *frame[self.axis :]
        return jax.ShapeDtypeStruct(shape, self.pixels.dtype)

    def write(self, obs: Array, next_obs: Array) -> tuple["Frames", tuple[Numbers, Numbers]]:
        """Stores steps, whose one leading axis runs over time and then over the environments."""
        width, stack = self.latest.shape
        both = jnp.moveaxis(jnp.concatenate([obs, next_obs], 1 + self.axis), 1 + self.axis, 1)
        frames, numbers = jax.lax.scan(_write_step, self, both.reshape(-1, width, *both.shape[1:]))
        numbers = numbers.reshape(-1, 2 * stack)
        return frames, (numbers[:, :stack], numbers[:, stack:])

    def read(self, numbers: Numbers) -> Array:
        """The images whose frames have these numbers, `[..., stack]`."""
        return jnp.moveaxis(self._get(numbers), numbers.ndim - 1, numbers.ndim - 1 + self.axis)

    def holds(self, numbers: Numbers) -> Bool[Array, "..."]:
        """Whether no frame of each stack `[..., stack]` has been overwritten."""
        return (self._age(numbers) <= len(self.pixels)).all(-1)

    def _age(self, numbers: Numbers) -> Numbers:
        return self.written - numbers

    def _get(self, numbers: Numbers) -> Array:
        size = len(self.pixels)
        slots = self.cursor - jnp.minimum(self._age(numbers), size).astype(jnp.int32)
        return self.pixels.at[slots % size].get(mode="promise_in_bounds")


def _write_step(frames: Frames, both: Array) -> tuple[Frames, Numbers]:
    """`both` is `[envs, 2 * stack, ...]`: the frames of `obs`, and then those of `next_obs`."""
    width, stack = frames.latest.shape
    size = len(frames.pixels)

    def same(a: Array, b: Array) -> Array:
        bits = f"uint{8 * a.dtype.itemsize}"
        return (a.view(bits) == b.view(bits)).all(range(2, both.ndim))

    # `obs` usually is the last `next_obs`, and `next_obs` is `obs` shifted by one. At the start of
    # an episode, padding repeats. The newest frame is always stored, so that none is used for long.
    is_safe = frames._age(frames.latest) <= size - 2 * stack * width
    continues = is_safe & same(both[:, :stack], frames._get(frames.latest))
    # Only whole stacks continue. Short episodes would hand one frame of padding on for ever.
    continues = jnp.broadcast_to(continues.all(1, keepdims=True), continues.shape)
    shifts = same(both[:, stack:-1], both[:, 1:stack])
    repeats = same(both[:, 1:stack], both[:, : stack - 1])
    never = jnp.zeros((width, 1), bool)
    is_new_obs = ~continues & ~jnp.concatenate([never, repeats], 1)
    is_new = jnp.concatenate([is_new_obs, ~shifts, ~never], 1)

    rank = (jnp.cumsum(is_new, dtype=jnp.int32) - 1).reshape(is_new.shape)
    numbers = list(jnp.unstack(frames.written + rank.astype(jnp.uint32), axis=1))
    for i in range(stack):
        repeated = jnp.where(is_new[:, i], numbers[i], numbers[max(i - 1, 0)])
        numbers[i] = jnp.where(continues[:, i], frames.latest[:, i], repeated)
    for i in range(stack - 1):
        numbers[stack + i] = jnp.where(shifts[:, i], numbers[i + 1], numbers[stack + i])
    numbers = jnp.stack(numbers, 1)
    count = rank[-1, -1] + 1
    slots = jnp.where(is_new, (frames.cursor + rank) % size, size)
    return replace(
        frames,
        pixels=frames.pixels.at[slots].set(both, mode="drop"),
        cursor=(frames.cursor + count) % size,
        written=frames.written + count.astype(jnp.uint32),
        latest=numbers[:, stack:],
    ), numbers


Images = tuple[Frames | None, ...]
"""An entry for each leaf of the observation, which is `None` unless that is an image."""


def with_frames(
    example: Items, axis: Count, capacity: int, width: int, spare: float | None
) -> tuple[Transition, Images]:
    """`example` with numbers in place of its images, and empty rings for their frames."""
    axis = as_count(axis, "frame_axis", minimum=-64)
    if not isinstance(example, Transition):
        raise TypeError(
            f"`frame_axis` is for `rl.Transition`s, got {describe(example)}: build the buffer from "
            "`rl.example_transition(env)`."
        )
    leaves = jax.tree.leaves(example.obs)
    least = 3 if any(x.ndim >= 3 for x in leaves) else 2  # Without images, stacks of vectors.
    dimensions = [x.ndim for x in leaves if x.ndim >= least]
    if not dimensions or not -min(dimensions) <= axis < min(dimensions):
        raise ValueError(
            f"`frame_axis={axis}` must be an axis of every image in the observation, which has the "
            f"shapes {[x.shape for x in leaves]}. An image has three axes or more, and a stack of "
            "vectors two. Stack frames with `rl.FrameStack`."
        )
    images = tuple(
        Frames(x, axis, capacity, width, spare) if x.ndim >= least else None for x in leaves
    )
    return map_images(lambda frames, _: frames.latest[0], images, example), images


def map_images(f: Callable[[Frames, Tree], Tree], images: Images | None, items: Items) -> Items:
    """`items` with `f(frames, leaf)` for each image in `obs` and in `next_obs`."""

    def convert(obs: Obs) -> Tree:
        leaves, structure = jax.tree.flatten(obs)
        return structure.unflatten(f(i, x) if i else x for i, x in zip(images or (), leaves))

    if images is None:
        return items
    return replace(items, obs=convert(items.obs), next_obs=convert(items.next_obs))


def write_images(images: Images, items: Transition) -> tuple[Images, Transition]:
    """Stores the images of `items`, and puts the numbers of their frames in their place."""
    leaves, structure = jax.tree.flatten(items.obs)
    pairs = zip(leaves, jax.tree.leaves(items.next_obs))
    written, pairs = zip(*(i.write(*x) if i else (None, x) for i, x in zip(images, pairs)))
    obs, next_obs = map(structure.unflatten, zip(*pairs))
    return written, replace(items, obs=obs, next_obs=next_obs)
