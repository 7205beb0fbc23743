"""Decides which `env_kwargs` training uses at each step. Evaluation stays on the final task."""

from trimtab.assembly.curriculum import stages_of
from trimtab.config.settings import RunSettings

SCHEDULED_SHARE = 0.5
"""The share of the horizon that the earlier stages take. The final task gets the rest."""


class Curriculum:
    def __init__(self, run: RunSettings) -> None:
        self.stages = stages_of(run.curriculum)
        self.promote_at, self._horizon = run.promote_at, run.horizon or 1

    @property
    def columns(self) -> list[str]:
        return ["stage"] * bool(self.stages) + ["stage_return"] * (self.promote_at is not None)

    def stage_at(self, step: int, reached: int) -> int:
        """Return the stage for this step, from 0. With `promote_at`, it is the one `reached`."""
        if self.promote_at is not None:
            return max(reached, 0)
        last = len(self.stages) - 1
        return max(min(int(last * step / (SCHEDULED_SHARE * self._horizon)), last), reached)

    def is_on_trial(self, stage: int) -> bool:
        return self.promote_at is not None and stage < len(self.stages) - 1
