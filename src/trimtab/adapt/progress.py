"""Judges by the rewards in replay how well a run is doing, and whether it still improves."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trimtab.core.types import Transition

FINE = 20
"""A termination is fined if it costs as much as this many usual rewards."""
FEWEST_EPISODES = 15
"""With fewer, rewards say more about where episodes began than about the policy."""
EARLY = 100
"""The steps that the usual discount looks ahead."""


class Level(NamedTuple):
    """What a stretch of training earned."""

    reward: float
    """The mean reward of a step."""
    early_reward: float
    """The same in the first `EARLY` steps of episodes."""
    length: float
    """The mean steps of an episode."""

    @classmethod
    def of(cls, rows: Transition, longest: int) -> "Level":
        """Estimate from rows [T, E], which need not hold one whole episode."""
        early = rows.reward[rows.position < EARLY]
        length = min(longest, rows.reward.size / max(rows.terminated.sum(), 1e-9))
        means = (x.mean(dtype=float) for x in (rows.reward, early if early.size else rows.reward))
        return cls(*map(float, (*means, length)))

    @property
    def total(self) -> float:
        return self.reward * self.length


@dataclass(frozen=True)
class Progress:
    rows: Transition
    """[T, E] the rewards, flags and positions of the learner's life, oldest first."""
    first: Level
    """That of the run's warm-up."""
    longest: int
    """The steps of the longest episode."""

    @cached_property
    def latest(self) -> Level:
        return self._third(2)

    @property
    def has_few_episodes(self) -> bool:
        return bool(np.count_nonzero(self.rows.position == 0) < FEWEST_EPISODES)

    @property
    def has_stalled(self) -> bool:
        """Whether the last third of the rows gained little, beside what was or is to be gained."""
        if self.has_few_episodes:
            return False
        total = self.latest.total
        room = (self._best_reward - self.latest.reward) * self.latest.length
        rewards = self.rows.reward[-len(self.rows.reward) // 3 :]
        luck = self.latest.length * rewards.std() / np.sqrt(rewards.size)
        little = max(0.1 * (total - self.first.total), 0.02 * room, luck)
        return bool(total - self._third(1).total <= little)

    @property
    def attainment(self) -> float:
        """How far the run has come from the warm-up (0) to the best that it has seen (1).

        The best is the reward that a tenth of the steps reach. Where lengths differ, it is also an
        episode of such steps, as long or as short as any has been.
        """
        ended = self.rows.position[self.rows.terminated] + 1
        shortest = int(ended.min(initial=self.longest))
        best = max(self._best_reward * length for length in (shortest, self.longest))
        by_step = self.latest.reward - self.first.reward, self._best_reward - self.first.reward
        by_episode = self.latest.total - self.first.total, best - self.first.total
        return max(gain / room if room > 0 else 0.0 for gain, room in (by_step, by_episode))

    @property
    def is_greedy(self) -> bool:
        """Whether the policy has gained far more at the start of episodes than over the whole."""
        early = self.latest.early_reward - self.first.early_reward
        return early > 2 * max(self.latest.reward - self.first.reward, 0)

    @property
    def feared(self) -> float | None:
        """The usual fine for a termination, if the policy avoids it and earns less than that."""
        last = self.rows.reward[self.rows.terminated & (self.rows.position < self.longest - 1)]
        fines = last[last < -FINE * abs(self.rows.reward[~self.rows.terminated]).mean()]
        if not fines.size or self.latest.length < self.longest / 2:
            return None
        fine = -float(np.median(fines))
        return fine if self.latest.total < fine else None

    @cached_property
    def _best_reward(self) -> float:
        return float(np.quantile(self.rows.reward, 0.9))

    def _third(self, index: int) -> Level:
        start, stop = (len(self.rows.reward) * n // 3 for n in (index, index + 1))
        return Level.of(Transition._make(x[start:stop] for x in self.rows), self.longest)
