"""Summaries over seeds, after Agarwal et al. 2021."""

import numpy as np
import scipy  # Its `stats` loads on first use, which a report on one run never makes.

RESAMPLES = 2_000
FEWEST_SEEDS, FEWEST_RESAMPLED = 3, 10
"""The seeds needed for an interval, and for a bootstrap's, which is too narrow with fewer."""

Interval = tuple[np.ndarray, np.ndarray] | None


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Return the mean without the lowest and the highest quarter (rounded down) of the scores."""
    return scipy.stats.trim_mean(scores, 0.25, axis=-1)


def improvement(ours: np.ndarray, theirs: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return the chance that a seed of `ours` beats one of `theirs`. A tie counts half."""
    wins = scipy.stats.mannwhitneyu(ours, theirs, axis=axis, method="asymptotic").statistic
    return wins / (ours.shape[axis] * theirs.shape[axis])


def interquartile_interval(scores: np.ndarray) -> Interval:
    """Return Yuen's 95% interval for the interquartile mean. Seeds are on the last axis."""
    if (count := scores.shape[-1]) < FEWEST_SEEDS:
        return None
    cut, ordered = count // 4, np.sort(scores)
    winsorized = ordered.clip(ordered[..., [cut]], ordered[..., [-1 - cut]])
    kept = count - 2 * cut
    error = winsorized.std(-1) * (count / (kept * (kept - 1))) ** 0.5
    half, middle = scipy.stats.t.ppf(0.975, kept - 1) * error, interquartile_mean(scores)
    return middle - half, middle + half


def improvement_interval(ours: np.ndarray, theirs: np.ndarray) -> Interval:
    """Return the 95% percentile bootstrap interval of `improvement`."""
    if min(len(ours), len(theirs)) < FEWEST_RESAMPLED:
        return None
    options = {"n_resamples": RESAMPLES, "random_state": np.random.default_rng(0)}
    found = scipy.stats.bootstrap((ours, theirs), improvement, method="percentile", **options)
    return found.confidence_interval
