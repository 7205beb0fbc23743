"""Changes what passes between a controller and its simulators, without the knowledge of either."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trimtab.envs.simulators.base import Outcome, Simulators
from trimtab.policy.baseline import Baseline


class Actuator:
    """Scales and delays the distance of actions [E, A] from `centers`, and adds any `kicks`.

    `centers` has the operating point [A] of each step, and its last row serves all later steps.
    """

    def __init__(
        self,
        centers: np.ndarray,
        gain: float = 1.0,
        delay: float = 0.0,
        kicks: dict[int, np.ndarray] | None = None,
    ) -> None:
        self._centers, self._gain, self._kicks = centers, gain, kicks or {}
        # Thiran's all-pass filter gives the fraction. Interpolating would also lower the gain.
        self._whole = max(int(delay - 0.5), 0)
        self._weight = (1 - delay + self._whole) / (1 + delay - self._whole)
        self._past: list[np.ndarray] = []

    def __call__(self, step: int, actions: np.ndarray) -> np.ndarray:
        center = self._centers[min(step, len(self._centers) - 1)]
        self._past.append(actions - center)
        newer, older = (self._past[max(step - self._whole - n, 0)] for n in (0, 1))
        self._late: np.ndarray = older + self._weight * (newer - self._late) if step else newer
        return np.asarray(center + self._gain * self._late + self._kicks.get(step, 0), np.float32)


class Tampering(NamedTuple):
    actuator: Actuator | None = None
    shift: Callable[[int], np.ndarray] | None = None
    """Gives what to add to the observed numbers [F] after so many steps."""
    is_over: Callable[[int, np.ndarray], bool] | None = None
    """Whether to cut the episode off after this step, at which the controller asked for this."""


class Tampered:
    """Simulators under a `tampering`, of which the first is watched.

    It keeps the episode's `commands` as the controller gave them, and under a shift the true values
    of the signals that are `followed`. A shifted reading gets its action from one of `baselines`.
    """

    def __init__(self, inner: Simulators, baselines: Callable[[int], list[Baseline]]) -> None:
        self._inner, self._make_baselines, self.tampering = inner, baselines, Tampering()
        self.description, self.count = inner.description, inner.count
        self.independent, self.gaps = inner.independent, inner.gaps
        self.commands: list[np.ndarray] = []
        self.followed: list[list[float]] = []

    def reset(self, indices: list[int], seeds: list[int]) -> np.ndarray | None:
        self.commands, self.followed = [], []
        self._baselines = self._make_baselines(1) if self.tampering.shift else []
        first = self._inner.reset(indices, seeds)
        return first if first is None else self._seen(first)

    def step(self, actions: np.ndarray, running: np.ndarray | None = None) -> Outcome:
        if running is not None and not running[0]:
            return self._inner.step(actions, running)
        (actuator, shift, is_over), step = self.tampering, len(self.commands)
        outcome = self._inner.step(actuator(step, actions) if actuator else actions, running)
        self.commands.append(actions[0].astype(float))
        if shift:
            frame, info, pairs = outcome.frame[0], outcome.info[0, 1:], self.description.follows
            self.followed.append([float(signal.offset(frame, info)) for signal, _ in pairs])
            outcome = outcome._replace(frame=self._seen(outcome.frame))
        if is_over and is_over(step, self.commands[-1]):
            outcome = outcome._replace(truncated=np.ones(self.count, bool))
        return outcome

    def close(self) -> None:
        self._inner.close()

    def _seen(self, readings: np.ndarray) -> np.ndarray:
        if not self.tampering.shift:
            return readings
        interface, step, seen = self.description.interface, len(self.commands), readings.copy()
        fields = seen[0, : interface.fields_size]
        fields += self.tampering.shift(step)
        for baseline in self._baselines:
            seen[0] = baseline.completed(fields, interface.observed(fields), not step)
        return seen
