"""Measures, in the rows of replay, how a task is posed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trimtab.core.types import Array, Transition

FITTED_ROWS, FEATURES = 4_000, 192
MOST_FITTED = 100
"""With more inputs than this, so few rows cannot tell what the past adds to them."""
LAGS = (1, 2, 4, 12, 36)
NOTABLE = 0.1
"""A signal counts as unexplained if this share of its variance is left."""


@dataclass(frozen=True)
class Evidence:
    rows: Transition
    """[T, E, ...] the latest rows, oldest first."""

    @cached_property
    def pace(self) -> float:
        """The most that any observed number moves in a step, in standard deviations."""
        before, after = self._flat.observation, self._flat.next_observation
        changes = np.sqrt(np.mean((after - before) ** 2, 0))
        return float((changes / _positive(before.std(0))).max()) or np.inf

    @cached_property
    def hidden(self) -> float:
        """The largest share of a signal's unexplained variance that an earlier step explains."""
        rows, pairs = self._flat, np.hstack([self._flat.observation, self._flat.action])
        if pairs.shape[1] > MOST_FITTED:
            return 0.0
        picked = self._picked
        reach = np.minimum(rows.position[picked], picked % len(self.rows.position))
        earlier = (pairs[picked - np.minimum(lag, reach)] for lag in LAGS)
        return max(self._gain(self._effects, pairs[picked] - each).max() for each in earlier)

    @cached_property
    def timed(self) -> float:
        """The share of the rewards' unexplained variance that the step's number explains."""
        position = self._flat.position[self._picked, None]
        seen = self._flat.observation[self._picked]
        if seen.shape[1] > MOST_FITTED or _unexplained(seen, position)[0] < NOTABLE / 10:
            return 0.0  # The observation has a clock.
        clock = np.hstack([position, position == self.rows.position.max()])
        return float(self._gain(self._effects[:, :1], clock)[0])

    @cached_property
    def _flat(self) -> Transition:
        """The rows [N, ...] of one environment after another's."""
        fields = (field.swapaxes(0, 1) for field in self.rows[:8])
        return Transition(*(x.reshape(self.rows.position.size, *x.shape[2:]) for x in fields))

    @cached_property
    def _picked(self) -> np.ndarray:
        return np.random.default_rng(0).permutation(self.rows.position.size)[:FITTED_ROWS]

    @cached_property
    def _effects(self) -> np.ndarray:
        """The reward and the change of the observation [N, 1 + D], in the picked rows."""
        rows, picked = self._flat, self._picked
        changes = rows.next_observation[picked] - rows.observation[picked]
        return np.hstack([rows.reward[picked, None], changes])

    def _gain(self, targets: Array, extra: Array) -> np.ndarray:
        """Return the share [K] of each target's error that goes away with the extra inputs."""
        inputs = np.hstack([self._flat.observation[self._picked], self._flat.action[self._picked]])
        before = _unexplained(inputs, targets)
        if before.max() <= NOTABLE:
            return np.zeros_like(before)
        after = _unexplained(np.hstack([inputs, extra]), targets)
        return np.where(before > NOTABLE, 1 - after / _positive(before), 0)


def _unexplained(inputs: Array, targets: Array) -> np.ndarray:
    """Fit a ridge regression on random features. Return its held-out errors [K], at most 1."""
    x, y = _standardized(inputs), _standardized(targets)
    rng, size = np.random.default_rng(0), x.shape[1]
    mixed = x @ rng.normal(0, size**-0.5, (size, FEATURES)) + rng.normal(size=FEATURES)
    x, split = np.hstack([x, np.maximum(mixed, 0), np.ones((len(x), 1))]), len(x) // 4
    fitted = x[split:]
    weights = np.linalg.solve(fitted.T @ fitted + np.eye(x.shape[1]), fitted.T @ y[split:])
    errors = np.mean((x[:split] @ weights - y[:split]) ** 2, 0)
    return np.minimum(errors / _positive(y[:split].var(0)), 1)


def _standardized(columns: Array) -> Array:
    columns = columns.astype(float)
    return (columns - columns.mean(0)) / _positive(columns.std(0))


def _positive(values: Array) -> Array:
    """Make a divisor of 0 or less infinite, so that the quotient is 0."""
    return np.where(values > 0, values, np.inf)
