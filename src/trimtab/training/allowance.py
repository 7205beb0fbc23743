"""Shares the budget of an instance, which may be a real plant, between training and judging."""

import math

from trimtab.config.settings import RunSettings
from trimtab.envs.simulators.base import Description
from trimtab.training.checkpointing import RunState

DURING, AT_THE_END = 0.1, 0.2
"""The largest shares of the budget that evaluations take by default: in training, and after it."""
CONTROLLERS = 5
"""The verdict takes the steps of up to this many evaluations."""


class Allowance:
    """Counts the steps that an instance takes outside training. Other simulators' are free."""

    def __init__(
        self,
        run: RunSettings,
        run_state: RunState,
        instance: Description | None,
        is_borrowed: bool,
        is_thrifty: bool,
    ) -> None:
        """Evaluations use the instance if `is_borrowed`, and wait for budget if `is_thrifty`."""
        self._run, self._run_state, self._instance = run, run_state, instance
        self._is_limited = bool(instance and is_borrowed and run.steps)
        self._is_thrifty, self._earlier = is_thrifty, run_state.spent

    @property
    def spent(self) -> int:
        if self._instance is None:
            return 0
        repeat = self._instance.interface.action_repeat
        return self._earlier + math.ceil(self._instance.meter.steps / repeat)

    @property
    def training_end(self) -> float:
        """The step at which training stops, leaving enough for the last evaluation."""
        steps = self._run.steps or math.inf
        kept = 0.0
        if self._is_limited and self.episode <= steps / 2:
            kept = max(min(AT_THE_END * steps, CONTROLLERS * self._cost), self.episode)
        return steps - self.spent - math.ceil(kept)

    @property
    def episode(self) -> float:
        """The most steps that an episode is expected to take."""
        limit = self._instance and self._instance.limit
        return self._run_state.longest or limit or self._run.eval_max_steps

    def left(self, step: int) -> float:
        """Return how many steps evaluations may still take."""
        return (self._run.steps or 0) - step - self.spent if self._is_limited else math.inf

    def affords_evaluation(self, step: int) -> bool:
        if not (self._is_limited and self._is_thrifty):
            return True
        return self.spent + self._cost <= DURING / (1 - DURING) * step

    @property
    def _cost(self) -> float:
        return self._run.eval_episodes * self.episode
