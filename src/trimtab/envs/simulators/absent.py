"""Takes the place of simulators in a run that has only logs."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.envs.simulators.base import Description


@dataclass
class NoSimulators:
    description: Description
    count: int = 1
    independent: bool = True
    gaps: bool = False

    def reset(self, indices: list[int], seeds: list[int]) -> NoReturn:
        raise UsageError("The run has no simulator.")

    def step(self, actions: np.ndarray, running: np.ndarray | None = None) -> NoReturn:
        self.reset([], [])

    def close(self) -> None: ...
