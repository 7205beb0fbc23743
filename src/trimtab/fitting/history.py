"""Logged episodes as one table of rows, in the units and the layout of a `PlantModel`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trimtab.core.types import Array
from trimtab.envs.plants.model import windows
from trimtab.spaces.actions import Bounds
from trimtab.store.datasets.recordings import Recording

MOST_STEPS, FOLDS = 100_000, 3
HELD_OUT = 1
"""The fold that a model does not see, if it is to be judged."""


def unbroken(at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first number and the length of each run of consecutive numbers."""
    begins = np.flatnonzero(np.diff(at, prepend=-2) > 1)
    return at[begins], np.diff(begins, append=len(at))


@dataclass(frozen=True)
class History:
    """N rows of C columns. An episode's final signals have a row too, which is no step."""

    rows: np.ndarray
    mean: np.ndarray
    scale: np.ndarray
    position: np.ndarray
    """[N] each row's place in its episode."""
    rewards: np.ndarray
    terminated: np.ndarray
    signals: int
    switches: np.ndarray
    """[A] the actions that were logged near both of their bounds, and nowhere between."""

    @classmethod
    def of(cls, recordings: Sequence[Recording], bounds: Bounds) -> "History":
        """Take the latest steps of episodes whose frames have no features."""
        parts, left, signals = [], MOST_STEPS, recordings[0].frames.shape[1]
        for each in reversed(recordings):
            if left > 0 and (steps := len(each.rewards)):
                each, left = each.part(max(steps - left, 0), steps), left - steps
                actions = np.vstack([each.actions, each.actions[-1]]).astype(float)
                position = np.arange(len(actions), dtype=np.int32)
                ends = (position == position[-2]) & each.terminated
                rows = np.hstack([each.frames, actions])
                parts.append((rows, position, np.append(each.rewards, 0.0), ends))
        rows, position, rewards, ends = (
            np.concatenate(column) for column in zip(*parts[::-1], strict=True)
        )
        units, (*_, center, radius) = rows[:, signals:], bounds.arrays
        switches = (abs(units) > 0.7).all(0) & (np.ptp(units, 0) > 1)
        rows[:, signals:] = center + radius * np.where(switches, np.sign(units), units)
        mean, scale = rows.mean(0), np.where(np.ptp(rows, 0) > 0, rows.std(0), 1)
        return cls((rows - mean) / scale, mean, scale, position, rewards, ends, signals, switches)

    @cached_property
    def steps(self) -> np.ndarray:
        """The rows that another follows."""
        return np.flatnonzero(self.position[1:] > 0)

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.position[np.append(self.position[1:] == 0, True)]

    @cached_property
    def stretch(self) -> np.ndarray:
        """[N] the stretch of each row. Neighboring rows are alike, so data is split by these."""
        size = np.clip(len(self.rows) // 24, 10, 2_000)
        return np.arange(len(self.rows)) // size

    @property
    def fold(self) -> np.ndarray:
        """[N] the third of the stretches that each row is in."""
        return self.stretch % FOLDS

    @cached_property
    def held_out(self) -> tuple[np.ndarray, np.ndarray]:
        """The first row and the length of each unbroken run of held-out steps."""
        return unbroken(self.steps[self.fold[self.steps] == HELD_OUT])

    def windows(self, at: Array, lags: int) -> Array:
        return windows(self.rows, self.position, at, lags)

    def after(self, at: Array) -> Array:
        """Return the signals [..., S] that followed these steps."""
        return self.rows[at + 1, : self.signals]

    def changes(self, at: Array) -> Array:
        return self.after(at) - self.rows[at, : self.signals]
