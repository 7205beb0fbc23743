"""Simulators as the network of a policy with a `Control` meets them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trimtab.envs.simulators.base import Description, Outcome
from trimtab.envs.simulators.local import LocalSimulators
from trimtab.policy.baseline import Baseline
from trimtab.spaces.control import Control


class ControlledSimulators(LocalSimulators):
    """Frames get the control's features, and what is sent is the network's output.

    Replaying an episode brings the control's state back, so a checkpoint holds none of it.
    """

    def __init__(
        self,
        control: Control,
        baseline: Callable[[], Baseline],
        envs: Sequence[Any],
        description: Description,
        *options: Any,
    ) -> None:
        interface = replace(description.interface, control=control)
        super().__init__(envs, replace(description, interface=interface), *options)
        self._control, self._states = control, control.start(self.count)
        self._baselines = [baseline() for _ in envs] if control.residual else []
        self._features = np.zeros((self.count, control.size), np.float32)
        self._numbers = slice(
            interface.layout.privileged, interface.layout.privileged + control.numbers
        )

    def step(self, actions: np.ndarray, running: np.ndarray | None = None) -> Outcome:
        applied = np.zeros(actions.shape, np.float32)
        for n in range(self.count) if running is None else np.flatnonzero(running).tolist():
            applied[n] = self._control.act(self._states[n], self._features[n], actions[n])
        return super().step(applied, running)

    def _frame(self, index: int, observation: Any) -> np.ndarray:
        frame, state = super()._frame(index, observation), self._states[index]
        if not self._elapsed[index]:
            state[:] = 0
            if self._baselines:
                self._baselines[index].reset()
        baseline = self._baselines[index](observation) if self._baselines else None
        self._features[index] = self._control.observe(state, frame[self._numbers], baseline)
        return np.concatenate([frame, self._features[index]])
