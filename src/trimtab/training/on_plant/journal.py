"""Every step that the plant has taken."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from trimtab.core.types import Array
from trimtab.spaces.interface import Interface
from trimtab.store.datasets.recordings import Recording


class Step(NamedTuple):
    """One step, or a batch of them."""

    reading: Array
    applied: Array
    reward: Array
    next_reading: Array
    terminated: Array
    position: Array
    hidden: Array
    """The numbers in `info` that have limits."""
    by_policy: Array
    """Whether a policy was in charge."""


class Journal(list[Step]):
    """A list that only grows, so another thread may read its first part at any time."""

    def between(self, start: int, stop: int) -> Step:
        return Step._make(map(np.array, zip(*self[start:stop], strict=True)))

    def running(self, position: int) -> list[Step]:
        """Return the steps so far of the episode that is at this position."""
        return self[len(self) - position :]

    def recordings(self, interface: Interface, stop: int) -> list[Recording]:
        """Return the episodes up to a step. Their frames end with the hidden numbers."""
        steps, size, found = self.between(0, stop), interface.fields_size, []
        known = np.ma.masked_invalid(steps.hidden)
        hidden = np.where(np.isnan(steps.hidden), known.mean(0).filled(0), steps.hidden)
        for first, end in pairwise([*np.flatnonzero(steps.position == 0).tolist(), stop]):
            seen = np.vstack([steps.reading[first:end], steps.next_reading[end - 1]])[:, :size]
            frames = np.hstack([seen, hidden[[first, *range(first, end)]]])
            rest = (
                steps.applied[first:end],
                steps.reward[first:end],
                bool(steps.terminated[end - 1]),
            )
            found.append(Recording(frames, *rest))
        return found
