"""Which axes of a `Box` are an image's height, width, channels and frames."""

import jax.numpy as jnp
import numpy as np

from ..support._tracing import is_traced
from ..support._tree import replace
from ._data import unmask
from ._spaces import Box, Space, flatten_space

SMALLEST_ATARI_SIDE = 36
SMALLEST_SIDE = 3
_SMALLEST_GREY_SIDE = 28  # A smaller matrix is as likely a table, or a stack of vectors.
_NEARLY_SQUARE, _CLEARLY_SQUARER = 1.25, 1.4  # Ratios of sides, and a ratio of those.


def layout_of(space: Box) -> str:
    """The layout that `space` declares, or else the one that its shape suggests."""
    layout = space.layout or likely_layout(space.shape)
    if layout is None:
        stack = "T" * (len(space.shape) - 3)
        raise ValueError(
            f"An observation of shape {space.shape} may have its channels first or last. Say which "
            f'with `layout="{stack}CHW"` or `layout="{stack}HWC"`, in its `rl.Box` or in '
            '`rl.GymnasiumEnv`. If it is no image, pass `layout="flat"`.'
        )
    return layout


def likely_layout(shape: tuple[int, ...]) -> str | None:
    """The likelier reading of `shape`, or `None` if there is none."""
    if len(shape) == 2 and min(shape) >= _SMALLEST_GREY_SIDE:
        return "HW"
    if len(shape) == 3:
        return _likely_image(*shape)
    if len(shape) == 4:
        frame = _likely_image(*shape[1:])
        return frame if frame in (None, "flat") else f"T{frame}"
    return "flat"


def _likely_image(first: int, middle: int, last: int) -> str | None:
    """The middle axis is a side. Images are nearly square, or have fewer channels than pixels."""
    if middle < SMALLEST_SIDE or max(first, last) < SMALLEST_SIDE:
        return "flat"
    if last < SMALLEST_SIDE or first == middle != last:
        return "HWC"
    if first < SMALLEST_SIDE or first != middle == last:
        return "CHW"
    leading, trailing = (max(side / middle, middle / side) for side in (first, last))
    squarer = None
    if max(leading, trailing) >= _CLEARLY_SQUARER * min(leading, trailing):
        squarer = "HWC" if leading < trailing else "CHW"
    if squarer and min(leading, trailing) <= _NEARLY_SQUARE:
        return squarer
    if last < min(first, middle):
        return "HWC"
    if first < min(middle, last):
        return "CHW"
    return squarer


def has_image(space: Space) -> bool:
    parts = flatten_space(unmask(space)[0])[0]
    return any(isinstance(part, Box) and layout_of(part) != "flat" for part in parts)


def stacked_box(frame: Box, n: int) -> Box:
    """The space of `n` values of `frame` along a new first axis."""
    shape = (n, *frame.shape)
    xp = jnp if is_traced(frame) else np
    low, high = (xp.stack([x] * n, -len(shape)) for x in (frame.low, frame.high))
    return replace(frame, low=low, high=high, shape=shape, layout=_stacked_layout(frame))


def _stacked_layout(frame: Box) -> str:
    layout = layout_of(frame)
    if "T" in layout:
        raise ValueError(
            f"Observations with the layout {layout!r} are a stack already: raise its length."
        )
    return layout if layout == "flat" else f"T{layout}"
