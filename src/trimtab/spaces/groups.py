"""Discrete choices as learners see them: a score for each option, of which the highest is taken."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trimtab.core.types import Array, namespace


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
        """[N] that of each option."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @cached_property
    def rank(self) -> np.ndarray:
        """[N] each option's number in its group."""
        return np.arange(self.size) - self.starts[self.group]

    @cached_property
    def places(self) -> np.ndarray:
        """[G, most options] a shorter group repeats its last, which cannot then come first."""
        ranks = np.arange(max(self.counts, default=1))
        return self.starts[:, None] + np.minimum(ranks, np.array(self.counts, int)[:, None] - 1)

    def picks(self, scores: Array) -> Array:
        """[..., N] -> [..., G]"""
        return scores[..., self.places].argmax(-1)

    def one_hot(self, picks: Array) -> Array:
        """[..., G] -> [..., N]"""
        return (picks[..., self.group] == self.rank).astype(np.float32)

    def hardened(self, action: Array) -> Array:
        """[..., A] with ones and zeros in place of the N scores that it ends on."""
        border = action.shape[-1] - self.size
        hard = self.one_hot(self.picks(action[..., border:]))
        return namespace(action).concatenate([action[..., :border], hard], -1) if border else hard
