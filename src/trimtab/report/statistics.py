"""Summaries over seeds, after Agarwal et al. 2021."""

from collections.abc import Callable

import numpy as np
from scipy import stats

RESAMPLES = 2_000
FEWEST_SEEDS = 3
"""For an interval. With few more than that, a bootstrap's is still too narrow."""

Interval = tuple[np.ndarray, np.ndarray] | None


def interquartile_mean(scores: np.ndarray, axis: int = -1) -> np.ndarray:
    """The mean without the lowest and the highest quarter, rounded down."""
    return stats.trim_mean(scores, 0.25, axis)


def improvement(ours: np.ndarray, theirs: np.ndarray, axis: int = -1) -> np.ndarray:
    """The chance that a seed of ours beats one of theirs. A tie counts half."""
    wins = stats.mannwhitneyu(ours, theirs, axis=axis, method="asymptotic").statistic
    return wins / (ours.shape[axis] * theirs.shape[axis])


def interval(statistic: Callable[..., np.ndarray], *samples: np.ndarray) -> Interval:
    """The 95% percentile bootstrap over the seeds, which are on the last axis."""
    if min(sample.shape[-1] for sample in samples) < FEWEST_SEEDS:
        return None
    options = {"axis": -1, "method": "percentile", "random_state": np.random.default_rng(0)}
    return stats.bootstrap(samples, statistic, n_resamples=RESAMPLES, **options).confidence_interval
