"""Decides how many failed episodes a run tolerates before it stops."""

from trimtab.core.errors import EpisodeFailure, NotFinite, SimulatorError

START_STEPS = 250
"""Before this step, a NaN stops the run at once, as does any failure until an episode has ended."""
GRACE, SHARE, IN_A_ROW = 3, 0.1, 20


class FailureBudget:
    """Counts failed episodes. The count restarts on resume, so that a repaired run can continue."""

    def __init__(self) -> None:
        self._good = self._failed = self._in_a_row = 0

    def add_good(self, episodes: int) -> None:
        self._good, self._in_a_row = self._good + episodes, 0

    def spend(self, failure: EpisodeFailure, step: int) -> None:
        """Count a failure, and raise if the run should stop."""
        is_nan = any(isinstance(cause, NotFinite) for cause in failure.causes.values())
        if step < START_STEPS and (is_nan or not self._good):
            raise failure
        self._failed += len(failure.causes)
        self._in_a_row += 1
        episodes = self._good + self._failed
        if self._failed > GRACE + SHARE * episodes or self._in_a_row >= IN_A_ROW:
            raise SimulatorError(
                f"{failure}. That is too many failures: {self._failed:,} of {episodes:,} episodes"
            ) from failure
