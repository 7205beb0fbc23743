"""The level and size of recent rewards, and the range within which a reward is believed.

A learner gets (r − c·(1 − d))/s, where d is the step's discount, or 0 at a termination. Its values
are then (Q − c)/s, so no best action changes. c makes the mean 0, and s the mean size 1.

No formula here has a constant in the rewards' units, so a power of two changes no bit of a result.
"""

from typing import NamedTuple

import numpy as np

from trimtab.core.backend import jnp
from trimtab.core.types import Array
from trimtab.nets.moments import evenly_picked, middle

FORGETTING = 6
"""Means span about the last sixth of the run, as a good policy's costs may be tiny."""
ORDINARY = 20
"""A reward within this many typical sizes of the level is believed at once."""
SIGHTINGS = 3
"""A larger one is believed once this many blocks have had its like."""
OUTWEIGHING = np.array([10, 30], np.float32)
"""None counts for more than this many horizons of ordinary rewards: in a step, and at an end."""
LARGEST = 100
"""The scale is raised until no reward that a learner gets is larger."""

_SIGNS = np.array([[-1], [1]], np.float32)
_UNSEEN = np.finfo(np.float32).min


class RewardStatistics(NamedTuple):
    """An axis of 2 kinds is for steps that go on and for terminations; of 2 sides, low and high."""

    blocks: Array
    median: Array
    """Of the last block."""
    level: Array
    """The mean of such medians."""
    typical: Array
    """The distance from the level of rewards other than the median, such as sparse ones."""
    differing: Array
    """The share of those rewards."""
    ending: Array
    """The share of steps that terminate."""
    mean: Array
    spread: Array
    records: Array
    """[SIGHTINGS, sides, kinds] the extremes of as many blocks, with the low ones negated."""
    bounds: Array
    """[sides, kinds] what rewards are clipped to."""
    offsets: Array
    """[kinds] c·(1 − d)"""
    scale: Array

    @classmethod
    def empty(cls) -> "RewardStatistics":
        zero, bounds = np.zeros((), np.float32), np.full((2, 2), _UNSEEN) * -_SIGNS
        records, offsets = np.full((SIGHTINGS, 2, 2), _UNSEEN), np.zeros(2, np.float32)
        return cls._make([np.zeros((), np.uint32), *[zero] * 7, records, bounds, offsets, zero + 1])

    def standardized(self, reward: Array, terminated: Array) -> Array:
        """For one agent, or for each of N along the last axis, with statistics [N, ...]."""

        def by_kind(pair: Array) -> Array:
            return jnp.where(terminated, pair[..., 1], pair[..., 0])

        reward = jnp.clip(reward, by_kind(self.bounds[..., 0, :]), by_kind(self.bounds[..., 1, :]))
        return (reward - by_kind(self.offsets)) / self.scale

    def clipped(self) -> tuple[np.ndarray, np.ndarray]:
        """The most extreme rewards [..., sides, kinds] so far, and what they now count as."""
        records, bounds = np.array(self.records)[..., 0, :, :], np.array(self.bounds)
        allowed = np.clip(_SIGNS * records, bounds[..., :1, :], bounds[..., 1:, :])
        return np.where(records > _UNSEEN, _SIGNS * records, allowed), allowed

    def merge(
        self, reward: Array, terminated: Array, valid: Array, discount: float
    ) -> "RewardStatistics":
        """Takes in a block's rewards [N], of which the `valid` count."""
        share = valid / jnp.maximum(valid.sum(), 1)
        rate = valid.any() * FORGETTING / (self.blocks + np.float32(FORGETTING))

        def moved(mean: Array, samples: Array) -> Array:
            return mean + rate * (share * (samples - mean)).sum()

        # Medians stand in at the start, when an outlier could not yet be told from the rest.
        picked = evenly_picked(reward, valid, min(len(reward), 7))
        median, is_first = middle(picked), self.blocks == 0
        level, mean = (jnp.where(is_first, median, old) for old in (self.level, self.mean))
        typical = jnp.where(is_first, middle(abs(picked - median)), self.typical)
        ordinary = jnp.where(typical > 0, ORDINARY * typical, np.inf)

        differs = reward != jnp.where(is_first, median, self.median)
        differing = moved(self.differing, differs)
        gain = rate * share * differs / jnp.where(differing > 0, differing, 1)
        typical += (gain * (jnp.minimum(abs(reward - level), ordinary) - typical)).sum()
        level += rate * jnp.clip(median - level, -ordinary, ordinary)
        ending = moved(self.ending, terminated)

        kinds = jnp.stack([valid & ~terminated, valid & terminated])
        records = _with_records(self.records, reward, kinds, level, rate)
        bounds = _bounds(records, level, typical, ending, discount)
        kind = terminated.astype(np.int32)
        reward = jnp.clip(reward, bounds[0, kind], bounds[1, kind])

        mean = moved(mean, reward)
        lost = jnp.stack([1 - discount, 1.0])  # 1 − d
        expected = lost[0] + discount * ending
        offsets = mean * jnp.where(expected > 0, lost / expected, 0)
        spread = moved(self.spread, abs(reward - offsets[kind]))
        extremes = jnp.clip(_SIGNS * records[0], *bounds)
        largest = jnp.where(records[0] > _UNSEEN, abs(extremes - offsets), 0).max()
        scale = jnp.maximum(spread, largest / LARGEST)
        return RewardStatistics(
            self.blocks + valid.any(), median, level, typical, differing, ending, mean, spread,
            records, bounds, offsets, jnp.where(scale > 0, scale, 1),
        )  # fmt: skip


def _with_records(records: Array, reward: Array, kinds: Array, level: Array, rate: Array) -> Array:
    offered = jnp.where(kinds, (_SIGNS * reward)[:, None], _UNSEEN).max(-1)
    # Costs that the policy has left behind need new sightings. A prize is never forgotten.
    fading = (np.arange(SIGHTINGS) > 0)[:, None, None] & (_SIGNS < 0) & (records > -level)
    records = jnp.where(fading, records - rate * (records + level), records)
    above = jnp.concatenate([jnp.full((1, 2, 2), np.inf), records[:-1]])
    return jnp.maximum(records, jnp.minimum(above, offered))


def _bounds(records: Array, level: Array, typical: Array, ending: Array, discount: float) -> Array:
    horizon = 1 / np.clip(1 - discount, 1e-4, 1e-2)
    # An end gives up all later rewards, their level included, so it may be that much larger.
    sizes = jnp.stack([typical, typical + abs(level)])
    at_once = ORDINARY * sizes / jnp.stack([1, jnp.maximum(ending, 1 / horizon)])
    believed = jnp.minimum(records[-1] - _SIGNS * level, OUTWEIGHING * horizon * sizes)
    reach = jnp.where(typical > 0, jnp.maximum(at_once, believed), np.inf)
    return jnp.clip(level + _SIGNS * reach, _UNSEEN, -_UNSEEN)
