"""How many failed episodes a run outlasts."""

from trimtab.core.errors import EpisodeFailure, NotFinite, SimulatorError

START_STEPS = 250
"""This early, a NaN is a mistake and not bad luck. So is any failure before an episode ends."""
GRACE, SHARE, IN_A_ROW = 3, 0.1, 20


class FailureBudget:
    """It counts from this start of the run, so that one that was stopped can go on once mended."""

    def __init__(self) -> None:
        self._good = self._failed = self._in_a_row = 0

    def add_good(self, episodes: int) -> None:
        self._good, self._in_a_row = self._good + episodes, 0

    def spend(self, failure: EpisodeFailure, step: int) -> None:
        """Raises if the run should stop."""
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
