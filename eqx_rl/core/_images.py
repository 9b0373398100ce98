"""Which axes of a `Box` are an image's height, width, channels and frames."""

import warnings

import jax.numpy as jnp
import numpy as np

from ._spaces import Box, Space, flatten_space, unmask
from ._tracing import is_traced
from ._tree import replace

SMALLEST_ATARI_SIDE = 36
SMALLEST_SIDE, _SMALLEST_LIKELY_SIDE = 3, 5
_MOST_LEADING_CHANNELS = 16


def _is_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether `shape` can only be a few large frames, such as Atari's `(4, 84, 84)`."""
    return shape[0] <= _MOST_LEADING_CHANNELS and min(shape[1:]) >= SMALLEST_ATARI_SIDE


def layout_of(space: Box) -> str:
    """The layout that `space` declares, or else the one that its shape suggests."""
    if space.layout is not None:
        return space.layout
    shape, layout = space.shape, "flat"
    if len(shape) == 3 and _is_channels_first(shape):
        return "CHW"
    if len(shape) == 3 and min(shape[:2]) >= SMALLEST_SIDE:
        layout = "HWC"
    # Saved networks were built by the rule above, so a likelier reading can only be pointed out.
    if likelier := _likelier_layout(shape):
        reading = "is flattened" if layout == "flat" else "is read as [height, width, channels]"
        warnings.warn(
            f"An observation of shape {shape} {reading}, but may be an image with the axes "
            f"{likelier}. Say which with `layout={likelier!r}` or `layout={layout!r}`, in its "
            "`rl.Box` or in `rl.GymnasiumEnv`.",
            stacklevel=2,
        )
    return layout


def has_image(space: Space) -> bool:
    parts = flatten_space(unmask(space)[0])[0]
    return any(isinstance(part, Box) and layout_of(part) != "flat" for part in parts)


def _likelier_layout(shape: tuple[int, ...]) -> str | None:
    if len(shape) == 2 and min(shape) >= SMALLEST_ATARI_SIDE:
        return "HW"
    if len(shape) == 3 and shape[0] < min(shape[1:]) and min(shape[1:]) >= SMALLEST_SIDE:
        return "CHW"
    if len(shape) == 4 and sorted(shape)[-2] >= _SMALLEST_LIKELY_SIDE:
        return "THWC" if shape[3] <= shape[1] else "TCHW"
    return None


def stacked_box(frame: Box, n: int) -> Box:
    """The space of `n` values of `frame` along a new first axis."""
    shape, xp = (n, *frame.shape), jnp if is_traced(frame) else np
    low, high = (xp.stack([x] * n, -len(shape)) for x in (frame.low, frame.high))
    return replace(frame, low=low, high=high, shape=shape, layout=_stacked_layout(frame))


def _stacked_layout(frame: Box) -> str:
    layout = frame.layout
    if layout is None:  # A large matrix is taken for a grey image, which is what people stack.
        layout = "HW" if _likelier_layout(frame.shape) == "HW" else layout_of(frame)
    if "T" in layout:
        raise ValueError(
            f"Observations with the layout {layout!r} are a stack already: raise its length."
        )
    return layout if layout == "flat" else f"T{layout}"
