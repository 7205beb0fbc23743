"""The training episodes of a set of simulators: their seeds, ends, totals and exact resumption."""

import json
import operator
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from trimtab.agent.team import AnyAgent
from trimtab.core.errors import EpisodeFailure, TrimtabError, UsageError
from trimtab.core.randomness import Stream, episode_seed
from trimtab.core.trees import assign
from trimtab.core.types import Array
from trimtab.envs.episodes import FIRST_ENDINGS, Ending, Totals
from trimtab.envs.remaking import Remakable
from trimtab.envs.simulators.base import Outcome, Simulators
from trimtab.loops.change_check import ChangeCheck, packed, unpacked
from trimtab.loops.collector import Collector, Decision
from trimtab.nets.kernels.routine import NEVER, Routine
from trimtab.spaces.interface import Interface

JOURNAL_STEPS = 100_000
"""The longest episode that can be replayed. The bound keeps memory flat when none ever ends."""


class EpisodeRunner:
    def __init__(
        self,
        simulators: Simulators,
        agent: AnyAgent,
        interface: Interface,
        seed: int,
        outside: Callable[..., Any] = operator.call,
    ) -> None:
        """Make each call to the simulators through `outside`, during which the run can be saved."""
        self.simulators, self._seed, count = simulators, seed, simulators.count
        self._interface = interface
        self._outside, self.change_check = outside, ChangeCheck(self._interface.reading_size)
        self.collector = Collector(agent, self._interface, Outcome.of(simulators), outside)
        self.observation, self.position = self.collector.observation, self.collector.position
        self._totals = Totals.zeros(count, simulators.description, np.float64)
        after = 0 if agent.c_kernels else NEVER
        self._adding = Routine(_add_up, self._totals, self.collector.outcome, after=after)
        self._episode = np.arange(count)
        self._began = np.full(count, time.perf_counter())
        self._journal: deque[np.ndarray] = deque(maxlen=JOURNAL_STEPS)
        # Resets wait for the next step, so that the simulators can be borrowed between episodes.
        self._waiting = list(range(count))
        self._behind: np.ndarray | None = None
        """[E] the simulators that have yet to make this step, after a failure."""
        self.first_endings: list[Ending] = []
        """How the first episodes of environment 0 ended."""
        self.changes: dict[str, Any] = {}
        """The changes to `env_kwargs` for episodes that have yet to begin."""
        self._began_with = [self.changes] * count

    def change(self, env_kwargs: dict[str, Any]) -> None:
        try:  # Through JSON and back, so that a continued run passes just the same.
            text = json.dumps(env_kwargs, default=lambda value: value.tolist())
        except (TypeError, AttributeError):
            raise UsageError(f"set_env takes numbers, text and lists, got {env_kwargs}") from None
        self.changes = self.changes | json.loads(text)

    def start_episodes(self) -> None:
        """Reset the simulators whose last episode has ended."""
        if self._waiting:
            seeds = self._seeds(self._waiting)
            self._apply_changes()
            frames = self._outside(self.simulators.reset, self._waiting, seeds)
            if frames is None:
                self.position[self._waiting] = -1
            else:
                self.collector.stages.begin(self._waiting, frames)
                if self._waiting[0] == 0 and self.simulators.independent:
                    self.change_check.begin(seeds[0], frames[0], self.changes)
            self._began[self._waiting] = time.perf_counter()
            self._waiting = []

    def step(self, decision: Decision) -> np.ndarray | None:
        """Fills in the block's next row. Returns a table of the episodes that ended.

        If a simulator fails, all is left as it was before the step. After `abandon`, the same
        step can be made again, and only the failed ones take it, in their next episodes.
        """
        actions = decision.applied
        try:
            outcome = self._outside(self.simulators.step, actions, self._behind)
        except EpisodeFailure as failure:
            self._behind = np.isin(range(len(actions)), list(failure.causes))
            raise
        self._behind = None
        self._journal.append(output := decision.output.copy())
        self.change_check.add(output, outcome)
        self.collector.record(decision, outcome)
        has_ended = self._adding()
        if self.simulators.gaps:
            fresh = self.position == 0
            self.collector.stages.begin(fresh, outcome.frame[fresh])
            assign(self._totals, self._totals.without(fresh))
        return self._finish(outcome) if has_ended else None

    def abandon(self, failure: EpisodeFailure) -> None:
        """End the failed episodes at their last good step, and never start them again."""
        failed = np.isin(range(self.simulators.count), list(failure.causes))
        self._episode[failed & (self.position <= 0)] += self.simulators.count
        self.cut(failed)

    def cut(self, chosen: np.ndarray) -> None:
        """End the chosen [E] episodes as if they were truncated."""
        self._episode[chosen & (self.position > 0)] += self.simulators.count
        self.position[chosen] = 0
        assign(self._totals, self._totals.without(chosen))
        self._waiting = sorted({*self._waiting, *np.flatnonzero(chosen).tolist()})
        for _ in range(len(self._journal) - max(self.position.max(), 0)):
            self._journal.popleft()

    def snapshot(self) -> dict[str, np.ndarray]:
        shape = (-1, self.simulators.count, self._interface.bounds.sent_size)
        return {
            "observation": self.observation,
            "position": self.position,
            "episode": self._episode,
            "journal": np.array(self._journal, np.float32).reshape(shape),
            "changes": packed([self.changes, *self._began_with] * bool(self.changes)),
            **self._totals._asdict(),
            **self.change_check.snapshot(),
        }

    def restore(self, saved: dict[str, np.ndarray]) -> int:
        """Replay the saved episodes. Return how many came out differently, and were cut."""
        self.observation[...] = saved["observation"]
        self.position[...] = saved["position"]
        self._episode[...] = saved["episode"]
        assign(self._totals, [saved[name] for name in Totals._fields])
        self._journal.extend(saved["journal"])
        if changes := unpacked(saved.get("changes", packed([]))):
            self.changes, *self._began_with = changes
        self._waiting = []
        running = self.position > 0
        try:
            replayed = self._outside(self._replay, running & (self.position <= len(self._journal)))
        except EpisodeFailure:
            replayed = np.zeros_like(running)
        self.cut(~replayed)
        return int((running & ~replayed).sum())

    def _replay(self, chosen: np.ndarray) -> np.ndarray:
        """Play the chosen [E] episodes again, which also brings back the state of the stages.

        Return which of them reach their saved observation and return.
        """
        if not (self.simulators.independent and chosen.any()):
            return np.zeros_like(chosen)
        indices = np.flatnonzero(chosen).tolist()
        stages, saved, returns = (
            self.collector.stages,
            self.observation.copy(),
            np.zeros(len(chosen)),
        )
        self._remake(indices)
        frames = self.simulators.reset(indices, self._seeds(indices))
        assert frames is not None
        stages.begin(indices, frames)
        for done, outputs in enumerate(self._journal):
            # All episodes end at the journal's end, so each joins in at its own length from there.
            running = chosen & (self.position >= len(self._journal) - done)
            outcome = self.simulators.step(actions := stages.act(outputs), running)
            self.simulators.description.meter.steps += self._interface.action_repeat
            stages.advance(actions, outcome.frame, running)
            returns[running] += outcome.reward[running]
            chosen = chosen & ~(running & (outcome.terminated | outcome.truncated))
        stages.recall(saved)
        same = (saved == self.observation).all(1) & (returns == self._totals.reward)
        return np.logical_and(chosen, same)

    def _apply_changes(self) -> None:
        before = list(self._began_with)
        for index in self._waiting:
            self._began_with[index] = self.changes
        try:
            self._outside(self._remake, self._waiting)
        except TrimtabError:  # Saved with such changes, the run could never go on.
            self.changes, self._began_with = before[self._waiting[0]], before
            raise

    def _remake(self, indices: list[int]) -> None:
        if self.changes and isinstance(self.simulators, Remakable):
            for index in indices:
                self.simulators.remake([index], self._began_with[index])

    def _finish(self, outcome: Outcome) -> np.ndarray:
        ended = outcome.terminated | outcome.truncated
        seconds = time.perf_counter() - self._began
        table: np.ndarray = self._totals.table(outcome, self.position, seconds)[ended]
        if ended[0] and len(self.first_endings) < FIRST_ENDINGS:
            flags = bool(outcome.terminated[0]), bool(outcome.truncated[0])
            self.first_endings.append(Ending(int(self.position[0]), *flags))
        self.cut(ended)
        return table

    def _seeds(self, indices: list[int]) -> list[int]:
        stream = Stream.TRAINING_EPISODES
        return [episode_seed(self._seed, stream, int(self._episode[index])) for index in indices]


def _add_up(_: int, totals: Totals, outcome: Outcome) -> Array:
    """Add a step to the totals, and return whether it has ended any episode."""
    assign(totals, totals.after(outcome))
    return (outcome.terminated | outcome.truncated).any()
