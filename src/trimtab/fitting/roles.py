"""Finds what each column of a log is, and which values the plant has reached or tripped at."""

import numpy as np

from trimtab.core.types import Weights
from trimtab.fitting.history import History
from trimtab.fitting.linear import Design, evidence
from trimtab.fitting.network import MOST_ROWS

SIGNIFICANT = 4
"""Standard deviations above chance."""
FEWEST_TESTED = 2_000
"""With fewer steps, that nothing is seen to move a signal shows little."""


def replayed(history: History) -> np.ndarray:
    """Mark the signals [S] that nothing else in the log moves, such as setpoints.

    In doubt a signal counts as an output, since predicting a disturbance does little harm.
    """
    changes, design = history.changes(history.steps), _design(history)
    squares, moves = (changes**2).sum(0), (changes != 0).sum(0)
    # A coarse sensor jumps by one size, little or to and fro. The jumps of a relay are foreseen.
    sizes = np.array([len(np.unique(abs(each).round(4))) for each in changes.T])
    chatters = [(np.diff(np.flatnonzero(each)) < 4).sum() for each in changes.T] > moves / 8
    is_coarse = (sizes < 5) & (moves >= 10) & (chatters | (squares < 0.3 * moves))
    is_foreseen = design.errors.min((0, 1)) < 0.5 * squares / len(changes)
    jumps = (moves < 0.2 * len(changes)) & ~is_coarse & ~is_foreseen
    if len(changes) < FEWEST_TESTED:
        return np.asarray(jumps | (moves == 0))
    depth = max(n for n in design.depths if n <= 12)
    at, owners = design.steps(depth)[-MOST_ROWS:], design.owners(depth)
    moments = design.bent_moments(at, depth)
    linear, every = np.arange(len(owners)), np.arange(len(moments) - history.signals)

    def is_moved(index: int) -> bool:
        own = np.flatnonzero((owners == index) | (owners < 0))
        found = (evidence(moments, own, by, history.signals)[index] for by in (linear, every))
        return bool(max(found) > SIGNIFICANT)

    return np.asarray(jumps | ~np.array(list(map(is_moved, range(history.signals)))))


def _design(history: History) -> Design:
    return Design(history, np.ones(history.rows.shape[1], bool), np.zeros(history.signals, bool))


def derivation(history: History, outside: np.ndarray) -> np.ndarray:
    """Return the matrix [S, S] that gives each signal from itself, or from those that make it up.

    An error is made of a setpoint and an output. As an input it would bring that setpoint along.
    """
    signals, changes = history.rows[:, : history.signals], history.changes(history.steps)
    matrix, is_free = np.eye(history.signals), np.ones(history.signals, bool)

    def fitted(index: int, by: np.ndarray) -> tuple[np.ndarray, float]:
        inputs = signals * (by & (np.arange(len(by)) != index))
        weights = np.linalg.lstsq(inputs, signals[:, index], 1e-5)[0]
        return weights, float((signals[:, index] - inputs @ weights).std())

    # Of an output and its error, only the error jumps with the setpoint.
    jumps = abs(changes.T @ changes[:, outside]).sum(1) / (np.linalg.norm(changes, axis=0) + 1e-12)
    for index in (n for n in np.argsort(-jumps).tolist() if not outside[n]):
        weights, left = fitted(index, is_free)
        if (
            left
            < 0.03
            < 0.2 * min(fitted(index, is_free & side)[1] for side in (outside, ~outside))
        ):
            matrix[:, index], is_free[index] = weights, False
    return matrix


def setpoints(
    history: History, outside: np.ndarray, outputs: np.ndarray, is_rewarded: np.ndarray
) -> np.ndarray:
    """Mark the outside signals [S] that the reward depends on, and that the plant does not feel.

    They reach the plant only through the controller. A model that took them for inputs could
    credit them with the work of the actions.
    """

    def errors(inputs: np.ndarray) -> np.ndarray:
        columns = np.append(inputs | outputs, np.ones_like(history.switches))
        return np.asarray(
            Design(history, columns, inputs).errors.min((0, 1))[is_rewarded & outputs]
        )

    found = np.zeros_like(outside)
    bound = (1.3 + 100 / len(history.rows)) * errors(outside) + 1e-9
    for index in np.flatnonzero(outside & is_rewarded):
        found[index] = True
        found[index] = (errors(outside & ~found) < bound).all()
    return found


def shifts(history: History, chosen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw offsets [64, S] of the chosen signals, like their logged steps. Half of them are 0."""
    drawn = np.zeros((64, history.signals))
    for index in np.flatnonzero(chosen):
        changes = history.changes(history.steps)[:, index]
        if changes.any():
            drawn[:32, index] = rng.choice(changes[changes != 0], 32) * rng.uniform(-1, 1, 32)
    return drawn


def circles(history: History) -> np.ndarray:
    """Mark with ones [S, S] the pairs of signals that are the cosine and the sine of an angle."""
    squares = (history.rows * history.scale + history.mean)[:1_000, : history.signals] ** 2
    pairs = (abs(squares[:, None] + squares[..., None] - 1) < 1e-3).all(0) & (
        np.ptp(squares, 0) > 0
    )
    pairs &= np.outer(*[pairs.sum(0) == 1] * 2)
    return (pairs + np.diag(pairs.any(0))).astype(float)


def support(history: History, at: np.ndarray, lags: int, columns: np.ndarray) -> Weights:
    """Cover the means of recent rows [C] with a few, each the farthest from those before."""
    points = history.windows(at[-MOST_ROWS:], lags).mean(1) * columns
    chosen, distances = [], np.full(len(points), np.inf)
    for _ in range(200):
        chosen.append(points[distances.argmax()])
        distances = np.minimum(distances, np.linalg.norm(points - chosen[-1], axis=1))
    rewards = history.rewards[at]
    cost = np.array([2 * distances.max() + 0.5, np.quantile(rewards, 0.9) - rewards.mean()])
    return {"support": np.array(chosen), "support.columns": columns, "support.cost": cost}


def ends(history: History) -> np.ndarray:
    """Find bounds [2, S] beyond which episodes terminate."""
    is_last = history.terminated[history.steps]
    sides = np.hstack([-(after := history.after(history.steps)), after])
    edges, found = sides[~is_last].max(0, initial=-np.inf), np.full(sides.shape[1], np.inf)
    left = sides[is_last]
    # A side may explain a few endings by chance, so those that explain the most go first.
    while len(left) and (beyond := left > edges).any():
        side = beyond.sum(0).argmax()
        found[side] = (edges[side] + left[beyond[:, side], side].min()) / 2
        left = left[~beyond[:, side]]
    return found.reshape(2, -1) * [[-1], [1]]
