"""Watches how the first episodes of a run end. That costs no step, however long they are."""

from trimtab.core.errors import UsageError
from trimtab.envs.checks import faults
from trimtab.envs.checks.faults import Finding
from trimtab.envs.episodes import FIRST_ENDINGS, Ending
from trimtab.envs.simulators.base import Description

ENDINGS_FOR_LIMIT = 4


class EndingCheck:
    def __init__(self, endings: list[Ending], description: Description, longest: int) -> None:
        """`endings` grows as the run goes. `longest` is the longest episode of earlier trials."""
        self._endings, self._limit, self._longest = endings, description.limit, longest
        self._judged = FIRST_ENDINGS if description.interface.team else 0

    def __call__(self) -> list[Finding]:
        """New warnings. It raises for a fault that makes every result wrong."""
        before, self._judged = self._judged, max(self._judged, len(self._endings))
        if before < FIRST_ENDINGS <= self._judged:
            first, *later = (each.length for each in self._endings)
            for finding in faults.in_resets([max(first, self._longest), *later]):
                if finding.level == "error":
                    raise UsageError(str(finding))
        if before < ENDINGS_FOR_LIMIT <= self._judged:
            return list(faults.in_terminations(self._endings, self._limit))
        return []
