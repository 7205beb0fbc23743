"""Discrete choices as learners see them: a score for each option, of which the highest is taken."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trimtab.core.types import Array, namespace

FORBIDDEN = -1e20
"""The score of a forbidden option. Its chance is exactly 0, and unlike -inf it makes no NaN."""


@dataclass(frozen=True)
class Groups:
    """G choices, whose N options lie side by side."""

    counts: tuple[int, ...]

    @cached_property
    def size(self) -> int:
        return sum(self.counts)

    @cached_property
    def starts(self) -> np.ndarray:
        """[G] the place of each group's first option."""
        return np.cumsum((0, *self.counts), dtype=int)[:-1]

    @cached_property
    def group(self) -> np.ndarray:
        """[N] the group of each option."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @cached_property
    def rank(self) -> np.ndarray:
        """[N] each option's number in its group."""
        return np.arange(self.size) - self.starts[self.group]

    @cached_property
    def places(self) -> np.ndarray:
        """[G, most options] the places of each group's options, padded with its last one."""
        ranks = np.arange(max(self.counts, default=1))
        return self.starts[:, None] + np.minimum(ranks, np.array(self.counts, int)[:, None] - 1)

    def picks(self, scores: Array) -> Array:
        """[..., N] -> [..., G]"""
        return scores[..., self.places].argmax(-1)

    def one_hot(self, picks: Array) -> Array:
        """[..., G] -> [..., N]"""
        return (picks[..., self.group] == self.rank).astype(np.float32)

    def allowed(self, mask: Array) -> Array:
        """Return which options [..., N] a mask allows.

        A choice with none left, as at an episode's end, keeps them all, so values stay finite.
        """
        return mask >= mask[..., self.places].max(-1)[..., self.group]

    def is_unusable(self, mask: Array) -> Array:
        """Return whether [...] a mask [..., N] leaves a choice no option, or is not 0s and 1s."""
        return (mask[..., self.places].max(-1).min(-1) < 1) | (mask != (mask > 0)).any(-1)

    def masked(self, scores: Array, mask: Array) -> Array:
        """Return scores [..., N] with which no option can win that the mask, if any, forbids."""
        if mask is None:
            return scores
        return namespace(scores).where(self.allowed(mask), scores, np.float32(FORBIDDEN))

    def hardened(self, action: Array, mask: Array = None) -> Array:
        """Replace the N scores that end an action [..., A] by a 1 for each pick, and zeros."""
        border = action.shape[-1] - self.size
        hard = self.one_hot(self.picks(self.masked(action[..., border:], mask)))
        return namespace(action).concatenate([action[..., :border], hard], -1) if border else hard
