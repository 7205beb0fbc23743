"""The running mean and scale of each observation feature, with outliers left out.

Readings are summed in bins by their distance from a typical reading, each bin 4 times as wide as
the last. A few readings beyond an empty bin are outliers, whether they came early or late.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.types import Array
from trimtab.nets.kernels.calls import take
from trimtab.nets.moments import evenly_picked, middle
from trimtab.spaces.observations import LARGEST

BINS = 64
EDGES = (4.0 ** np.arange(-22, BINS - 22)).astype(np.float32)
"""Bin k holds distances from EDGES[k] up. Bin 0 holds all below EDGES[1], which count as zero."""
RECENT = 7
OUTLIER_SHARE, PLACEHOLDER_SHARE = 0.02, 0.3
"""The largest share of readings that may be outliers: in general, and if all equal, say, 9999."""
SMALLEST_DEVIATION = 1e-12
"""A feature that varies less than this is taken to be a simulator's rounding error."""
SAMPLED, MOST_SAMPLED = 1024, 256
"""The rows of the sample, and the most features for which one is kept."""


class ObservationStatistics(NamedTuple):
    blocks: Array
    """The blocks merged so far. A count of samples would overflow 32 bits, or stall in a float."""
    origin: Array
    """A typical reading. Measuring from it keeps the digits of a feature like 1800 ± 0.001."""
    recent: Array
    """[RECENT, D] some of the latest readings."""
    sums: Array
    """[3, BINS, D] means of 1, d and d² over all readings, where d = distance / the bin's edge."""
    extremes: Array
    """[2, D] the lowest reading, and the highest."""
    sample: Array
    """[SAMPLED or 0, D] readings from all of training. A row that is unknown is all LARGEST."""
    mean: Array
    scale: Array
    """1 / deviation, or 0 for a feature that never varied, since nothing was learned about it."""
    outlier: Array
    """The mean of the readings that were left out, where `outlier_share` is above 0."""
    outlier_share: Array

    @classmethod
    def empty(cls, size: int) -> "ObservationStatistics":
        zeros = np.zeros(size, np.float32)
        recent, sums, ends = (np.zeros((*n, size), np.float32) for n in ([RECENT], [3, BINS], [2]))
        blocks = np.zeros((), np.uint32)
        sample = np.full((SAMPLED * (size <= MOST_SAMPLED), size), LARGEST, np.float32)
        return cls(blocks, zeros, recent, sums, ends, sample, zeros, zeros + 1, zeros, zeros)

    @classmethod
    def of_moments(
        cls, blocks: int, mean: np.ndarray, variance: np.ndarray
    ) -> "ObservationStatistics":
        """Build the statistics of `blocks` blocks with this mean and variance, and no outliers."""
        empty, deviation = cls.empty(len(mean)), np.sqrt(variance)
        if not blocks:
            return empty
        bins = np.maximum(np.searchsorted(EDGES, deviation, "right") - 1, 0)
        features = np.arange(len(mean))
        empty.sums[0, bins, features] = 1
        empty.sums[2, bins, features] = (deviation / EDGES[bins]) ** 2
        return empty._replace(
            blocks=np.array(blocks, np.uint32),
            origin=mean,
            recent=np.tile(mean, (RECENT, 1)),
            extremes=np.stack([mean - 3 * deviation, mean + 3 * deviation]),
            mean=mean,
            scale=(deviation > 0) / np.maximum(deviation, SMALLEST_DEVIATION),
        )

    def merge(self, samples: Array, valid: Array) -> "ObservationStatistics":
        """Add a block of samples [T, E, D], counting only those where `valid` [T, E] is true."""
        picks = min(len(samples), RECENT)
        samples, valid = samples.reshape((valid.size, -1)), valid.ravel()
        picked = evenly_picked(samples, valid, picks)
        earlier = jnp.where(self.blocks == 0, picked[0], self.recent[picks:])
        recent = jnp.where(valid.any(), jnp.concatenate([earlier, picked]), self.recent)
        afresh = (self.blocks == 0) | self._began_on_placeholder(recent)
        origin, sums = jnp.where(afresh, middle(recent), self.origin), self.sums * ~afresh
        blocks = self.blocks + valid.any()
        sums += valid.any() / jnp.maximum(blocks, 1) * (_binned(samples - origin, valid) - sums)
        wild = _outlying(sums)
        _, offset, deviation = _pooled(sums, ~wild)
        share, far, _ = _pooled(sums, wild)
        scale = (deviation > 0) / jnp.maximum(deviation, SMALLEST_DEVIATION)
        mean = jnp.where(blocks > 0, origin + offset, self.mean)
        scale = jnp.where(blocks > 0, scale, self.scale)
        earlier = jnp.where(self.blocks == 0, picked[0], self.extremes)
        known = jnp.concatenate([earlier, jnp.where(valid[:, None], samples, earlier[0])])
        kept = blocks, origin, recent, sums, jnp.stack([known.min(0), known.max(0)])
        sample = _refreshed(
            jnp.where(self.blocks == 0, picked[0], self.sample), samples, valid, blocks
        )
        return ObservationStatistics(*kept, sample, mean, scale, origin + far, share)

    def _began_on_placeholder(self, recent: Array) -> Array:
        """Return [D] whether the origin has turned out to be a placeholder, such as 9999."""
        share, offset, deviation = _pooled(self.sums, np.arange(BINS)[:, None] > 0)
        is_rare = self.sums[0, 0] < PLACEHOLDER_SHARE * (self.sums[0, 0] + share)
        others = jnp.where(recent == self.origin, middle(recent), recent)
        spread, away = jnp.ptp(others, 0), abs(others[0] - self.origin)
        return is_rare & (16 * deviation < abs(offset)) & (spread > 0) & (16 * spread < away)


def _refreshed(sample: Array, rows: Array, valid: Array, blocks: Array) -> Array:
    """Give each row of a reservoir one chance in `blocks` to be replaced by one of the block's."""
    # A hash, since random numbers would take longer to compile than all the rest.
    mixed = (np.arange(len(sample), dtype=np.uint32) + blocks * len(sample)) * np.uint32(2654435761)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(2246822519)
    mixed ^= mixed >> 13
    picks = mixed // jnp.maximum(blocks, 1) % len(rows)
    is_replaced = (mixed % jnp.maximum(blocks, 1) == 0) & valid[picks]
    return jnp.where(is_replaced[:, None], rows[picks], sample)


def _binned(distances: Array, valid: Array) -> Array:
    """Sum one block's distances [N, D], where `valid` [N], into bins [3, BINS, D]."""
    distances = jnp.clip(distances, -2 * EDGES[-1], 2 * EDGES[-1])
    exponents = jnp.frexp(jnp.maximum(abs(distances), EDGES[0]))[1]
    bins = (exponents - np.frexp(EDGES[0])[1]) // 2
    d = distances / jnp.asarray(EDGES)[bins]
    terms = (valid / jnp.maximum(valid.sum(), 1))[:, None] * jnp.stack([d * 0 + 1, d, d * d])
    if take(terms):  # On a CPU only: a GPU runs a deterministic scatter serially.
        size = distances.shape[1]
        return jnp.zeros((3, BINS, size)).at[:, bins, np.arange(size)].add(terms)
    # Take all three sums in one reduction, so that XLA builds no array [N, BINS, D].
    is_in = bins[:, None] == np.arange(BINS)[:, None]
    spread = [jnp.where(is_in, term[:, None], 0) for term in terms]
    return jnp.stack(jax.lax.reduce(spread, [0.0] * 3, partial(jax.tree.map, jnp.add), [0]))


def _outlying(sums: Array) -> Array:
    """Return [BINS, D] which bins hold outliers."""
    number = np.arange(BINS)[:, None]
    # Readings equal to the typical one say nothing of the feature's size.
    varied = sums[0] * (number > 0)
    beyond = jnp.dot(np.tri(BINS, dtype=np.float32).T, varied, precision="highest")

    def past_gap(share: float) -> Array:
        gaps = (varied == 0) & (beyond < share * beyond[0])
        return number > jnp.where(gaps, number, BINS).min(0)

    common = past_gap(PLACEHOLDER_SHARE)
    _, level, deviation = _pooled(sums, common)
    return jnp.where(deviation < 0.01 * abs(level), common, past_gap(OUTLIER_SHARE))


def _pooled(sums: Array, chosen: Array) -> tuple[Array, Array, Array]:
    """Return the share, mean and deviation [D] of the readings in the chosen bins."""
    edges = EDGES[:, None] * (chosen & (sums[0] > 0))
    unit = jnp.maximum(edges.max(0), EDGES[0])  # In any other unit, squares could overflow.
    share = (sums[0] * chosen).sum(0)
    weight = jnp.where(share > 0, share, 1)
    mean, square = ((sums[n] * (edges / unit) ** n).sum(0) / weight for n in (1, 2))
    return share, unit * mean, unit * jnp.sqrt(jnp.maximum(square - mean**2, 0))
