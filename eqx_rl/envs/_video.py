"""Encoding pictures as a GIF or an mp4. It needs the extra `render`."""

import fractions
import io
import math
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, final

import numpy as np
import numpy.typing as npt

from ..support._extras import import_extra
from ..support._tree import describe

_FASTEST_GIF = 50  # Browsers slow a GIF down if its frames last less than 20 ms.


def write_video(
    path: str | os.PathLike, frames: Iterable[npt.ArrayLike], *, fps: float | int = 30
) -> None:
    """Writes pictures as a video, as an environment's `draw` may. It needs the extra `render`.

    Args:
        path: A name that ends in `.gif` or `.mp4`.
        frames: Arrays of uint8, all `[height, width, 3]` or all `[height, width]`.
        fps: Frames a second. A GIF has at most 50, and so plays faster ones in slow motion.
    """
    video = Video(Path(path), fps)
    for frame in frames:
        video.add(frame)
    video.save()


def draw_through_gif(draw_gif: Callable[[Path], object], path: Path) -> None:
    """Gives both formats to a suite that can write a GIF by itself."""
    if _suffix_of(path) == ".gif":
        draw_gif(path)
        return
    image = import_extra("PIL.Image", "render", "A video")
    import_extra("av", "render", "An mp4")
    with tempfile.TemporaryDirectory() as folder:
        drawn = Path(folder, "episode.gif")
        draw_gif(drawn)
        with image.open(drawn) as gif:
            milliseconds = []
            for i in range(gif.n_frames):
                gif.seek(i)
                milliseconds.append(gif.info["duration"])
            tick = math.gcd(*milliseconds)  # A GIF has equal frames as one longer one.
            video = Video(path, 1000 / tick)
            for i, duration in enumerate(milliseconds):
                gif.seek(i)
                for _ in range(duration // tick):
                    video.add(np.asarray(gif.convert("RGB")))
    video.save()


@final
class Video:
    """Compresses each frame as it comes, and touches the file only in `save`."""

    def __init__(self, path: Path, fps: float | int):
        if not 0 < fps < math.inf:
            raise ValueError(f"`fps` must be a positive number, got {fps}.")
        self._path = path
        self._shape: tuple[int, ...] | None = None
        self._encoder = _Gif(fps) if _suffix_of(path) == ".gif" else _Mp4(fps)

    def add(self, frame: npt.ArrayLike) -> None:
        pixels = np.asarray(frame)
        is_picture = pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,)) and pixels.size > 0
        if pixels.dtype != np.uint8 or not is_picture:
            raise TypeError(
                "A frame must be uint8 [height, width, 3] or [height, width], got "
                f"{describe(pixels)}."
            )
        self._shape = self._shape or pixels.shape
        if pixels.shape != self._shape:
            raise ValueError(f"Frames must have one shape, got {self._shape} and {pixels.shape}.")
        if pixels.ndim == 2:
            pixels = np.repeat(pixels[..., None], 3, axis=-1)
        self._encoder.add(pixels)

    def save(self) -> None:
        if self._shape is None:
            raise ValueError("A video needs at least one frame.")
        self._path.write_bytes(self._encoder.finish())


@final
class _Gif:
    def __init__(self, fps: float | int):
        self._image = import_extra("PIL.Image", "render", "A video")
        self._milliseconds = 10 * round(100 / min(fps, _FASTEST_GIF))
        self._frames = []

    def add(self, pixels: np.ndarray) -> None:
        quick = self._image.Quantize.FASTOCTREE
        self._frames.append(self._image.fromarray(pixels).quantize(method=quick))

    def finish(self) -> bytes:
        first, *others = self._frames
        file = io.BytesIO()
        first.save(
            file, "GIF", save_all=True, append_images=others, duration=self._milliseconds, loop=0
        )
        return file.getvalue()


@final
class _Mp4:
    """H.264 with halved colour resolution, which browsers and slides can play."""

    def __init__(self, fps: float | int):
        self._av = import_extra("av", "render", "An mp4")
        self._rate = fractions.Fraction(fps).limit_denominator(1000)
        self._file = io.BytesIO()
        self._container: Any = None

    def add(self, pixels: np.ndarray) -> None:
        height, width, _ = pixels.shape
        even = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        if self._container is None:
            self._container = self._av.open(self._file, "w", format="mp4")
            form = {"height": even.shape[0], "width": even.shape[1], "pix_fmt": "yuv420p"}
            self._stream = self._container.add_stream("libx264", rate=self._rate, **form)
        frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(even), format="rgb24")
        self._container.mux(self._stream.encode(frame))

    def finish(self) -> bytes:
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._file.getvalue()


def _suffix_of(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix not in (".gif", ".mp4"):
        raise ValueError(f"A video is a .gif or an .mp4 file, so {path.name} must end with one.")
    return suffix
