"""The convolutional encoder of images."""

import math
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..backend._kernels import for_any_backend, on_cpu
from ..backend._random import split
from ..core._images import SMALLEST_ATARI_SIDE, SMALLEST_SIDE
from ..support._tree import default_float, holds, replace
from ..support._types import Initializer, Key, Network
from ._mlp import Linear, cast

# (channels, kernel, stride) of each layer.
_ATARI = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Mnih et al., 2015
_MINATAR = ((16, 3, 1),)  # Young and Tian, 2019
HE_NORMAL = jax.nn.initializers.he_normal()


@final
class Conv(eqx.Module):
    """An unpadded convolution over a channels-last image. Its weights are those of one patch."""

    linear: Linear
    kernel: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int,
        stride: int,
        *,
        weight_init: Initializer | None = None,
        key: Key,
    ):
        patch = kernel * kernel * in_channels
        self.linear = Linear(patch, out_channels, weight_init=weight_init, key=key)
        self.kernel = kernel
        self.stride = stride

    def __call__(self, image: Float[Array, "height width channels"]) -> Float[Array, "h w c"]:
        if self.linear.narrows:
            weight = self.linear.weight.T
        else:
            weight = self.linear.weight
        weight = weight.reshape(self.kernel, self.kernel, image.shape[2], -1)
        dtype = jnp.result_type(image, weight)
        strides = (self.stride, self.stride)
        outputs = jax.lax.conv_general_dilated(
            image[None].astype(dtype),
            weight.astype(dtype),
            strides,
            "VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        return outputs[0] + self.linear.bias[None, None]

    def centered(self) -> "Conv":
        """The same, with the mean over the channels taken from each output.

        That is the first half of a layer norm, and far cheaper on the weights than on the outputs.
        """
        weight = self.linear.weight
        bias = self.linear.bias
        weight = weight - weight.mean(0 if self.linear.narrows else 1, keepdims=True)
        return replace(self, linear=replace(self.linear, weight=weight, bias=bias - bias.mean()))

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
    layout: str = eqx.field(static=True)
    compute_dtype: np.dtype | None = eqx.field(default=None, static=True)
    norms: tuple[eqx.nn.LayerNorm, ...] | None = None

    def __init__(
        self,
        shape: tuple[int, ...],
        layout: str,
        compute_dtype: np.dtype | None,
        *,
        conv_norm: bool = False,
        weight_init: Initializer | None = None,
        key: Key,
    ):
        self.compute_dtype = compute_dtype
        self.layout = layout
        weight_init = weight_init or HE_NORMAL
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
            sizes = channels, out_channels, kernel, stride
            layers.append(Conv(*sizes, weight_init=weight_init, key=layer_key))
            sides = [(side - kernel) // stride + 1 for side in sides]
            channels = out_channels
        self.layers = tuple(layers)
        if conv_norm:
            self.norms = tuple(eqx.nn.LayerNorm(x[0]) for x in plan)
        else:
            self.norms = None
        self.size = math.prod(sides) * channels

    def __call__(self, image: Float[Array, "..."]) -> Float[Array, " size"]:
        image = image.transpose([self.layout.index(x) for x in "HWTC" if x in self.layout])
        image = image.reshape(*image.shape[:2], -1)
        if self.norms is None:
            layers = self.layers
        else:
            layers = tuple(x.centered() for x in self.layers)
        layers = cast(layers, self.compute_dtype)
        features = for_any_backend(_convolve, layers, self.norms, cast(image, self.compute_dtype))
        return features.astype(jnp.result_type(image, self.layers[0].linear.weight))


def init_after(encoder: Network, weight_init: Initializer | None) -> Initializer | None:
    """The initialiser of the layers after `encoder`: by default, He's if that convolves.

    Equinox's draws shrink a signal at every layer, and a sparse image has little to begin with.
    """
    if weight_init is None and holds(encoder, ConvEncoder | eqx.nn.Conv):
        return HE_NORMAL
    return weight_init


def _convolve(
    layers: tuple[Conv, ...], norms: tuple[eqx.nn.LayerNorm, ...] | None, image: Array
) -> Array:
    """A CPU multiplies patches faster than it convolves, and for a population twice as fast."""
    # JAX cannot tell the explicit sharding of a convolution's gradient.
    by_patches = on_cpu() or any(
        jax.typeof(x).sharding.mesh.explicit_axes for x in jax.tree.leaves((layers, image))
    )
    for i, layer in enumerate(layers):
        image = layer.by_patches(image) if by_patches else layer(image)
        image = jax.nn.relu(image if norms is None else _normalize(norms[i], image))
    return image.ravel()


def _normalize(norm: eqx.nn.LayerNorm, centered: Float[Array, "h w c"]) -> Float[Array, "h w c"]:
    weight, bias = (jnp.asarray(x, default_float())[None, None] for x in (norm.weight, norm.bias))
    x = centered.astype(default_float())
    x = x * jax.lax.rsqrt(jnp.mean(x * x, 2, keepdims=True) + norm.eps)
    return (x * weight + bias).astype(centered.dtype)
