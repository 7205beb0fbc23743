"""Which of two policies is the better: for a run's best policy, for sweeps and for reports."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cmp_to_key
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from trimtab.monitor.evaluation import Evaluation

T = TypeVar("T")
FINE, BONUS = 0.25, 2.0
"""A last reward is a fine if it is this share below the earlier ones, and a bonus if it is this
many times as large."""


class Standing(NamedTuple):
    """What an evaluation is ranked by. It is small enough to store with a policy or a run."""

    score: float
    breach_rate: float = 0.0
    failure_rate: float = 0.0
    """The share of episodes in which the simulator failed."""
    length: float = 0.0
    ends_badly: bool = False
    """Whether episodes terminate in a way that the task itself marks as unwanted."""
    step_reward: float = 0.0
    """The mean reward of the terminated episodes before their last step."""
    last_reward: float = 0.0

    @classmethod
    def of(cls, played: Evaluation) -> "Standing":
        rates = played.breach_rate or 0.0, fmean(played.failures)
        standing = cls(played.score, *rates, fmean(played.lengths))
        ended = [n for n, over in enumerate(played.terminated) if over and not played.successes[n]]
        if not ended:
            return standing
        last = fmean(played.last_rewards[n] for n in ended)
        steps = sum(played.lengths[n] - 1 for n in ended)
        usual = (sum(played.returns[n] for n in ended) - len(ended) * last) / steps if steps else 0
        # A race to a goal ends early too. There the last reward is no worse than the others.
        is_bad = last < usual - FINE * abs(usual) or (usual > 0 and last < BONUS * usual)
        is_bad = is_bad or all(played.successes[n] is False for n in ended)
        step_reward = usual if steps else last
        return standing._replace(ends_badly=is_bad, step_reward=step_reward, last_reward=last)

    @classmethod
    def read(cls, stored: Mapping[str, Any], score: float, breach_rate: float) -> "Standing":
        """From a run's record or a policy's `about`, or else from the two figures beside it."""
        return cls(**stored["standing"]) if stored.get("standing") else cls(score, breach_rate)

    @classmethod
    def mean(cls, seeds: Sequence["Standing"]) -> "Standing":
        """The standing of several seeds together."""
        bad = [seed for seed in seeds if seed.ends_badly]
        means = cls._make(map(fmean, zip(*seeds, strict=True)))
        rewards = [fmean(each) for each in zip(*(seed[-2:] for seed in bad), strict=True)]
        return cls._make([*means[:-3], bool(bad), *(rewards or means[-2:])])

    @property
    def faults(self) -> float:
        return self.breach_rate + self.failure_rate

    @property
    def flaws(self) -> str:
        """Its breaches and failures in words, or nothing."""
        said = [f"a limit breached in {self.breach_rate:.2%} of steps"] * bool(self.breach_rate)
        failed = f"the simulator failed in {self.failure_rate:.0%} of episodes"
        return " and ".join(said + [failed] * bool(self.failure_rate))

    def outranks(self, other: "Standing") -> bool:
        """Fewer breaches and failures come first, and then a higher score.

        Neither counts if it comes only from ending early.
        """
        if self.faults != other.faults:
            cleaner, rival = (self, other) if self.faults < other.faults else (other, self)
            if not (cleaner.ends_badly and 2 * cleaner.length < rival.length):
                return cleaner is self
        if self.escapes(other) or other.escapes(self):
            return other.escapes(self)
        return self.score > other.score

    def escapes(self, other: "Standing") -> bool:
        """Whether it scores higher only by ending badly, before the costs have added up."""
        if not (self.ends_badly and self.step_reward < 0 and self.length < other.length):
            return False
        missed_step = min(self.step_reward, other.score / other.length)
        return self.score + missed_step * (other.length - self.length) <= other.score < self.score

    def is_paid_to_end(self, other: "Standing") -> bool:
        """Whether it scores higher, and its ending costs less than lasting as long would."""
        saved = self.step_reward * max(other.length - self.length, 0)
        return self.ends_badly and other.score < self.score and saved < min(self.last_reward, 0)


def ranked(items: Iterable[T], standing: Callable[[T], Standing]) -> list[T]:
    """The items with the best first."""

    def order(one: tuple[Standing, T], other: tuple[Standing, T]) -> int:
        return other[0].outranks(one[0]) - one[0].outranks(other[0])

    pairs = sorted(((standing(item), item) for item in items), key=cmp_to_key(order))
    return [item for _, item in pairs]
