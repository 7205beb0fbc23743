"""Compares a policy with its rivals on the same episodes, and says what the figures support."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

from trimtab.monitor.evaluation import Evaluation
from trimtab.monitor.standing import Standing
from trimtab.spaces.observations import figure

FEWEST_EPISODES = 6
"""With fewer, chance alone makes one side win every episode in over 5% of comparisons."""
SOLVED_LEVEL, MOST_DOUBLINGS = 0.995, 4
"""A run tests for its target many times, so each test is stricter than 95%."""
USUAL_EPISODES, EPISODES_FOR_A_WIN = 20, 100
"""A win is checked on more episodes, since 20 can miss a rare one in which the policy fails."""
WORSE = 1.25
"""A last step that costs this many times the earlier ones may have been a crash."""
RIVALS = {
    "random": "random actions",
    "nothing": "doing nothing",
    "midpoint": "midpoint actions",
    "baseline": "the baseline",
    "teacher": "its teacher",
}
_VERBS = {
    "beats": "beats",
    "loses": "loses to",
    "unclear": "is not clearly better or worse than",
    "ends early": "ends its episodes early, and only so earns more than",
    "lasts longer": "lasts longer, and only so earns less than",
    "too few": "has played too few episodes to be ranked with",
    "failures": "cannot be ranked with",
}


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def radius(values: Sequence[float], level: float = 0.975, count: int = 0) -> float:
    """Return half the width of Student's interval for the mean, as if from `count` values."""
    from scipy.special import stdtrit  # scipy.stats takes a second to import.

    count = count or len(values)
    return float(stdtrit(count - 1, level)) * stdev(values) / math.sqrt(count)


def episodes_wanted(rival: str, outcome: str, room: int) -> int:
    """Return the total episodes that a comparison needs, or 0. The budget allows `room`."""
    if rival != "baseline":
        return min(USUAL_EPISODES, room) * (outcome == "unclear")
    if outcome == "beats":
        return max(USUAL_EPISODES, min(EPISODES_FOR_A_WIN, room))
    return USUAL_EPISODES * (outcome == "unclear")


def confirm(
    play: Callable[[int], Evaluation | None],
    target: float,
    episodes: int,
    baseline: Evaluation | None = None,
    longest: int = 0,
) -> tuple[bool, Evaluation | None]:
    """Return whether the mean score reliably reaches the target, and the episodes played.

    `play(n)` plays up to n fresh episodes. Their number is doubled while more could settle the
    question. `longest` is the most steps that an episode is known to last.
    """
    count = max(episodes, FEWEST_EPISODES)
    most, played = count * 2**MOST_DOUBLINGS, play(count)
    while played and len(played.scores) == count and _is_sound(played, baseline, longest):
        # Rounding must not cost a policy the target that it meets exactly.
        margin = played.score - target + 1e-9 * abs(target)
        if margin >= radius(played.scores, SOLVED_LEVEL):
            return True, played
        if margin < radius(played.scores, SOLVED_LEVEL, most) or not (more := play(count)):
            break
        played, count = Evaluation.joined([played, more]), 2 * count
    return False, played


def _is_sound(played: Evaluation, baseline: Evaluation | None, longest: int) -> bool:
    """Return whether the episodes have no faults, and do not avoid costs by ending badly."""
    ours = Standing.of(played)
    if baseline and ours.doubted_beside(theirs := Standing.of(baseline)).escapes(theirs):
        return False
    is_habit = ours.ends_badly and ours.early_share > 0.5 and ours.step_reward < 0
    return not (ours.faults or (is_habit and 2 * ours.early_length < longest))


@dataclass(frozen=True)
class Advantage:
    """The mean by which returns exceed a rival's, and its 95% interval over episodes.

    There are no figures if the simulator failed, since a failed episode's return is unknown.
    """

    mean: float | None
    low: float | None
    high: float | None
    outcome: str
    """One of beats, loses, unclear, ends early, lasts longer, too few and failures."""

    @classmethod
    def of(cls, policy: Evaluation, baseline: Evaluation, is_blind: bool = False) -> "Advantage":
        """Compare episodes that share a seed. Several policies' returns on a seed are averaged.

        A rival that `is_blind` ignores the task, so its endings do not show which are bad.
        """
        if any(policy.failures) or any(baseline.failures):
            return cls(None, None, None, "failures")
        ours = defaultdict(list)
        for seed, total in zip(policy.seeds, policy.returns, strict=True):
            ours[seed].append(total)
        theirs = dict(zip(baseline.seeds, baseline.returns, strict=True))
        gains = [fmean(ours[seed]) - theirs[seed] for seed in ours if seed in theirs]
        if len(gains) < 2:
            return cls(gains[0] if gains else policy.mean - baseline.mean, None, None, "too few")
        mean, half = fmean(gains), radius(gains)
        one, other = Standing.of(policy), Standing.of(baseline)
        one = one if is_blind else one.doubted_beside(other)
        outcome = "too few" if len(gains) < FEWEST_EPISODES else "unclear"
        if outcome == "unclear" and mean > half:
            outcome = "ends early" if one.escapes(other) else "beats"
        elif outcome == "unclear" and mean < -half:
            outcome = "lasts longer" if other.escapes(one) else "loses"
        return cls(mean, mean - half, mean + half, outcome)

    @property
    def figures(self) -> dict[str, float | None]:
        return {"mean": self.mean, "low": self.low, "high": self.high}

    @property
    def briefly(self) -> str:
        if self.mean is None or self.low is None or self.high is None:
            return "unknown" if self.mean is None else figure(self.mean)
        return f"{figure(self.mean)} ({figure(self.low)} to {figure(self.high)})"

    def __str__(self) -> str:
        text = f"The policy {_VERBS[self.outcome]} the baseline"
        if self.mean is None:
            return f"{text}, as the simulator failed in some episodes."
        text += f": the difference in return is {figure(self.mean)}"
        if self.low is None or self.high is None:
            return f"{text}."
        return f"{text} (95% interval {figure(self.low)} to {figure(self.high)})."


@dataclass(frozen=True)
class Verdict:
    policy: Evaluation
    rivals: Mapping[str, Evaluation]
    """The rivals' episodes, by their keys in `RIVALS`."""
    earlier: Sequence[Standing] = ()
    """The standings of other policies of the same run."""
    successes: Sequence[Sequence[float]] = ()
    """The return and the length of training episodes that ended in success."""

    @cached_property
    def advantages(self) -> dict[str, Advantage]:
        pairs = self.rivals.items()
        return {name: Advantage.of(self.policy, each, name != "baseline") for name, each in pairs}

    @property
    def wins(self) -> bool:
        return "baseline" in self.rivals and self.advantages["baseline"].outcome == "beats"

    @property
    def loses_to(self) -> list[str]:
        return [RIVALS[name] for name, each in self.advantages.items() if each.outcome == "loses"]

    @property
    def lines(self) -> list[str]:
        """Sentences on how episodes end, on any fault of the reward, and on the comparison."""
        texts = self.policy.endings, self._pays_for_ending(), self._pays_for_waiting()
        return [text for text in (*texts, self._comparison()) if text]

    def as_dict(self) -> dict[str, Any]:
        against = {
            name: {"return": None if any(self.rivals[name].failures) else self.rivals[name].mean}
            | vars(advantage)
            for name, advantage in self.advantages.items()
        }
        return {"text": " ".join(self.lines), "against": against}

    def _comparison(self) -> str:
        by_verb = defaultdict(list)
        for name, advantage in self.advantages.items():
            if name != "baseline":
                rival = f"{RIVALS[name]} ({self.rivals[name].figure})"
                by_verb[_VERBS[advantage.outcome]].append(rival)
        clauses = [f"{verb} {listed(names)}" for verb, names in by_verb.items()]
        sentences = [f"The policy ({self.policy.figure}) {', and '.join(clauses)}."] * bool(clauses)
        if "baseline" in self.rivals:
            sentences.append(str(self.advantages["baseline"]))
        if sentences and any(self.policy.breaches):
            sentences.append(f"It breached a limit in {self.policy.breach_rate:.2%} of steps.")
        return " ".join(sentences)

    def _pays_for_ending(self) -> str | None:
        ours = Standing.of(self.policy)
        others = {name: Standing.of(rival) for name, rival in self.rivals.items()}
        # Endings are suspect if the last step costs extra, or if random actions mostly end so.
        is_worse = ours.last_reward < WORSE * ours.step_reward
        if "baseline" in others:
            ours = ours.doubted_beside(others["baseline"])
        elif is_worse or ("random" in others and others["random"].early_share > 0.5):
            ours = ours.doubted()
        for other in *others.values(), *self.earlier:
            for short, long in (ours, other), (other, ours):
                if short.is_paid_to_end(long) and not (short.failure_rate or long.failure_rate):
                    return (
                        f"The reward pays for ending early: episodes that last {short.length:,.0f}"
                        f" steps earn {figure(short.score)}, and those that last "
                        f"{long.length:,.0f} earn {figure(long.score)}. If such an ending is a "
                        "failure, make it cost more than the rest of an episode, or add a reward "
                        "for each step. If it is a goal, report is_success or set plant.success."
                    )
        return None

    def _pays_for_waiting(self) -> str | None:
        won = list(self.successes)
        for each in self.policy, *self.rivals.values():
            episodes = zip(each.returns, each.lengths, each.successes, each.failures, strict=True)
            won += [(total, n) for total, n, success, failed in episodes if success and not failed]
        if not won or any(self.policy.failures) or (self.policy.success_rate or 0) > 0.5:
            return None
        total, length = (fmean(column) for column in zip(*won, strict=True))
        if self.policy.mean <= max(total, 0) or fmean(self.policy.lengths) < 1.25 * length:
            return None
        return (
            f"The reward pays for putting off success: episodes that succeed end after "
            f"{length:,.0f} steps and earn {figure(total)}, less than the policy's "
            f"{figure(self.policy.mean)}. Make success worth more than the steps that it cuts off."
        )
