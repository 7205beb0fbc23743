"""Summaries over seeds, after Agarwal et al. 2021."""

import numpy as np

RESAMPLES = 2_000
FEWEST_SEEDS = 3
"""For an interval. With few more than that, a bootstrap's is still too narrow."""

Interval = tuple[np.ndarray, np.ndarray] | None


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """The mean along the last axis, without its lowest and highest quarter, rounded down."""
    cut = scores.shape[-1] // 4
    return np.sort(scores)[..., cut : scores.shape[-1] - cut].mean(-1)


def interquartile_interval(scores: np.ndarray) -> Interval:
    """The 95% percentile bootstrap over the seeds on the last axis."""
    if scores.shape[-1] < FEWEST_SEEDS:
        return None
    return _middle(interquartile_mean(_resampled(scores, np.random.default_rng(0))))


def improvement(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The chance that a seed of ours beats one of theirs. A tie counts half."""
    return (1 + np.sign(ours[..., :, None] - theirs[..., None, :]).mean((-1, -2))) / 2


def improvement_interval(ours: np.ndarray, theirs: np.ndarray) -> Interval:
    if min(len(ours), len(theirs)) < FEWEST_SEEDS:
        return None
    rng = np.random.default_rng(0)
    return _middle(improvement(_resampled(ours, rng), _resampled(theirs, rng)))


def _resampled(scores: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return scores[..., rng.integers(scores.shape[-1], size=(RESAMPLES, scores.shape[-1]))]


def _middle(estimates: np.ndarray) -> Interval:
    low, high = np.percentile(estimates, [2.5, 97.5], axis=-1)
    return low, high
