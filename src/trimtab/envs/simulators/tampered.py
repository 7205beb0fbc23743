"""Changes what passes between a controller and its simulators, without the knowledge of either."""

from collections.abc import Callable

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


class Tampered:
    """One episode of these simulators, with an actuator before them and a shift of their readings.

    `shift` gives what to add to the observed numbers [F] after so many steps, and `baseline` then
    acts on those. Of the first simulator it keeps the `commands` as the controller gave them, and
    under a shift the true values of the signals that are `followed`.
    """

    def __init__(
        self,
        inner: Simulators,
        actuator: Actuator | None = None,
        shift: Callable[[int], np.ndarray] | None = None,
        baseline: Baseline | None = None,
        is_over: Callable[[int, np.ndarray], bool] = lambda step, command: False,
    ) -> None:
        self._inner, self._actuator, self._shift = inner, actuator, shift
        self._baseline, self._is_over = baseline, is_over
        self.description, self.count = inner.description, inner.count
        self.independent, self.gaps = inner.independent, inner.gaps
        self.commands: list[np.ndarray] = []
        self.followed: list[list[float]] = []

    def reset(self, indices: list[int], seeds: list[int]) -> np.ndarray | None:
        first = self._inner.reset(indices, seeds)
        return first if first is None else self._seen(first)

    def step(self, actions: np.ndarray, running: np.ndarray | None = None) -> Outcome:
        if running is not None and not running[0]:
            return self._inner.step(actions, running)
        step, command = len(self.commands), actions[0].astype(float)
        sent = self._actuator(step, actions) if self._actuator else actions
        outcome = self._inner.step(sent, running)
        self.commands.append(command)
        if self._shift:
            frame, info, pairs = outcome.frame[0], outcome.info[0, 1:], self.description.follows
            self.followed.append([float(signal.offset(frame, info)) for signal, _ in pairs])
            outcome = outcome._replace(frame=self._seen(outcome.frame))
        if self._is_over(step, command):
            outcome = outcome._replace(truncated=np.ones(self.count, bool))
        return outcome

    def close(self) -> None:
        self._inner.close()

    def _seen(self, readings: np.ndarray) -> np.ndarray:
        if not self._shift:
            return readings
        interface, step, seen = self.description.interface, len(self.commands), readings.copy()
        seen[:, : interface.fields_size] += self._shift(step)
        if self._baseline:
            fields = seen[0, : interface.fields_size]
            seen[0] = self._baseline.completed(fields, interface.observed(fields), not step)
        return seen
