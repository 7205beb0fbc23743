"""A policy beside the user's own controller, on the same episodes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.envs.source import Source
from trimtab.monitor.evaluation import Evaluation, evaluate
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import figure


class Advantage(NamedTuple):
    """The mean by which returns exceed the baseline's, and its 95% interval over episodes."""

    mean: float
    low: float | None
    high: float | None

    @classmethod
    def of(cls, policy: Evaluation, baseline: Evaluation) -> "Advantage":
        """Several seeds' returns on one episode count as one. Failed episodes have no pair."""
        from scipy.special import stdtrit

        ours = defaultdict(list)
        for seed, total in zip(policy.seeds, policy.returns, strict=True):
            ours[seed].append(total)
        theirs = dict(zip(baseline.seeds, baseline.returns, strict=True))
        gains = np.array([fmean(ours[seed]) - theirs[seed] for seed in ours if seed in theirs])
        if len(gains) < 2:
            return cls(float(gains[0]) if len(gains) else policy.mean - baseline.mean, None, None)
        half = stdtrit(len(gains) - 1, 0.975) * gains.std(ddof=1) / len(gains) ** 0.5
        return cls(*(float(gains.mean() + side * half) for side in (0, -1, 1)))

    @property
    def briefly(self) -> str:
        if self.low is None or self.high is None:
            return figure(self.mean)
        return f"{figure(self.mean)} ({figure(self.low)} to {figure(self.high)})"

    def __str__(self) -> str:
        if self.low is None or self.high is None:
            return f"One episode cannot say which is better. The difference is {figure(self.mean)}."
        verdict = "The policy is not clearly better or worse than the baseline"
        if self.low > 0 or self.high < 0:
            verdict = f"The policy {'beats' if self.low > 0 else 'loses to'} the baseline"
        interval = f"95% interval {figure(self.low)} to {figure(self.high)}"
        return f"{verdict}: the difference in return is {figure(self.mean)} ({interval})."


class _NoCorrection:
    def act_in(self, theirs: Interface, stacked: np.ndarray) -> np.ndarray:
        return np.zeros((len(stacked), theirs.action_size), np.float32)


def evaluate_baseline(
    source: Source,
    seeds: Sequence[int],
    cap: int,
    each_step: Callable[[], None] = lambda: None,
    record: bool = False,
) -> Evaluation:
    """It acts at every step of the simulator, free of the policy's repeats and rate limit."""
    if source.baseline is None:
        raise UsageError("The run has no baseline. Name one: --baseline file.py:name")
    alone = replace(source, residual=True, memory=False, rate_limit=None, action_repeat=1, stack=1)
    with closing(alone.open(1)) as simulators:
        steps = cap * source.action_repeat
        return evaluate(_NoCorrection(), simulators, seeds, steps, each_step, record)
