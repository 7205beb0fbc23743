"""Finds which readings training saw together, and how near a limit it ran."""

from typing import Any

import numpy as np

from trimtab.core.types import Weights
from trimtab.policy.ranges import COPIES, MARGIN, MIXES, NEAR, Input, TrainedRanges
from trimtab.policy.stages.integral import Loop, loops_in

FEWEST_ROWS = 100
"""Different readings. Fewer would make most others look new."""
MOST_INPUTS, MOST_PAIRS, MOST_MIXES = 64, 120, 16
THINNEST = 0.02
"""The least width of a mix, as a share of the width that its inputs' own ranges allow."""
EXACT = 0.02
"""The share of its spread that a copy may differ by, as where it is computed without noise."""
CELLS, OUTERMOST = 50, 3
"""A mix's range is cut into cells, and each end grows by the span of its outermost filled ones."""
NEAR_SHARE, NEAREST, FARTHEST = 0.005, 0.002, 0.05
"""Near a limit lie this share of the readings that kept it, within these shares of the range."""


def envelope(sample: np.ndarray, ranges: TrainedRanges, about: dict[str, Any]) -> Weights:
    """Return the weights that a policy needs beside each input's range, from readings [S, F]."""
    # This also drops the rows that are unknown, in a run that began from a policy file.
    sample = sample[((sample >= ranges.usual[0]) & (sample <= ranges.usual[1])).all(1)]
    if not (ranges.are_known and sample.size) or len(set(map(bytes, sample))) < FEWEST_ROWS:
        return {}
    exact = sample.astype(float)
    return _mixes(exact, ranges) | _near(sample, ranges) | _copies(exact, loops_in(about, ranges))


def _copies(sample: np.ndarray, loops: list[Loop]) -> Weights:
    """Find the inputs that a loop's two signals determine, as they do an observed error."""
    copies, centered = np.eye(sample.shape[1], dtype=np.float32), sample - sample.mean(0)
    named = [[x.column for x in loop if isinstance(x, Input) and x.width] for loop in loops]
    others = np.setdiff1d(np.flatnonzero(centered.std(0)), [n for own in named for n in own])
    for own in named:
        given, wanted = centered[:, own], centered[:, others]
        slopes = np.linalg.lstsq(given, wanted)[0]
        is_exact = (wanted - given @ slopes).std(0) < EXACT * wanted.std(0)
        copies[np.ix_(own, others[is_exact])] = slopes[:, is_exact]
    return {COPIES: copies} if np.count_nonzero(copies) > len(copies) else {}


def _mixes(sample: np.ndarray, ranges: TrainedRanges) -> Weights:
    """Find weighted sums of inputs whose range is far narrower than the inputs' own would allow.

    The candidates are the sums and differences of pairs, and the principal axes.
    """
    columns = [x.column for x in ranges.inputs if x.width and np.ptp(sample[:, x.column])]
    if not 1 < len(columns) <= MOST_INPUTS:
        return {}
    centered, axes = sample[:, columns] - ranges.typical[columns], np.eye(len(columns))
    correlation = np.corrcoef(centered.T)
    first, second = np.triu_indices(len(columns), 1)
    pairs = np.argsort(-abs(correlation[first, second]), kind="stable")[:MOST_PAIRS]
    one, other = axes[:, first[pairs]], axes[:, second[pairs]]
    mixes = np.hstack([one + other, one - other, np.linalg.eigh(correlation)[1]])
    mixes /= centered.std(0)[:, None]
    values, allowed = centered @ mixes, np.ptp(centered, axis=0) @ abs(mixes)
    ends = np.transpose(list(map(_widened, values.T, THINNEST * allowed)))
    corners = np.array([centered.min(0), centered.max(0)])[:, :, None] * mixes
    cut = np.maximum(ends[0] - corners.min(0).sum(0), corners.max(0).sum(0) - ends[1]) / allowed
    # A pair's cut is worth more, as it takes more of the inputs' ranges than a far corner does.
    order = np.argsort(-cut / np.count_nonzero(mixes, axis=0), kind="stable")
    kept = order[cut[order] > 0][:MOST_MIXES]
    weight = np.zeros((sample.shape[1], len(kept)), np.float32)
    weight[columns] = mixes[:, kept]
    return dict(zip(MIXES, (weight, np.float32(ends[:, kept])), strict=True)) if len(kept) else {}


def _widened(values: np.ndarray, least_width: float) -> tuple[float, float]:
    """Return the range of values [S], widened at each end by how thinly they lie there."""
    low, high = values.min(), values.max()
    cell = max(high - low, least_width) / CELLS
    filled = np.unique(((values - low) / cell).round()) * cell
    if len(filled) <= OUTERMOST:
        return low - MARGIN * CELLS * cell, high + MARGIN * CELLS * cell
    return low - filled[OUTERMOST], high + filled[-1] - filled[-1 - OUTERMOST]


def _near(sample: np.ndarray, ranges: TrainedRanges) -> Weights:
    near = ranges.limits.copy()
    for side, column in np.argwhere(ranges.is_limited):
        sign, width = 2 * side - 1, np.ptp(sample[:, column])
        room = sign * (near[side, column] - sample[:, column])
        margin = np.quantile(room[room > 0], NEAR_SHARE) if (room > 0).any() else 0
        near[side, column] -= sign * np.clip(margin, NEAREST * width, FARTHEST * width)
    return {NEAR: near} if ranges.is_limited.any() else {}
