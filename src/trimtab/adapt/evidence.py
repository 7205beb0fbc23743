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
    """[T, E, ...] the latest rows, oldest first, as the policy sees them."""
    is_reading: Array = ...
    """[D] which numbers come from the plant, and not from the policy's stages."""

    @cached_property
    def pace(self) -> float:
        """The most that any reading moves in a step, in standard deviations."""
        return float(np.sqrt(self._variogram(1).max())) or np.inf

    @cached_property
    def drift(self) -> float:
        """The same over several steps, for each of them, and without a sensor's white noise."""
        first = self._variogram(1)
        signal = np.where((first > 0) & (first < 1), 1 - first / 2, np.inf)
        rates = [abs(self._variogram(lag) - first) / (lag - 1) / signal for lag in (4, 16)]
        return float(np.sqrt(np.max(rates))) or np.inf

    @cached_property
    def hidden(self) -> float:
        """The share of the unexplained variance that earlier steps explain, in enough signals.

        Among many signals a few always lag, which seldom matters.
        """
        pairs = np.hstack([self._flat.observation, self._flat.action])
        if pairs.shape[1] > MOST_FITTED:
            return 0.0
        now, actions = pairs[self._picked], self._flat.action
        gains = [self._gain(self._effects, now - pairs[self._before(lag)]) for lag in LAGS]
        # A dead time may have any length, but a linear fit can find it.
        delays = range(1, min(LAGS[-1], MOST_FITTED // actions.shape[1]) + 1)
        sent = np.hstack([actions[self._before(lag)] for lag in delays])
        best = np.max([*gains, self._gain(self._effects, now[:, :0], sent)], 0)
        return float(np.sort(best)[-1 - len(best) // 7])

    def action_size(self, center: Array) -> float:
        """Return the usual distance of recent actions from a center [A], in the farthest one."""
        recent = self.rows.action[-len(self.rows.action) // 4 :]
        return float(np.median(abs(recent - center), (0, 1)).max())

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

    def _before(self, lag: int) -> np.ndarray:
        """Return the rows [N] that many steps before the picked ones, or their episodes' first."""
        picked = self._picked
        reach = np.minimum(self._flat.position[picked], picked % len(self.rows.position))
        return picked - np.minimum(lag, reach)

    def _variogram(self, lag: int) -> np.ndarray:
        """Return each reading's mean squared change over these steps, over its variance."""
        rows = self._flat
        before, after = rows.observation[self._before(lag - 1)], rows.next_observation[self._picked]
        changes = np.mean((after - before).astype(float) ** 2, 0)
        return (changes / _positive(rows.observation.var(0, float)))[self.is_reading]

    def _gain(self, targets: Array, extra: Array, *linear: Array) -> np.ndarray:
        """Return the share [K] of each target's error that goes away with the extra inputs."""
        inputs = np.hstack([self._flat.observation[self._picked], self._flat.action[self._picked]])
        before = _unexplained(inputs, targets)
        if before.max() <= NOTABLE:
            return np.zeros_like(before)
        after = _unexplained(np.hstack([inputs, extra]), targets, *linear)
        return np.where(before > NOTABLE, 1 - after / _positive(before), 0)


def _unexplained(inputs: Array, targets: Array, *linear: Array) -> np.ndarray:
    """Fit a ridge regression on random features. Return its held-out errors [K], at most 1."""
    x, y = _standardized(inputs), _standardized(targets)
    rng, size = np.random.default_rng(0), x.shape[1]
    mixed = x @ rng.normal(0, size**-0.5, (size, FEATURES)) + rng.normal(size=FEATURES)
    features = x, np.maximum(mixed, 0), *map(_standardized, linear)
    x, split = np.hstack([*features, np.ones((len(x), 1))]), len(x) // 4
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
