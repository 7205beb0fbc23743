"""Ranks policies by their evaluations, for a run's best policy, for sweeps and for reports."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cmp_to_key
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from trimtab.monitor.evaluation import Evaluation

T = TypeVar("T")
FINE, BONUS = 10.0, 2.0
"""A last reward this many times the earlier ones is a fine (if they are costs) or a bonus."""
EXPLAINED = 0.9
"""A gain is put down to ending early if that explains at least this share of it."""


class Standing(NamedTuple):
    """The figures by which an evaluation is ranked, few enough to store with a policy or run."""

    score: float
    breach_rate: float = 0.0
    failure_rate: float = 0.0
    """The share of episodes in which the simulator failed."""
    length: float = 0.0
    early_share: float = 0.0
    """The share of episodes that terminated with no success. The fields below describe those."""
    early_length: float = 0.0
    step_reward: float = 0.0
    """The mean reward of a step before the last."""
    last_reward: float = 0.0
    ends_badly: bool = False
    """Whether the rewards or the success flag mark those endings as unwanted."""

    @classmethod
    def of(cls, played: Evaluation) -> "Standing":
        whole = played.score, played.breach_rate or 0.0, fmean(played.failures)
        ended = [n for n, over in enumerate(played.terminated) if over and not played.successes[n]]
        if not ended:
            return cls(*whole, fmean(played.lengths))
        total, length, last = (
            fmean(column[n] for n in ended)
            for column in (played.returns, played.lengths, played.last_rewards)
        )
        usual = (total - last) / (length - 1) if length > 1 else 0
        # Reaching a goal also ends an episode early, so a small last cost does not count as bad.
        is_bad = last < (BONUS if usual > 0 else FINE) * usual
        is_bad = is_bad or all(played.successes[n] is False for n in ended)
        early = len(ended) / len(played.returns), length, usual if length > 1 else last, last
        return cls(*whole, fmean(played.lengths), *early, is_bad)

    @classmethod
    def read(cls, stored: Mapping[str, Any], score: float, breach_rate: float) -> "Standing":
        """Read the standing in a run's record or policy's `about`, or else use the figures."""
        return cls(**stored["standing"]) if stored.get("standing") else cls(score, breach_rate)

    @classmethod
    def mean(cls, seeds: Sequence["Standing"]) -> "Standing":
        whole = [fmean(column) for column in list(zip(*seeds, strict=True))[:4]]
        if not (bad := [seed for seed in seeds if seed.ends_badly]):
            return cls._make([*whole, *cls(0)[4:]])
        shares, *columns, _ = list(zip(*bad, strict=True))[4:]
        early = [fmean(column, shares) for column in columns]
        return cls._make([*whole, sum(shares) / len(seeds), *early, True])

    @property
    def faults(self) -> float:
        return self.breach_rate + self.failure_rate

    @property
    def flaws(self) -> str:
        """The breaches and failures, as words that follow "The policy". Empty if none."""
        said = [f"breached a limit in {self.breach_rate:.2%} of steps"] * bool(self.breach_rate)
        failed = f"met a simulator failure in {self.failure_rate:.0%} of episodes"
        return " and ".join(said + [failed] * bool(self.failure_rate))

    def doubted(self) -> "Standing":
        """Return a copy that counts early endings as bad, even if the task does not say so."""
        return self._replace(ends_badly=self.early_share > 0)

    def doubted_beside(self, baseline: "Standing") -> "Standing":
        """Count early endings as bad if the baseline has fewer than half as many."""
        return self.doubted() if 2 * baseline.early_share < self.early_share else self

    def outranks(self, other: "Standing") -> bool:
        """Return whether this standing is better: by fewer faults, and then by a higher score.

        An advantage of either kind does not count if it comes only from ending early.
        """
        if self.faults != other.faults:
            cleaner, rival = (self, other) if self.faults < other.faults else (other, self)
            if not (cleaner.ends_badly and 2 * cleaner.length < rival.length):
                return cleaner is self
        if self.escapes(other) or other.escapes(self):
            return other.escapes(self)
        return self.score > other.score

    def escapes(self, other: "Standing") -> bool:
        """Return whether this beats `other` only by ending badly, before its costs add up."""
        if not (self.ends_badly and self.step_reward < 0 and self.length < other.length):
            return False
        missed = self.early_share * max(other.length - self.early_length, 0)
        cost = missed * min(self.step_reward, other.score / other.length)
        return 0 < EXPLAINED * (self.score - other.score) <= -cost

    def is_paid_to_end(self, other: "Standing") -> bool:
        """Return whether this beats `other` with bad endings that cost less than going on."""
        saved = self.step_reward * max(other.length - self.early_length, 0)
        is_habit = self.ends_badly and self.early_share > 0.5 and other.score < self.score
        return self.escapes(other) or (is_habit and saved < min(self.last_reward, 0))


def ranked(items: Iterable[T], standing: Callable[[T], Standing]) -> list[T]:
    """Sort the items by their standings, best first."""

    def order(one: Standing, other: Standing) -> int:
        return other.outranks(one) - one.outranks(other)

    return sorted(items, key=lambda item: cmp_to_key(order)(standing(item)))
