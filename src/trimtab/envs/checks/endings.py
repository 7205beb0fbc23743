"""Watches how the first episodes of a run end. That costs no step, however long they are."""

from trimtab.core.errors import UsageError
from trimtab.envs.checks import faults
from trimtab.envs.checks.faults import Finding
from trimtab.envs.episodes import FIRST_ENDINGS, Ending
from trimtab.envs.simulators.base import Description


class EndingCheck:
    def __init__(
        self, endings: list[Ending], description: Description, longest: int, has_clock: bool
    ) -> None:
        """Watch `endings`, a list that the run extends. The other facts are from earlier trials."""
        self._endings, self._limit, self._longest = endings, description.limit, longest
        self._judged = FIRST_ENDINGS if description.interface.team else 0
        self._watches_limit = not has_clock

    def __call__(self) -> list[Finding]:
        """Return any new warnings, or raise for a fault that makes every result wrong."""
        if len(self._endings) <= self._judged:
            return []
        self._judged, found = len(self._endings), list[Finding]()
        if self._watches_limit:
            found += faults.in_terminations(self._endings, self._limit)
            self._watches_limit = not found
        if self._judged == FIRST_ENDINGS:
            found += faults.in_resets(self._endings, self._longest)
        for finding in found:
            if finding.level == "error":
                raise UsageError(str(finding))
        return found
