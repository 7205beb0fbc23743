"""Turns a raw picture into the small one that is stored and learned from."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trimtab.core.types import Array, namespace

LONGEST_SIDE = 8192
LUMA = (77, 150, 29)
"""The shares of red, green and blue in grey, out of 256 (ITU-R BT.601)."""


@dataclass(frozen=True)
class Camera:
    """Crops, shrinks and greys a picture. Each stage sums whole numbers and then rounds, so NumPy,
    JAX and ONNX agree to the last bit."""

    shape: tuple[int, ...]
    """The shape of the raw picture."""
    height_axis: int
    """The axis of the height. The width's axis is the next one, and all others are channels."""
    levels: tuple[float, float]
    """The raw values of black and of white."""
    crop: tuple[int, int, int, int]
    """Top, left, height and width."""
    size: tuple[int, int]
    grey: bool

    @property
    def raw_channels(self) -> int:
        return math.prod(self.shape) // math.prod(self.shape[self.height_axis :][:2])

    @property
    def output(self) -> tuple[int, int, int]:
        """Height, width and channels."""
        return (*self.size, self.raw_channels // 3 if self.grey else self.raw_channels)

    @cached_property
    def overlaps(self) -> tuple[np.ndarray, ...]:
        """[new, old] for rows and for columns: how much of each old pixel lies in each new one."""
        return tuple(_overlaps(new, old) for new, old in zip(self.size, self.crop[2:], strict=True))

    def __call__(self, raw: Array) -> Array:
        """Map [..., *shape] to [..., height, width, channels]: whole numbers to 255, as float32."""
        xp, lead = namespace(raw), raw.shape[: raw.ndim - len(self.shape)]
        top, left, height, width = self.crop
        before, sides = math.prod(self.shape[: self.height_axis]), self.shape[self.height_axis :]
        x = raw.reshape((-1, before, *sides[:2], self.raw_channels // before))
        x = x[:, :, top : top + height, left : left + width].astype(np.float32)
        if raw.dtype != np.uint8 or self.levels != (0, 255):
            black, white = self.levels
            x = xp.clip(xp.floor((x - black) * (255 / (white - black)) + 0.5), 0, 255)
        if self.size[0] != height:
            x = _rounded(self.overlaps[0] @ x.reshape((*x.shape[:3], -1)), height)
        x = x.reshape((-1, before, self.size[0], width, self.raw_channels // before))
        x = x.transpose(0, 2, 3, 1, 4).reshape((-1, self.size[0], width, self.raw_channels))
        if self.size[1] != width:
            x = _rounded(self.overlaps[1] @ x, width)
        if self.grey:
            x = _rounded(x.reshape((-1, 3)) @ np.array(LUMA, np.float32), 256)
        return x.reshape(lead + self.output)

    def __str__(self) -> str:
        if len(self.shape) == 2:
            order = "one channel"
        else:
            order = "channels first" if self.height_axis == len(self.shape) - 2 else "channels last"
        raw, seen = ("×".join(map(str, shape)) for shape in (self.shape, self.output))
        levels = "{:g} to {:g}".format(*self.levels)
        return f"a {raw} picture ({order}, {levels}), seen as {seen}"


def _overlaps(new: int, old: int) -> np.ndarray:
    starts, olds = np.arange(new)[:, None] * old, np.arange(old) * new
    shared = np.minimum(starts + old, olds + new) - np.maximum(starts, olds)
    return np.maximum(shared, 0).astype(np.float32)


def _rounded(total: Array, divisor: int) -> Array:
    # Adding a quarter keeps the quotient off whole numbers, where an error could change its floor.
    return namespace(total).floor((total + (divisor // 2 + 0.25)) / divisor)
