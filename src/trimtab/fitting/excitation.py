"""Tells whether a log shows what its actions do, and which test signal would.

Under feedback, an action follows from what the plant did. Only the rest of it, which comes from a
test signal, a setpoint or an operator, can show its effect. Without that rest a fit learns the
controller's inverse, and all its members agree.
"""

from typing import NamedTuple

import numpy as np

from trimtab.core.types import Array
from trimtab.fitting.fit import Fit
from trimtab.fitting.linear import Design, evidence, solved, squared_errors
from trimtab.spaces.signals import action_names

LEAST_SIGNAL = 0.005
"""The least test signal, as a share of the range. Rounding to whole percent leaves less."""
CLEAR = 10
"""The standard deviations above chance at which an action's effect counts as shown."""
OLDEST, MOST_STEPS = 3, 30_000


class Excitation(NamedTuple):
    share: np.ndarray
    """[A] the root mean square of what the past does not explain, as a share of the range."""
    effect: np.ndarray
    """[A] how many standard deviations above chance an action helps to predict some output."""
    remembers: bool
    """Whether the controller clearly has a state, such as an integral."""

    @property
    def is_blind(self) -> np.ndarray:
        return (self.share < LEAST_SIGNAL) & (self.effect < CLEAR)


def of(fit: Fit) -> Excitation:
    needed = max(8, OLDEST + fit.linear.depth)
    depth = next((n for n in fit.design.depths if n >= needed), fit.design.depths[-1])
    signals, radius = fit.history.signals, fit.interface.bounds.box.arrays[3]
    # A controller's law and the plant may both be curved, which would pass for a signal.
    moments, owners = _moments(fit.design, depth)
    every, effects = np.arange(len(owners)), []
    for column in range(signals, signals + len(radius)):
        # The oldest lags stay, as they hold the controller's state, and so the plant's far past.
        own = np.flatnonzero(owners == column)
        tested = own[: max(len(own) - OLDEST, 1)]
        found = evidence(moments, np.setdiff1d(every, tested), tested, signals)
        effects.append(found[fit.outputs].max(initial=0))
    sizes = _unexplained(moments, owners, signals, every) * fit.history.scale[signals:]
    shares = np.where(radius > 0, sizes / np.maximum(2 * radius, 1e-300), 1)
    return Excitation(shares, np.array(effects), _remembers(fit))


def _remembers(fit: Fit) -> bool:
    history, signals = fit.history, fit.history.signals
    design = Design(history, np.ones(history.rows.shape[1], bool), np.zeros(signals, bool))
    moments, owners = _moments(design, max(n for n in design.depths if n <= 4))
    every = np.arange(len(owners))
    present = every[(every <= signals) | (owners < 0)]
    static, dynamic = (_unexplained(moments, owners, signals, by) for by in (present, every))
    # With many signals, the past also stands in for a law that is too intricate for the fit.
    return signals <= 10 and bool((static > 1.5 * dynamic + 0.01).any())


def _moments(design: Design, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `bent_moments`, and each feature's column, which is -1 if it has none."""
    moments = design.bent_moments(design.steps(depth)[-MOST_STEPS:], depth)
    owners = np.full(len(moments) - design.history.signals, -1)
    owners[: design.size(depth)] = design.owners(depth)
    return moments, owners


def _unexplained(moments: Array, owners: Array, signals: int, by: Array) -> np.ndarray:
    """Return the root mean square [A] of each latest action's errors, given other features."""
    found = []
    for column in range(signals, owners.max() + 1):
        latest = int(np.argmax(owners == column))
        part, others = moments[np.ix_(*[[*range(len(owners)), latest]] * 2)], by[by != latest]
        error = squared_errors(part, others, solved(part, others, 1))[0]
        found.append(error / max(moments[0, 0] - len(others), 1))
    return np.sqrt(found)


def advice(fit: Fit, blind: np.ndarray) -> str:
    """Say why the log cannot tell, and which test signal to add to the blind [A] actions."""
    history, radius = fit.history, fit.interface.bounds.box.arrays[3]
    actions, steps = history.rows[:, history.signals :], history.steps
    moves = np.mean((actions[steps + 1] - actions[steps]) ** 2)
    # An action that takes n steps to cross its spread has moves of about a variance over n.
    hold = int(np.clip(actions.var() / max(moves, 1e-9) / 5, 2, 50))
    usual = history.scale[history.signals :] * (np.ptp(actions, 0) > 0)
    sizes = np.clip(usual / 2, 0.04 * radius, 0.2 * radius)[blind]
    names = np.array(action_names(fit.interface, fit.stated.action_names))[blind]
    listed = " and ".join(f"±{size:.2g} to {name}" for size, name in zip(sizes, names, strict=True))
    count, period = max(300 * hold, 2_000), fit.stated.period
    hours = f" ({count * period / 3_600:.3g} hours)" if period else ""
    return (
        f"The log cannot show what {' and '.join(names)} would do to the plant: the logged values "
        "are constant, or follow from the readings, as in a closed loop with too little "
        f"outside signal. Log {count:,} steps{hours} with a test signal: add {listed}, and draw "
        f"each sign anew every {hold} steps. Log the actions with that signal in them."
    )
