"""The level and size of recent rewards, and the range outside which a reward is an outlier.

A learner gets (r − c·(1 − d))/s, where d is the step's discount, or 0 at a termination. Its values
are then (Q − c)/s, so no best action changes. c makes the mean 0, and s the mean size 1.

No formula here has a constant in the rewards' units, so a power of two changes no bit of a result.
"""

from typing import NamedTuple

import numpy as np

from trimtab.core.backend import jnp
from trimtab.core.types import Array, namespace
from trimtab.nets.moments import evenly_picked, middle

FORGETTING = 6
"""Running means span about the last sixth of the run, since a good policy's costs may be tiny."""
ORDINARY = 20
"""A reward within this many typical distances of the level is never clipped."""
SIGHTINGS = 3
"""A reward beyond that range is accepted once this many blocks have held one as extreme."""
LINGERING = 8
"""A large cost is accepted only up to this multiple of the worst recent cost, which fades."""
KNEE = 5
"""Mid-episode rewards and crash penalties worth more than this many horizons of ordinary rewards
are compressed to at most twice that. They still outweigh the others, but do not drown them."""
LARGEST = 100
"""The scale is raised until no standardized reward is larger than this."""

_SIGNS = np.array([[-1], [1]], np.float32)
_UNSEEN = np.finfo(np.float32).min


class RewardStatistics(NamedTuple):
    """Running statistics of rewards. In the shapes, the 3 kinds of step are continuing, truncated
    and terminated, and the 2 sides are low and high."""

    blocks: Array
    median: Array
    """The median reward of the last block."""
    level: Array
    """The running mean of the blocks' medians."""
    typical: Array
    """The mean distance from the level, over rewards other than the median (sparse ones, say)."""
    differing: Array
    """The share of rewards that differ from the median."""
    ending: Array
    """The share of steps that terminate."""
    mean: Array
    spread: Array
    records: Array
    """[SIGHTINGS, sides, kinds] the most extreme rewards, one per block. Low ones are negated."""
    worst: Array
    """[kinds] how far below the level recent rewards have gone. The record fades over time."""
    bounds: Array
    """[sides, kinds] what rewards are clipped to."""
    knees: Array
    slopes: Array
    """[sides, kinds] the factor that compresses the part of a reward beyond its knee."""
    offsets: Array
    """[kinds] c·(1 − d)"""
    scale: Array

    @classmethod
    def empty(cls) -> "RewardStatistics":
        zero, bounds = np.zeros((), np.float32), np.full((2, 3), _UNSEEN) * -_SIGNS
        unseen, three = np.full((SIGHTINGS, 2, 3), _UNSEEN), np.zeros(3, np.float32)
        limits = unseen, three, bounds, bounds, np.ones((2, 3), np.float32)
        return cls._make([np.zeros((), np.uint32), *[zero] * 7, *limits, three.copy(), zero + 1])

    @property
    def has_terminated(self) -> Array:
        return (self.records[..., 0, 0, 2] > _UNSEEN).any()

    def standardized(self, reward: Array, terminated: Array, truncated: Array) -> Array:
        """Limit, center and scale rewards. For N agents [..., N], the statistics are [N, ...]."""
        offset = _by_kind(self.offsets, terminated, truncated)
        return (self.limited(reward, terminated, truncated) - offset) / self.scale

    def limited(self, reward: Array, terminated: Array, truncated: Array) -> Array:
        """Clip rewards to the bounds and compress them beyond the knees, in their own units."""
        xp = namespace(reward)
        bounds, knees, slopes = (
            [_by_kind(each[..., side, :], terminated, truncated) for side in (0, 1)]
            for each in (self.bounds, self.knees, self.slopes)
        )
        reward = xp.clip(reward, *bounds)
        within = xp.clip(reward, *knees)
        return within + xp.where(reward < within, *slopes) * (reward - within)

    def extremes(self) -> tuple[Array, Array, Array]:
        """Return one agent's most extreme rewards so far, their limited values, and whether any
        such reward has been seen. Each is [sides, kinds]."""
        exist, kind = self.records[0] > _UNSEEN, np.arange(3)
        seen = namespace(exist).where(exist, _SIGNS * self.records[0], self.level)
        return seen, self.limited(seen, kind == 2, kind == 1), exist

    def merge(
        self, reward: Array, terminated: Array, truncated: Array, valid: Array, discount: float
    ) -> "RewardStatistics":
        """Add a block's rewards [N], counting only those where `valid` is true."""
        share = valid / jnp.maximum(valid.sum(), 1)
        rate = valid.any() * FORGETTING / (self.blocks + np.float32(FORGETTING))

        def moved(mean: Array, samples: Array) -> Array:
            return mean + rate * (share * (samples - mean)).sum()

        # The first block uses medians, since an outlier cannot yet be told from other rewards.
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

        kind = _by_kind(jnp.arange(3), terminated, truncated)
        kinds = valid & (kind == np.arange(3)[:, None])
        offered = jnp.where(kinds, (_SIGNS * reward)[:, None], _UNSEEN).max(-1)
        above = jnp.concatenate([jnp.full((1, 2, 3), np.inf), self.records[:-1]])
        records = jnp.maximum(self.records, jnp.minimum(above, offered))
        worst = jnp.maximum((1 - rate) * self.worst, offered[0] + level)
        new = self._replace(
            blocks=self.blocks + valid.any(), median=median, level=level, typical=typical,
            differing=differing, ending=ending, records=records, worst=worst,
        )._with_limits(discount)  # fmt: skip
        reward = new.limited(reward, terminated, truncated)

        mean = moved(mean, reward)
        lost = np.array([1 - discount, 1 - discount, 1], np.float32)  # 1 − d
        expected = lost[0] + discount * ending
        offsets = mean * jnp.where(expected > 0, lost / expected, 0)
        spread = moved(self.spread, abs(reward - offsets[kind]))
        _, extremes, exist = new.extremes()
        scale = jnp.maximum(spread, jnp.where(exist, abs(extremes - offsets), 0).max() / LARGEST)
        scale = jnp.where(scale > 0, scale, 1)
        return new._replace(mean=mean, spread=spread, offsets=offsets, scale=scale)

    def _with_limits(self, discount: float) -> "RewardStatistics":
        horizon, level = 1 / np.clip(1 - discount, 1e-4, 1e-2), self.level
        typical = jnp.where(self.typical > 0, self.typical, np.inf)  # 0 until a reward varies.
        # A terminal reward stands for all later rewards, level included, so it may be that large.
        at_an_end = (typical + abs(level)) / jnp.maximum(self.ending, 1 / horizon)
        at_once = ORDINARY * jnp.stack([typical, typical, at_an_end])
        # Large costs that the policy no longer incurs are clipped again. Large gains never are.
        believed = (self.records[-1] - _SIGNS * level).at[0].min(LINGERING * self.worst)
        reach = jnp.maximum(at_once, believed)
        # A termination is a crash if episodes can also time out. Its knee lies past all other ends.
        farthest = jnp.maximum(reach[:, 1].max(), reach[1, 2])
        crash = jnp.maximum(KNEE * horizon * (typical + abs(level)), farthest)
        crash = jnp.where(self.records[0, 0, 1] > _UNSEEN, crash, np.inf)
        knee = jnp.full((2, 3), np.inf).at[:, 0].set(KNEE * horizon * typical).at[0, 2].set(crash)
        bounds, knees = (jnp.clip(level + _SIGNS * far, _UNSEEN, -_UNSEEN) for far in (reach, knee))
        slopes = jnp.where(reach > 2 * knee, knee / (reach - knee), 1)
        return self._replace(bounds=bounds, knees=knees, slopes=slopes)


def _by_kind(values: Array, terminated: Array, truncated: Array) -> Array:
    xp = namespace(values)
    return xp.where(terminated, values[..., 2], xp.where(truncated, values[..., 1], values[..., 0]))
