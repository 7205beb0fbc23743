"""What the host loop and the device loop have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from trimtab.agent.actor_learner import AgentState
from trimtab.agent.team import AnyAgent
from trimtab.core.errors import RunError, TrimtabError
from trimtab.core.types import Clock


@dataclass
class Counters:
    step: int = 0
    """Transitions collected."""
    learned: int = 0
    """Transitions in the blocks that have been learned from."""
    tick: int = 0
    """Steps of each environment in those blocks."""
    updates: int = 0
    origin: int = 0
    """The step at which the agent's warm-up began. A challenger's begins later than the run."""

    def clock(self, horizon: int) -> Clock:
        progress = np.float32(min(self.learned / horizon, 1))
        return Clock(np.int32(self.tick), np.int32(self.updates), progress)

    def close_block(self, agent: AnyAgent) -> int:
        """Count the block that ends at `step` as learned, and return how many updates are due."""
        updates = agent.updates_between(self.learned - self.origin, self.step - self.origin)
        self.learned = self.step
        self.tick += agent.block
        self.updates += updates
        return updates


class Start(NamedTuple):
    """The state from which one seed starts or resumes."""

    seed: int
    state: AgentState
    counters: Counters
    saved: dict[str, np.ndarray] | None
    """The loop's own `snapshot`, if the run is being continued."""


class Report(NamedTuple):
    """What one seed did in a call to `Loop.run`."""

    episodes: np.ndarray | None = None
    """A table of the episodes that ended."""
    sums: np.ndarray | None = None
    collect_seconds: float = 0.0
    learn_seconds: float = 0.0
    failure: str | None = None
    failed_episodes: Sequence[TrimtabError] = ()
    """The error of each episode that failed without stopping the run."""

    def require_sound(self, metrics: Sequence[str], step: int) -> None:
        """Raise a RunError that names the first cause, if anything was not finite."""
        broken = [] if self.sums is None else np.flatnonzero(~np.isfinite(self.sums)).tolist()
        # Report the earliest cause: a NaN spreads from the simulator to a loss, then to an action.
        if self.failure and not (broken and "action" in self.failure):
            raise RunError(self.failure)
        if broken:
            raise RunError(
                f"Training diverged by step {step:,}: {metrics[broken[0]]} "
                "is the first value that is not finite. Resume with a lower --learning-rate, or "
                "with --max-grad-norm 1"
            )


class Loop(Protocol):
    """Trains one or more seeds in lockstep. A seed's index is its lane."""

    counters: Counters
    episodes_cut: int
    """How many unfinished episodes could not be restored from the checkpoint."""

    def run(self, until: int, interrupted: Callable[[], object]) -> list[Report]:
        """Train toward step `until`. The call may return early, which does not affect learning."""

    def state(self, lane: int, with_rows: bool = False) -> AgentState: ...

    def snapshot(self, lane: int) -> dict[str, np.ndarray]:
        """Return what the loop needs, besides the agent's state, to resume exactly."""
