"""When an off-policy learner updates."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from trimtab.core.fields import Needs, setting


@dataclass(frozen=True)
class UpdateSchedule:
    batch_size: int = setting(256, "Rows in each update.", least=1, most=2**20, common=True)
    updates_per_step: float = setting(
        1.0, "Updates for each transition; may be a fraction.", above=0, most=1_000
    )
    warmup: int = setting(1_000, "Transitions before the first update.", least=0, counts_steps=True)
    block: int = setting(
        1,
        "Steps of each environment between rounds of updates; 1 acts on the newest weights.",
        least=1,
        most=2**20,
    )
    overlap: bool = setting(
        False,
        "Step a Python simulator while learning, on weights that are one block older.",
        needs=Needs.SIMULATOR,
    )
    short_episodes: int | None = setting(
        None,
        "For a tenth of the budget, cut episodes at this length, in all copies of a Python "
        "simulator but the first. A vector environment is not cut.",
        least=1,
        needs=Needs.SIMULATOR,
    )
    offline: bool = setting(
        False,
        "Learn from demonstrations.load alone. Steps then count updates, or steps in a model.",
        needs=Needs.SIMULATOR | Needs.ONE_AGENT | Needs.CONTINUOUS,
    )
    model_based: bool = setting(
        False,
        "Learn in a model that is fitted to the logs, or between the plant's episodes.",
        needs=Needs.ONE_AGENT | Needs.CONTINUOUS,
    )

    @cached_property
    def _ratio(self) -> Fraction:
        # As a fraction 0.29 × 100 is 29, where floats would give 28.
        return Fraction(self.updates_per_step).limit_denominator(10**9)

    def updates_by(self, step: int) -> int:
        """Count all the updates that this many transitions have earned."""
        return max(step - self.warmup, 0) * self._ratio.numerator // self._ratio.denominator

    def most_updates(self, envs: int) -> int:
        """Return the most updates that one block can earn."""
        return math.ceil(self.block * envs * self._ratio)
