"""The changes that `auto` can make to a run, and the signs that call for each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from trimtab.adapt.evidence import Evidence
from trimtab.adapt.progress import EARLY, Progress
from trimtab.adapt.spread import SHARES, are_wide
from trimtab.config.request import Config
from trimtab.replay.returns import LONGEST
from trimtab.spaces.actions import Bounds
from trimtab.spaces.interface import Actions
from trimtab.spaces.observations import figure

DOING_WELL, DOING_BADLY = 0.6, 0.3
"""Levels of `Progress.attainment`."""
CERTAIN, LIKELY = 0.9, 0.7
"""Shares of an unexplained variance that the clock or the past explains."""
FINE_PACE, FINE_DRIFT = 0.025, 0.08
_HELD_NOISE = {"noise.hold": 32, "block": 32}


class Remedy(NamedTuple):
    name: str
    reason: str
    settings: dict[str, Any]
    """The first is the remedy itself. The others help it, if the user has left them open."""
    needs_trial: bool = True
    keeps_rows: bool = True
    """Whether the rows so far are worth learning from."""


@dataclass(frozen=True)
class Remedies:
    config: Config
    bounds: Actions
    evidence: Evidence
    progress: Progress

    def from_the_task(self, spread: Callable[[], tuple[str, float] | None]) -> Iterator[Remedy]:
        """Yield what the first rows call for, however well the run is doing."""
        if self.evidence.timed > CERTAIN:
            reason = "Rewards depend on the step's number, which the observation does not show"
            yield Remedy("clock", reason, {"clock": True, **self._to_the_end}, needs_trial=False)
        if self.evidence.pace < FINE_PACE and self._is_long:
            reason = "One step moves the observation very little"
            yield Remedy("pace", reason, self._slower, needs_trial=False, keeps_rows=False)
        yield from self.for_few_episodes()
        if found := spread():
            center, share = found
            reason = f"Random actions beyond {share:.1%} of the bounds do far worse than none"
            yield Remedy("focus", reason, _focus(center, share), keeps_rows=False)
        if self.evidence.hidden > CERTAIN:
            reason = "Earlier steps tell what the observation does not show"
            yield Remedy("memory", reason, self._memory)

    def for_few_episodes(self) -> Iterator[Remedy]:
        """Yield what may help where episodes are so long that no stall could be seen."""
        if self._is_long and self.evidence.drift < FINE_DRIFT:
            reason = "But for noise, one step moves the observation very little"
            yield Remedy("pace", reason, self._slower, keeps_rows=False)

    def for_a_stall(self) -> Iterator[Remedy]:
        """Yield what may help a run that has stopped improving, the likeliest first."""
        if fine := self.progress.feared:
            reason = f"Returns have stalled, perhaps for fear of a fine of {figure(fine)}"
            yield Remedy("boldness", reason, {"terminal_floor": 0.0})
        if isinstance(self.bounds, Bounds) and are_wide(self.bounds):
            for center in "zero", "middle":
                if (share := self.evidence.action_size(self.bounds.center(center))) < SHARES[0]:
                    reason = "Returns have stalled, and the actions use little of their bounds"
                    yield Remedy("finesse", reason, _focus(center, share), keeps_rows=False)
        # A fine at a deadline may show only once the policy has learned to save effort.
        if self.evidence.timed > LIKELY:
            reason = "Returns have stalled, and rewards depend on the step's number"
            yield Remedy("clock", reason, {"clock": True, **self._to_the_end})
        if (attainment := self.progress.attainment) >= DOING_WELL:
            return
        if self._is_long and self.progress.is_greedy:
            reason = "Returns have stalled, and the policy earns early at the cost of later"
            yield Remedy("horizon", reason, self._farther)
        elif self._is_long and attainment < DOING_BADLY:
            yield Remedy("horizon", "Returns have stalled, and episodes are long", self._farther)
        if attainment < DOING_BADLY or self.evidence.hidden > LIKELY:
            reason = "Returns have stalled, and the observation may hide something"
            yield Remedy("recall", reason, self._memory)

    @property
    def _is_long(self) -> bool:
        return self.progress.longest > 1.5 * EARLY

    @property
    def _farther(self) -> dict[str, Any]:
        """A horizon as long as an episode, and the longer actions and returns that can span it."""
        summed = min(self.progress.longest // 10, 25)
        held = max(self.config["decide_every"], 4)
        return {"discount": self._discount, **self._held(held, summed)} | _HELD_NOISE

    @property
    def _slower(self) -> dict[str, Any]:
        """Some sixty decisions in an episode, and a horizon as long as that."""
        held = min(max(self.progress.longest // 60, 4), 50)
        return self._held(held, 25) | {"discount": self._discount}

    @property
    def _discount(self) -> float:
        return round(1 - 1 / min(max(self.progress.longest, 1_000), 5_000), 4)

    def _held(self, steps: int, summed: int) -> dict[str, int]:
        """Hold actions and sum rewards for about so many steps, around whichever was given."""
        config = self.config
        if "decide_every" not in config["adapt"]:
            steps = config["decide_every"]
        if "n_step" not in config["adapt"]:
            steps = min(steps, LONGEST // config["n_step"])
        return {"decide_every": steps, "n_step": max(summed // steps, 1)}

    @property
    def _to_the_end(self) -> dict[str, Any]:
        return self._farther if self._is_long else {}

    @property
    def _memory(self) -> dict[str, Any]:
        is_short = self.config["n_step"] * self.config["decide_every"] < 3
        return {"memory": True} | ({"n_step": 3} if is_short else {})


def _focus(center: str, share: float) -> dict[str, Any]:
    return {"focus.scale": round(max(share, SHARES[-1]) / 5, 4), "focus.on": center}
