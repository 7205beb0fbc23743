"""The layer that turns pictures into features, and the settings that shape it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.errors import UsageError
from trimtab.core.fields import Needs, setting
from trimtab.core.protocols import Layer, forward
from trimtab.core.types import Array, Weights, namespace
from trimtab.nets.convolution import KERNEL, convolve, side_after
from trimtab.nets.kernels import convolving
from trimtab.nets.layers import Activation, Dense, LayerNorm, init_layers
from trimtab.spaces.layout import Layout


@dataclass(frozen=True)
class Vision:
    """A layer that maps stacked frames to their plain numbers, followed by picture features."""

    name: str
    stack: int
    numbers: int
    pictures: tuple[tuple[int, int, int], ...]
    channels: int
    strides: tuple[int, ...]
    width: int

    def init(self, rng: np.random.Generator, inputs: int) -> tuple[Weights, int]:
        weights: Weights = {}
        for name, shape in self.kernels():
            own, _ = Dense(name, self.channels, "orthogonal").init(rng, math.prod(shape[:-1]))
            weights |= own | {f"{name}.weight": own[f"{name}.weight"].reshape(shape)}
        weights |= init_layers(self.trunk, rng, sum(self.flat_sizes))
        return weights, self.stack * self.numbers + self.width

    def kernels(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield the name of each convolution, and the shape of its weight."""
        for index, (_, _, depth) in enumerate(self.pictures):
            for place, name in enumerate(self.convolutions(index)):
                inputs = self.channels if place else depth * self.stack
                yield name, (KERNEL, KERNEL, inputs, self.channels)

    @property
    def flat_sizes(self) -> list[int]:
        """How many numbers the convolutions leave of each picture."""
        return [self.channels * self.side(h) * self.side(w) for h, w, _ in self.pictures]

    def __call__(self, weights: Weights, x: Array) -> Array:
        numbers, pixels = Layout(self.stack, 0, self.numbers).split(x)
        features = self.features(weights, self.images(pixels))
        return namespace(x).concatenate([numbers, features.reshape((*x.shape[:-1], -1))], axis=-1)

    def images(self, pixels: Array) -> list[Array]:
        """Split [..., stack, P] into [B, H, W, stack·C] for each picture, oldest frame first."""
        images, start = [], 0
        for height, width, depth in self.pictures:
            own = pixels[..., start : (start := start + height * width * depth)]
            frames = own.reshape((-1, self.stack, height, width, depth)).transpose(0, 2, 3, 1, 4)
            images.append(frames.reshape((-1, height, width, self.stack * depth)))
        return images

    def features(self, weights: Weights, images: Sequence[Array]) -> Array:
        """Encode the images as features [B, width]."""
        parts = []
        for index, x in enumerate(images):
            for depth, name in enumerate(self.convolutions(index)):
                own = weights[f"{name}.weight"], weights[f"{name}.bias"]
                x = _convolved(x, *own, self.strides[depth], is_picture=depth == 0)
            parts.append(x.reshape((len(x), -1)))
        return forward(self.trunk, weights, namespace(parts[0]).concatenate(parts, axis=-1))

    def convolutions(self, picture: int) -> list[str]:
        return [f"{self.name}/picture{picture}/conv{n}" for n in range(len(self.strides))]

    @property
    def trunk(self) -> tuple[Layer, ...]:
        dense = Dense(f"{self.name}/trunk", self.width, "orthogonal", 1.0)
        return dense, LayerNorm(f"{self.name}/norm"), Activation("tanh")

    def side(self, length: int) -> int:
        """Return the length of a picture's side after the convolutions."""
        return reduce(side_after, self.strides, length)


def _convolved(x: Array, weight: Array, bias: Array, stride: int, is_picture: bool) -> Array:
    """Apply one convolution and its ReLU. A picture's levels 0 to 255 are first mapped to ±0.5."""
    is_native = namespace(x) is not np and convolving.suits(x, weight, bias)
    if is_picture and not (is_native and x.dtype == np.uint8):  # The kernel maps bytes itself.
        x = x.astype(weight.dtype) * np.float32(1 / 255) - 0.5
    if is_native:
        return convolving.convolution(stride)(x, weight, bias)
    return Activation("relu")({}, convolve(x, weight, stride) + bias)


@dataclass(frozen=True)
class Encoder:
    needs = Needs.PICTURES

    layout: Layout
    depth: int = setting(4, "Convolutions of 3×3.", least=1, most=20)
    strided: int = setting(
        1, "How many of them, from the first, halve the picture.", least=0, shapes_weights=True
    )
    width: float = setting(1.0, "Multiplies their 32 channels.", above=0, most=64)
    features: int = setting(
        50, "The numbers that the pictures are reduced to.", least=2, most=2**14
    )
    shift: int = setting(
        4, "Move each picture at random by up to this many pixels.", least=0, most=256
    )

    @cached_property
    def layer(self) -> Vision:
        strides = tuple(2 if index < self.strided else 1 for index in range(self.depth))
        layout, channels = self.layout, math.ceil(32 * self.width)
        frames = layout.stack, layout.numbers, layout.pictures
        layer = Vision("encoder", *frames, channels, strides, self.features)
        for height, width, _ in layout.pictures:
            if layer.side(min(height, width)) < 1:
                raise UsageError(
                    f"A picture of {height}×{width} is too small for {self.depth} convolutions. "
                    "Lower encoder.depth or encoder.strided."
                )
        return layer

    def shifted(self, pixels: Array, key: Array) -> list[Array]:
        """Return images of pixels [B, stack, P], each stack shifted at random with edge padding."""
        images = self.layer.images(pixels)
        if not self.shift:
            return images
        offsets = jax.random.randint(key, (len(images), len(pixels), 2), 0, 2 * self.shift + 1)
        rim = (self.shift, self.shift)

        def move(image: Array, offset: Array) -> Array:
            padded = jnp.pad(image, (rim, rim, (0, 0)), mode="edge")
            return jax.lax.dynamic_slice(padded, (*offset, 0), image.shape)

        return [jax.vmap(move)(*each) for each in zip(images, offsets, strict=True)]
