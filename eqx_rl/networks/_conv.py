"""The convolutional encoder of images."""

import math
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..core._backend import for_any_backend, on_cpu
from ..core._images import SMALLEST_ATARI_SIDE, SMALLEST_SIDE
from ..core._precision import cast
from ..core._random import split
from ..core._types import SINCE_VERSION_2, Key
from ._layers import Linear

# (channels, kernel, stride) of each layer.
_ATARI = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Mnih et al., 2015
_MINATAR = ((16, 3, 1),)  # Young and Tian, 2019


@final
class Conv(eqx.Module):
    """An unpadded convolution over a channels-last image. Its weights are those of one patch."""

    linear: Linear
    kernel: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)

    def __init__(self, in_channels: int, out_channels: int, kernel: int, stride: int, *, key: Key):
        self.linear = Linear(kernel * kernel * in_channels, out_channels, key=key)
        self.kernel, self.stride = kernel, stride

    def __call__(self, image: Float[Array, "height width channels"]) -> Float[Array, "h w c"]:
        weight = self.linear.weight.T if self.linear.narrows else self.linear.weight
        weight = weight.reshape(self.kernel, self.kernel, image.shape[2], -1)
        dtype, strides = jnp.result_type(image, weight), (self.stride, self.stride)
        outputs = jax.lax.conv_general_dilated(
            image[None].astype(dtype),
            weight.astype(dtype),
            strides,
            "VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        return outputs[0] + self.linear.bias[None, None]

    def by_patches(self, image: Float[Array, "height width channels"]) -> Float[Array, "h w c"]:
        """The same as one product of patches and weights, which takes several times the memory."""
        patches = image
        for axis in (1, 0):
            span = patches.shape[axis] - self.kernel + 1
            shifted = [
                jax.lax.slice_in_dim(patches, i, i + span, self.stride, axis)
                for i in range(self.kernel)
            ]
            patches = jnp.concatenate(shifted, axis=2)
        outputs = jax.vmap(self.linear)(patches.reshape(-1, patches.shape[2]))
        return outputs.reshape(*patches.shape[:2], -1)


@final
class ConvEncoder(eqx.Module):
    """An image as a flat vector: Atari's three layers if it is large enough, else MinAtar's one."""

    layers: tuple[Conv, ...]
    size: int = eqx.field(static=True)
    channels_first: bool = eqx.field(static=True)  # Files of version 1 are checked against it.
    layout: str = eqx.field(static=True, metadata=SINCE_VERSION_2)
    compute_dtype: np.dtype | None = eqx.field(default=None, static=True, metadata=SINCE_VERSION_2)

    def __init__(
        self, shape: tuple[int, ...], layout: str, compute_dtype: np.dtype | None, *, key: Key
    ):
        self.compute_dtype = compute_dtype
        self.layout, self.channels_first = layout, layout == "CHW"
        sides = [shape[layout.index(axis)] for axis in "HW"]
        channels = math.prod(shape) // math.prod(sides)
        if min(sides) < SMALLEST_SIDE:
            raise ValueError(
                f"An image of {sides[0]} by {sides[1]} is too small to convolve: give its space "
                '`layout="flat"`.'
            )
        plan = _ATARI if min(sides) >= SMALLEST_ATARI_SIDE else _MINATAR
        layers = []
        for (out_channels, kernel, stride), layer_key in zip(plan, split(key, len(plan))):
            layers.append(Conv(channels, out_channels, kernel, stride, key=layer_key))
            sides, channels = [(side - kernel) // stride + 1 for side in sides], out_channels
        self.layers = tuple(layers)
        self.size = math.prod(sides) * channels

    def __call__(self, image: Float[Array, "..."]) -> Float[Array, " size"]:
        image = image.transpose([self.layout.index(x) for x in "HWTC" if x in self.layout])
        image = image.reshape(*image.shape[:2], -1)
        layers = cast(self.layers, self.compute_dtype)
        features = for_any_backend(_convolve, layers, cast(image, self.compute_dtype))
        return features.astype(jnp.result_type(image, self.layers[0].linear.weight))


def _convolve(layers: tuple[Conv, ...], image: Array) -> Array:
    """A CPU multiplies patches faster than it convolves, and for a population twice as fast."""
    # JAX cannot tell the explicit sharding of a convolution's gradient.
    by_patches = on_cpu() or any(
        jax.typeof(x).sharding.mesh.explicit_axes for x in jax.tree.leaves((layers, image))
    )
    for layer in layers:
        image = jax.nn.relu(layer.by_patches(image) if by_patches else layer(image))
    return image.ravel()
