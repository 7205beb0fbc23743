"""The places of numbers and pictures in a flat observation."""

import math
from dataclasses import dataclass

import numpy as np

from trimtab.core.types import Array, Transition, namespace


@dataclass(frozen=True)
class Layout:
    """Each of the stacked frames holds privileged numbers, then public ones, then pictures."""

    stack: int
    privileged: int
    numbers: int
    pictures: tuple[tuple[int, int, int], ...] = ()
    mask: tuple[int, ...] = ()
    """The columns of a frame that hold an action mask."""

    @property
    def pixels(self) -> int:
        """P: the values in the pictures of one frame."""
        return sum(map(math.prod, self.pictures))

    @property
    def all_numbers(self) -> int:
        return self.privileged + self.numbers

    def public(self, stacked: Array) -> Array:
        """Drop the privileged numbers from observations [..., D], with or without pictures."""
        return _flat(self._frames(stacked)[..., self.privileged :]) if self.privileged else stacked

    def secret(self, stacked: Array) -> Array:
        """Return only the privileged numbers of observations [..., D]."""
        return _flat(self._frames(stacked)[..., : self.privileged])

    def split(self, stacked: Array) -> tuple[Array, Array]:
        """Split observations [..., D] into the numbers of all frames and pixels [..., stack, P]."""
        frames = self._frames(stacked)
        return _flat(frames[..., : self.all_numbers]), frames[..., self.all_numbers :]

    def set_apart(self, rows: Transition) -> Transition:
        """Move the rows' pictures out of their observations, as bytes."""
        if not self.pictures:
            return rows
        numbers, pixels = self.split(rows.observation)
        later, later_pixels = self.split(rows.next_observation)
        pictures = namespace(pixels).stack([pixels, later_pixels], axis=-3).astype(np.uint8)
        return rows._replace(observation=numbers, next_observation=later, pictures=pictures)

    def _frames(self, stacked: Array) -> Array:
        return stacked.reshape((*stacked.shape[:-1], self.stack, stacked.shape[-1] // self.stack))


def _flat(frames: Array) -> Array:
    return frames.reshape((*frames.shape[:-2], frames.shape[-2] * frames.shape[-1]))
