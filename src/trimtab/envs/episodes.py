"""The running totals of E episodes, shared by the host loop and the device loop."""

from itertools import compress
from typing import NamedTuple

import numpy as np

from trimtab.core.types import Array, namespace
from trimtab.envs.simulators.base import Description, Outcome

RETURN, LENGTH, SECONDS, SUCCESS = range(4)
"""Columns of a table of finished episodes."""


FIRST_ENDINGS = 20
"""How many episode endings it takes to tell a fault in how episodes end from chance."""


class Ending(NamedTuple):
    length: int
    terminated: bool
    truncated: bool


def episode_columns(description: Description) -> list[str]:
    means = [f"info.{key}" for key in description.info_keys]
    finals = [f"{name}.final" for name in means]
    totals = ["return", "length", "episode_seconds"]
    return [*totals, "success_rate", *finals, *description.team_keys, *means]


def absent_info(table: np.ndarray, description: Description) -> list[str]:
    """Return the `info` keys to be logged that none of the table's episodes reported."""
    means = table[:, table.shape[1] - len(description.info_keys) :]
    return list(compress(description.info_keys, np.isnan(means).all(0)))


class Totals(NamedTuple):
    reward: Array
    info: Array
    """[E, K] sums of the numbers chosen from `info`."""
    info_steps: Array
    """[E, K] how many steps reported each of those numbers."""

    @classmethod
    def zeros(cls, count: int, description: Description, dtype: type) -> "Totals":
        shape = (count, len(description.info_keys))
        return cls(np.zeros(count, dtype), np.zeros(shape, dtype), np.zeros(shape, dtype))

    def after(self, outcome: Outcome) -> "Totals":
        reward = self.reward + outcome.reward
        if not self.info.size:
            return Totals(reward, self.info, self.info_steps)
        xp, numbers = namespace(reward), outcome.info[:, 1 : 1 + self.info.shape[1]]
        present = ~xp.isnan(numbers)
        return Totals(reward, self.info + xp.where(present, numbers, 0), self.info_steps + present)

    def table(self, outcome: Outcome, length: Array, seconds: Array) -> Array:
        """Return a table [E, columns] as if all episodes ended here. NaN marks unknown values."""
        xp = namespace(self.reward)
        means = self.info / xp.where(self.info_steps > 0, self.info_steps, np.nan)
        totals = xp.stack([self.reward, length, seconds], axis=1)
        return xp.concatenate([totals, outcome.info, means], axis=1)

    def without(self, ended: Array) -> "Totals":
        xp = namespace(self.reward)
        info, steps = (xp.where(ended[:, None], 0, sums) for sums in (self.info, self.info_steps))
        return Totals(xp.where(ended, 0, self.reward), info, steps)
