"""A memory of fixed filters, which needs no sequences in replay and suits every learner."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.fields import setting
from trimtab.core.types import Array, namespace
from trimtab.spaces.stage import Stage, State

MOST_FILTERS = 100


@dataclass(frozen=True)
class Filters(Stage):
    """A cascade of low-pass filters. It appends how far each filter's input is from its output."""

    memory: bool = setting(
        False, "Let the policy see its past, for dead time and hidden states.", shapes_weights=True
    )
    rates: tuple[float, ...] = (1.0, 1.0, 0.4, 0.15, 0.04)
    """Each filter follows the one before at its rate, so they lag by 1, 2, 4.5, 11 and 36 steps."""

    switch = "memory"

    @property
    def sizes(self) -> dict[str, int]:
        return {"filters": self.signals * len(self.rates)}

    @property
    def sources(self) -> tuple[int, ...]:
        return tuple(range(self.signals)) * len(self.rates)

    def check(self) -> None:
        if not (0 < len(self.rates) <= MOST_FILTERS and all(0 <= n <= 1 for n in self.rates)):
            raise UsageError(f"memory needs 1 to {MOST_FILTERS} rates from 0 to 1.")

    def observe(self, state: State, signals: Array) -> tuple[Array, State]:
        xp = namespace(signals)
        at_rest = xp.concatenate([signals] * len(self.rates), axis=-1)
        outputs = xp.where(state["started"] > 0, state["filters"], at_rest)
        changes = xp.concatenate([signals, outputs[..., : -self.signals]], axis=-1) - outputs
        moved = outputs + self._rates * changes
        return xp.concatenate([signals, changes], axis=-1), {"filters": moved}

    @cached_property
    def _rates(self) -> np.ndarray:
        return np.repeat(np.array(self.rates, np.float32), self.signals)

    def __str__(self) -> str:
        return "memory"
