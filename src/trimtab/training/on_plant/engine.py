"""How a `trimtab.Agent` acts and learns with a model. `ReplayEngine` has the same methods."""

import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from trimtab.agent.actor_learner import AgentState
from trimtab.assembly.machine import hardware
from trimtab.assembly.setup import Setup
from trimtab.core.types import Weights
from trimtab.envs.simulators.base import Description, Outcome
from trimtab.envs.source import Source
from trimtab.loops.base import Counters, Start
from trimtab.policy.team import AnyPolicy
from trimtab.spaces.interface import Interface
from trimtab.training.checkpointing import CheckpointManager, RunState
from trimtab.training.on_plant import saving
from trimtab.training.on_plant.coach import Coach


class ModelEngine:
    def __init__(self, setup: Setup, description: Description, start: Start, device: Any) -> None:
        config, say = setup.config, partial(print, file=sys.stderr)
        self._coach = Coach(setup, description, config.build(Source), config.run.seed, say)
        self._pilot, self._device = self._coach.pilot, device
        self.lock, self._working = threading.RLock(), threading.RLock()
        self._round: Generator[np.ndarray | None, None, Callable[[], None]] | None = None
        if start.saved is not None:
            self._coach.restore(start.saved)

    @property
    def steps(self) -> int:
        return len(self._pilot.journal)

    @property
    def counters(self) -> Counters:
        return Counters(self.steps, self.steps, self.steps)

    @property
    def position(self) -> int:
        return self._pilot.position

    @property
    def baseline_action(self) -> np.ndarray:
        return np.asarray(
            self._pilot.journal[-1].reading[None, self._coach.interface.fields_size :]
        )

    def decide(self, reading: np.ndarray) -> np.ndarray:
        return self._pilot.decide(reading[0])

    def record(self, outcome: Outcome, applied: np.ndarray | None) -> None:
        self._pilot.record(outcome, None if applied is None else applied[0])

    def restart(self) -> None:
        self._pilot.position = 0

    def work(self) -> Iterator[np.ndarray | None]:
        """Go on with the round that has begun or is due, piece by piece."""
        coach = self._coach
        while True:
            with self._working, hardware.placed_on(self._device):
                if self._round is None:
                    is_last = coach.began < coach.horizon <= self.steps
                    if not coach.is_due(is_last):
                        return
                    self._round = coach.round(is_last)
                work, self._round = self._round, None  # One that raises is begun anew.
                try:
                    sums, self._round = next(work), work
                except StopIteration as done:
                    with self.lock:
                        done.value()
                    return
            yield sums

    @contextmanager
    def at_rest(self) -> Iterator[AgentState]:
        with self._working:
            yield self._coach.result.state

    def policy_weights(self) -> Weights | None:
        """Return None, as a policy's ranges are those of its model, and none of the plant's."""
        return None

    def policy(self, interface: Interface, about: dict[str, Any]) -> AnyPolicy:
        if caveat := self._coach.caveat:
            warnings.warn(caveat.capitalize(), stacklevel=3)
        return self._coach.result.policy(about | {"step": self.steps})

    def snapshot(self) -> Weights:
        return self._pilot.snapshot()

    def save(self, manager: CheckpointManager, state: AgentState, snapshot: Weights) -> None:
        snapshot = self._coach.snapshot(snapshot)
        steps, run_state = len(snapshot.get("journal/reward", ())), RunState()
        saving.announce(self._coach, manager, run_state)
        counters = Counters(steps, steps, steps)
        manager.save(saving.with_rows(self._coach, steps), counters, snapshot, run_state)
