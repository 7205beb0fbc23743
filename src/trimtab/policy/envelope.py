"""Finds which readings training saw together, and how near a limit it ran."""

import numpy as np

from trimtab.core.types import Weights
from trimtab.policy.ranges import MARGIN, MIXES, NEAR, TrainedRanges
from trimtab.spaces.observations import LARGEST

MOST_INPUTS, MOST_PAIRS, MOST_MIXES = 64, 120, 16
THINNEST = 0.02
"""The least width of a mix, as a share of the width that its inputs' own ranges allow."""
CELLS, OUTERMOST = 50, 3
"""A mix's range is cut into cells, and each end grows by the span of its outermost filled ones."""
NEAR_SHARE, NEAREST, FARTHEST = 0.005, 0.002, 0.05
"""Near a limit lie this share of the readings that kept it, within these shares of the range."""


def envelope(sample: np.ndarray, ranges: TrainedRanges) -> Weights:
    """Return the weights that screening needs beside each input's range, from readings [S, F]."""
    if not (ranges.are_known and sample.size) or (sample == np.float32(LARGEST)).all(1).any():
        return {}
    sample = sample[((sample >= ranges.usual[0]) & (sample <= ranges.usual[1])).all(1)]
    return _mixes(sample.astype(float), ranges) | _near(sample, ranges) if len(sample) else {}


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
