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

    def as_read(self, stop: int) -> list[Recording]:
        """Return the episodes up to a step, with their readings for frames."""
        steps = self.between(0, stop)
        return [
            Recording(
                np.vstack([steps.reading[first:end], steps.next_reading[end - 1]]),
                steps.applied[first:end],
                steps.reward[first:end],
                bool(steps.terminated[end - 1]),
            )
            for first, end in pairwise([*np.flatnonzero(steps.position == 0).tolist(), stop])
        ]

    def recordings(self, interface: Interface, stop: int) -> list[Recording]:
        """Return the same for a model, whose frames have the observation and the hidden numbers."""
        hidden, found, first = np.array([step.hidden for step in self[:stop]]), [], 0
        hidden = np.where(np.isnan(hidden), np.ma.masked_invalid(hidden).mean(0).filled(0), hidden)
        for each in self.as_read(stop):
            own = hidden[[first, *range(first, first := first + len(each.rewards))]]
            seen = each.frames[:, : interface.fields_size]
            found.append(each._replace(frames=np.hstack([seen, own])))
        return found
