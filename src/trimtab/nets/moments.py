"""A running mean and variance that stay accurate in float32, and medians of a few samples."""

from typing import NamedTuple

import numpy as np

from trimtab.core.backend import jnp
from trimtab.core.types import Array


class Moments(NamedTuple):
    blocks: Array
    """The blocks merged so far. A count of samples would overflow 32 bits, or stall in a float."""
    origin: Array
    """The first sample. Measuring from it keeps the digits of a feature like 1800 ± 0.001."""
    offset: Array
    variance: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Moments":
        zeros = np.zeros(shape, np.float32)
        return cls(np.zeros((), np.uint32), zeros, zeros, zeros + 1)

    @property
    def mean(self) -> Array:
        return self.origin + self.offset

    def merge(self, samples: Array, valid: Array) -> "Moments":
        """Add a block of samples [T, E, ...], counting only those where `valid` [T, E] is true."""
        origin = jnp.where(self.blocks == 0, samples[0, 0], self.origin)
        share = (valid / jnp.maximum(valid.sum(), 1)).reshape(valid.shape + (1,) * origin.ndim)
        mean = (share * (samples - origin)).sum((0, 1))
        variance = (share * (samples - origin - mean) ** 2).sum((0, 1))

        blocks = self.blocks + valid.any()
        rate = valid.any() / jnp.maximum(blocks, 1)
        shift = mean - self.offset
        variance = (1 - rate) * (self.variance + rate * shift**2) + rate * variance
        return Moments(blocks, origin, self.offset + rate * shift, variance)


def evenly_picked(samples: Array, valid: Array, count: int) -> Array:
    """Pick `count` of the samples [N, ...], evenly spaced among those where `valid` [N] is true."""
    ranks = np.arange(count) * (valid.sum() - 1) // max(count - 1, 1)
    return samples[(jnp.cumsum(valid) > ranks[:, None]).argmax(1)]


def middle(samples: Array) -> Array:
    """Return the median along the first axis. It is always one of the samples."""
    return jnp.sort(samples, 0, stable=False)[len(samples) // 2]
