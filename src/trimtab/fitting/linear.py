"""Least squares on the recent past (ARX), with the lags and the ridge found by cross-validation."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from trimtab.core.types import Array
from trimtab.fitting.history import FOLDS, History
from trimtab.fitting.network import bends

EDGES = (*range(17), 18, 20, 22, 24, 27, 30, 34, 38, 44, 50, 58, 68, 80, 96, 128)
"""Older rows are averaged between these lags, so that few weights reach far back."""
DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 31)
"""The numbers of those spans that are tried."""
RIDGES = (1e-9, 1e-6, 1e-4, 1e-2)
MOST_FEATURES, CHUNK = 600, 4_096


@dataclass(frozen=True)
class Design:
    """The features of a history's steps: a 1, the next outside signals, then span by span."""

    history: History
    columns: np.ndarray
    """[C] which columns are inputs."""
    outside: np.ndarray
    """[S] which signals' next values are inputs too."""

    @cached_property
    def depths(self) -> list[int]:
        """The depths that the episodes are long enough for, and the steps many enough."""
        history = self.history
        longest = np.median(history.lengths.repeat(history.lengths)) / 4
        most = min(len(history.steps) / 5, MOST_FEATURES)
        return [n for n in DEPTHS if n == 1 or (EDGES[n] <= longest and self.size(n) <= most)]

    def size(self, depth: int) -> int:
        return int(1 + self.outside.sum() + depth * self.columns.sum())

    def steps(self, depth: int) -> np.ndarray:
        """Return the steps that have that much of a past."""
        steps = self.history.steps
        return steps[self.history.position[steps] >= EDGES[depth] - 1]

    def features(self, at: np.ndarray, depth: int) -> np.ndarray:
        """Return the features [K, size] of these steps."""
        spans = (
            (self._sums[at + 1 - a] - self._sums[at + 1 - b]) / (b - a) for a, b in _spans(depth)
        )
        return np.hstack([np.ones((len(at), 1)), self.history.after(at)[:, self.outside], *spans])

    def owners(self, depth: int) -> np.ndarray:
        """Return the column [size] that each feature is made of, or -1 for the constant."""
        lagged = np.tile(np.flatnonzero(self.columns), depth)
        return np.concatenate([[-1], np.flatnonzero(self.outside), lagged])

    def projection(self, depth: int, lags: int) -> np.ndarray:
        """Return the matrix [L × C + S + 1, size] from a model's `regressors` to the features."""
        means = np.zeros((lags, depth))
        for index, (a, b) in enumerate(_spans(depth)):
            means[a:b, index] = 1 / (b - a)
        lagged = np.kron(means, np.eye(len(self.columns))[:, self.columns])
        others = np.eye(len(self.outside) + 1)[:, [-1, *np.flatnonzero(self.outside)]]
        return np.block([
            [np.zeros((len(lagged), others.shape[1])), lagged],
            [others, np.zeros((len(others), lagged.shape[1]))],
        ])  # fmt: skip

    def moments(self, at: np.ndarray, depth: int) -> np.ndarray:
        """Return the sums of products of the features and then the changes [size + S, size + S]."""
        total = np.zeros((self.size(depth) + self.history.signals,) * 2)
        for part in np.array_split(at, len(at) // CHUNK + 1):
            both = np.hstack([self.features(part, depth), self.history.changes(part)])
            total += both.T @ both
        return total

    def bent_moments(self, at: np.ndarray, depth: int) -> np.ndarray:
        """Return `moments` with nonlinear features of the latest signals after the usual ones."""
        latest = self.history.rows[at, : self.history.signals]
        latest = latest[:, self.columns[: self.history.signals]]
        both = np.hstack([self.features(at, depth), bends(latest), self.history.changes(at)])
        return np.asarray(both.T @ both)

    @cached_property
    def by_fold(self) -> np.ndarray:
        """The moments of each fold, at the greatest depth."""
        steps, fold = self.steps(depth := self.depths[-1]), self.history.fold
        return np.array([self.moments(steps[fold[steps] == n], depth) for n in range(FOLDS)])

    @cached_property
    def errors(self) -> np.ndarray:
        """[depths, ridges, S] each signal's mean squared error, each fold fitted to the others."""
        signals, whole = self.history.signals, self.by_fold.sum(0)
        errors = np.zeros((len(self.depths), len(RIDGES), signals))
        for (n, m), _ in np.ndenumerate(errors[..., 0]):
            kept = np.arange(self.size(self.depths[n]))
            for fold in self.by_fold:
                weights = solved(whole - fold, kept, signals, RIDGES[m])
                errors[n, m] += squared_errors(fold, kept, weights)
        return np.maximum(errors / whole[0, 0], 1e-12)

    def best(self) -> list[tuple[int, float]]:
        """Return each signal's depth and ridge. More weights have to earn their place."""
        sizes = np.array([self.size(depth) for depth in self.depths])[:, None, None]
        scores = np.log(self.errors + 1e-10) + sizes / self.by_fold[:, 0, 0].sum() / 2
        places = scores.reshape(-1, scores.shape[-1]).argmin(0)
        return [(self.depths[n // len(RIDGES)], RIDGES[n % len(RIDGES)]) for n in places]

    @cached_property
    def _sums(self) -> np.ndarray:
        rows = self.history.rows[:, self.columns]
        return np.vstack([0 * rows[0], rows.cumsum(0)])


def solved(moments: Array, kept: Array, signals: int, ridge: float = RIDGES[0]) -> np.ndarray:
    """Return the weights [kept, S] of these features."""
    penalty = np.diag(np.where(kept, ridge, RIDGES[0]) * max(moments[0, 0], 1))
    return np.linalg.solve(moments[np.ix_(kept, kept)] + penalty, moments[kept, -signals:])


def squared_errors(moments: Array, kept: Array, weights: Array) -> np.ndarray:
    """Return the sum [S] of the squared errors that these weights make on the steps of moments."""
    signals = weights.shape[1]
    fitted = moments[np.ix_(kept, kept)] @ weights - 2 * moments[kept, -signals:]
    return np.maximum(np.diag(moments)[-signals:] + (weights * fitted).sum(0), 0)


def evidence(moments: Array, kept: Array, tested: Array, signals: int) -> np.ndarray:
    """Return how many standard deviations [S] above chance the tested features help the kept."""
    both = np.union1d(kept, tested)
    without, full = (squared_errors(moments, k, solved(moments, k, signals)) for k in (kept, both))
    count, added = moments[0, 0], max(len(both) - len(kept), 1)
    variance = full / max(count - len(both), 1) + 1e-7  # Less than this may be rounding.
    return np.asarray(((without - full) / variance - added) / np.sqrt(2 * added))


def _spans(depth: int) -> list[tuple[int, int]]:
    return list(pairwise(EDGES[: depth + 1]))
