"""Measures how much of the logged actions is a test signal: what the past cannot predict."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trimtab.store.datasets.recordings import Recording

LEAST_NOISE = 0.015
"""The least noise that counts, in [-1, 1] units. Rounding to whole percent leaves less."""
ROWS, TRIED, MOST_LOCAL, MOST_LINEAR = 10_000, 300, 100, 1_000
"""The most steps to fit and to predict locally, and the most inputs of a local and global fit."""
AROUND = 200


class Unpredicted(NamedTuple):
    """The median error [A] of the best prediction of each action, in [-1, 1] units."""

    from_observation: np.ndarray
    from_history: np.ndarray
    """The error given the last three observations and two actions, which suffice for a PID."""
    from_a_tenth: np.ndarray
    """`from_history` with a tenth of the steps. True noise is no easier to predict with more."""


def unpredicted(recordings: Sequence[Recording], numbers: int) -> Unpredicted:
    """Predict sampled actions from the first `numbers` of each frame, and return the errors."""
    rng, lengths = np.random.default_rng(0), np.array([len(each.actions) for each in recordings])
    chosen = np.sort(rng.choice(lengths.sum(), min(lengths.sum(), ROWS), replace=False))
    episodes, parts = np.searchsorted(lengths.cumsum(), chosen, "right"), []
    within = chosen - (lengths.cumsum() - lengths)[episodes]
    for index in np.unique(episodes):
        each, steps = recordings[index], within[episodes == index]
        frames = [each.frames[np.maximum(steps - lag, 0), :numbers] for lag in range(3)]
        acted = [each.actions[np.maximum(steps - n, 0)] * (steps >= n)[:, None] for n in range(3)]
        parts.append((acted[0], np.hstack([*frames, *acted[1:]])))
    order = rng.permutation(len(chosen))
    actions, past = (np.concatenate(each, dtype=float)[order] for each in zip(*parts, strict=True))
    past = (past - past.mean(0)) / np.maximum(past.std(0), 1e-30)
    groups = chosen[order] // AROUND

    def errors(rows: int) -> tuple[np.ndarray, np.ndarray]:
        # A step's neighbors share the controller's hidden state, so local fits leave them out.
        static = _least_error(past[:rows, :numbers], actions[:rows], groups[:rows])
        return static, np.minimum(static, _least_error(past[:rows], actions[:rows], order[:rows]))

    return Unpredicted(*errors(len(past)), errors(len(past) // 10)[1])


def _least_error(inputs: np.ndarray, actions: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Predict actions [N, A] from inputs [N, I]. Return the errors [A], inf if rows are few."""
    x, errors = np.hstack([inputs, np.ones((len(inputs), 1))]), np.full(actions.shape[1], np.inf)
    if x.shape[1] > min(len(x) / 5, MOST_LINEAR):
        return errors
    # A saturated action shows neither the controller's law nor any test signal.
    is_free = (actions > actions.min(0)) & (actions < actions.max(0))
    is_free |= is_free.sum(0) < max(len(x) / 5, 5 * x.shape[1])
    rows = is_free.all(1) | (is_free.all(1).sum() < 5 * x.shape[1])
    missed = abs(actions - x @ np.linalg.lstsq(x[rows], actions[rows])[0]).max(1)
    rows &= missed <= np.quantile(missed[rows], 0.9)
    fits = [x @ np.linalg.lstsq(x[rows], actions[rows])[0]]
    if x.shape[1] <= MOST_LOCAL:
        squares, tried = (x**2).sum(1), range(min(len(x), TRIED))
        distances = (np.where(groups == groups[n], np.inf, squares - x @ (2 * x[n])) for n in tried)
        fits.append(np.array([x[n] @ _local_fit(x, actions, d) for n, d in enumerate(distances)]))
    for fit in fits:
        missed = abs(actions[: len(fit)] - fit.clip(actions.min(0), actions.max(0)))
        pairs = zip(missed.T, is_free[: len(fit)].T, strict=True)
        errors = np.minimum(errors, [np.median(each[free]) for each, free in pairs])
    return errors


def _local_fit(x: np.ndarray, actions: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Fit a linear law [I, A] to the nearest rows, so as to follow a nonlinear controller."""
    count = min(3 * x.shape[1] + 10, len(x) - 1)
    near = np.argpartition(distances, count)[:count]
    near = near[np.isfinite(distances[near])]
    return np.linalg.lstsq(x[near], actions[near])[0]
