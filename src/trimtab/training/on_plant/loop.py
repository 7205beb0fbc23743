"""The loop of a run that learns between its plant's episodes. A step is one of the plant."""

import time
from collections.abc import Callable

import numpy as np

from trimtab.agent.actor_learner import AgentState
from trimtab.core.errors import EpisodeFailure, TrimtabError
from trimtab.core.randomness import Stream, episode_seed
from trimtab.core.types import Transition, Weights
from trimtab.envs.episodes import Totals
from trimtab.envs.simulators.base import Outcome, Simulators
from trimtab.loops.base import Report, Start
from trimtab.loops.failures import FailureBudget
from trimtab.monitor.interruption import Interruption
from trimtab.spaces.interface import Interface
from trimtab.store.trees import fill, flatten
from trimtab.training.checkpointing import CheckpointManager, RunState
from trimtab.training.on_plant import saving
from trimtab.training.on_plant.coach import Coach
from trimtab.training.on_plant.judging import Trial


class PlantLoop:
    def __init__(
        self,
        coach: Coach,
        plant: Simulators,
        start: Start,
        checkpoints: CheckpointManager,
        interruption: Interruption,
        on_step: Callable[[Interface, int, Transition, np.ndarray], None] | None,
    ) -> None:
        self.counters, self._coach, self._pilot = start.counters, coach, coach.pilot
        self._plant, self._checkpoints = plant, checkpoints
        self._interruption, self._on_step, self._failures = interruption, on_step, FailureBudget()
        self._totals = Totals.zeros(1, plant.description, np.float64)
        self._episodes, self._reading, self._began = 0, np.zeros(0), time.perf_counter()
        self._sums: np.ndarray | None = None
        self.episodes_cut = 0 if start.saved is None else self._restore(start.saved)

    @property
    def trials(self) -> list[Trial]:
        return self._coach.trials

    def closing_line(self) -> str:
        return self._coach.closing_line()

    def run(self, until: int, interrupted: Callable[[], object]) -> list[Report]:
        """Take one step, so that the run can attend to a round that falls due."""
        began, pilot, outside = time.perf_counter(), self._pilot, self._interruption.outside
        try:
            if not pilot.position:
                self._episodes += 1
                self._reading, self._began = self._reset(), began
            applied, position = pilot.decide(self._reading)[None], pilot.position
            outcome = outside(self._plant.step, applied)
        except EpisodeFailure as failure:
            self._failures.spend(failure, self.counters.step)
            pilot.position = 0
            return [Report(failed_episodes=list(failure.causes.values()))]
        except TrimtabError as error:
            raise type(error)(f"At step {self.counters.step + 1:,}, {error}") from error
        pilot.record(outcome)
        self.counters.step = self.counters.learned = self.counters.tick = len(pilot.journal)
        self._tell(applied, outcome, position)
        self._reading, now = outcome.frame[0].copy(), time.perf_counter()
        self._totals = self._totals.without(np.array([not position])).after(outcome)
        table = None
        if not pilot.position:
            table = self._totals.table(
                outcome, np.array([position + 1]), np.array([now - self._began])
            )
            self._failures.add_good(1)
        sums, self._sums = self._sums, None
        return [Report(table, sums, now - began)]

    def attend(self, run_state: RunState, is_last: bool) -> None:
        """Make a round if one is due. A signal may break it off, and it is then made again."""
        if not self._coach.is_due(is_last):
            return
        work = self._coach.round(is_last)
        with run_state.timing("learn"):
            while True:
                self._interruption.check()
                try:
                    self._sums = self._interruption.outside(next, work)
                except StopIteration as done:
                    self._interruption.is_sound = False
                    done.value()
                    break
        saving.announce(self._coach, self._checkpoints, run_state)

    def state(self, lane: int, with_rows: bool = False) -> AgentState:
        coach = self._coach
        return saving.with_rows(coach, self.counters.step) if with_rows else coach.result.state

    def snapshot(self, lane: int) -> Weights:
        own = {"totals": self._totals, "episodes": np.array(self._episodes)}
        return self._coach.snapshot(self._pilot.snapshot()) | flatten(own)

    def _reset(self) -> np.ndarray:
        seed = episode_seed(self._coach.seed, Stream.TRAINING_EPISODES, self._episodes - 1)
        readings = self._interruption.outside(self._plant.reset, [0], [seed])
        assert readings is not None
        return np.array(readings[0])

    def _tell(self, applied: np.ndarray, outcome: Outcome, position: int) -> None:
        if self._on_step:
            interface = self._coach.interface
            before, after = (
                x[:, : interface.fields_size] for x in (self._reading[None], outcome.frame)
            )
            ends = outcome.terminated, outcome.truncated, np.array([position])
            row = Transition(before, applied, outcome.reward, after, *ends, outcome.info)
            self._on_step(interface, self.counters.step, row, applied)

    def _restore(self, saved: Weights) -> int:
        """Play the running episode again for as long as the plant repeats it. Return 1 if not."""
        self._coach.restore(saved)
        self._totals, self._episodes = fill(self._totals, saved, "totals/"), int(saved["episodes"])
        if not (steps := self._pilot.journal.running(self._pilot.position)):
            return 0
        try:
            self._reading = self._reset()
            for step in steps:
                if not np.array_equal(self._reading, step.reading):
                    break
                outcome = self._interruption.outside(self._plant.step, step.applied[None])
                self._plant.description.meter.steps += 1
                self._reading = outcome.frame[0].copy()
            else:
                if np.array_equal(self._reading, steps[-1].next_reading):
                    return 0
        except EpisodeFailure:
            pass
        self._pilot.position = 0
        return 1
