"""Finds the observed numbers that are setpoints, and that step with no warning.

Such steps are rare and costly. A critic that tries to foresee them learns only noise, and a policy
then upsets the plant, as the next step seldom comes while it is still recovering from the last.
"""

from contextlib import suppress

import numpy as np

from trimtab.core.errors import EpisodeFailure
from trimtab.envs.checks.trials import Trials
from trimtab.envs.simulators.base import Simulators
from trimtab.spaces.signals import Signal

MOST_CHANGES = 0.1
"""The share of steps in which a setpoint may change."""


def find_setpoints(
    simulators: Simulators, signals: list[Signal], steps: int, stated: list[int] | None
) -> list[Signal]:
    """Find setpoints by playing the same episodes twice, with different random actions."""
    trials, columns = Trials(simulators), [signal.column for signal in signals]
    befores, afters, rewards = list[np.ndarray](), list[np.ndarray](), list[float]()
    is_outside = np.ones(len(signals), bool)
    with suppress(EpisodeFailure):
        while (left := steps - len(rewards)) > 0:
            seed = len(befores)
            one, other = (trials.play(seed, trials.random(2 * seed + n), left) for n in (0, 1))
            common = min(len(one.frames), len(other.frames))
            is_outside &= (one.frames[:common] == other.frames[:common]).all(0)[columns]
            values = one.frames[:, columns] + np.array([signal.origin for signal in signals])
            befores.append(values[:-1])
            afters.append(values[1:])
            rewards += one.rewards.tolist()
    if not rewards:
        return []
    steps_seen = np.concatenate(befores), np.concatenate(afters), np.array(rewards)
    return among(signals, *steps_seen, stated, is_outside)


def among(
    signals: list[Signal],
    before: np.ndarray,
    after: np.ndarray,
    rewards: np.ndarray,
    stated: list[int] | None,
    is_outside: np.ndarray | None = None,
) -> list[Signal]:
    """Pick out the setpoints by the signals' values [N, S] before and after N steps.

    `is_outside` [S] marks the signals that no action moves. `stated` has the columns that the user
    has named as setpoints. Without it, the rewards decide.
    """
    changes = (before != after).mean(0)
    is_outside = changes <= MOST_CHANGES if is_outside is None else is_outside
    if (changes[is_outside] > MOST_CHANGES).any():
        return []  # That may be a clock or a forecast, by which steps can be foreseen.
    stepping = np.flatnonzero(is_outside & (changes > 0))
    if stated is not None:
        return [signals[n] for n in stepping if signals[n].column in stated]
    return [
        signals[n]
        for n in stepping
        if any(_is_followed(before[:, n], y, rewards) for y in after.T[~is_outside])
    ]


def _is_followed(target: np.ndarray, measured: np.ndarray, rewards: np.ndarray) -> bool:
    """Tell whether rewards fall with the distance to `target`, more than to a constant."""

    def unexplained(by: np.ndarray) -> float:
        ranks = np.stack([-abs(measured - by), rewards]).argsort(kind="stable").argsort()
        return 1 - np.corrcoef(ranks.astype(float))[0, 1]

    return unexplained(target) < min(0.7, 0.8 * unexplained(target.mean()))
