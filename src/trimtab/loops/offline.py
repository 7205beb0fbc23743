"""The loop that learns from a dataset alone. A step is one update."""

import time
from collections.abc import Callable

import numpy as np

from trimtab.agent.actor_learner import ActorLearner, AgentState
from trimtab.assembly.machine.hardware import compiler_options
from trimtab.core.backend import jax
from trimtab.core.types import Array, ReplayState
from trimtab.loops.base import Report, Start

MOST_UPDATES = 100
"""The most updates in one compiled call, so that a signal is handled soon."""


class OfflineLoop:
    episodes_cut = 0

    def __init__(self, agent: ActorLearner, horizon: int, start: Start) -> None:
        self.counters, self._state = start.counters, start.state

        def advance(state: AgentState, first: Array, updates: Array) -> tuple[AgentState, Array]:
            state, sums = agent.learn_offline(state, first, updates, horizon)
            return state._replace(stores=ReplayState((), (), {})), sums  # Avoids copying the data.

        lowered = jax.jit(advance).lower(start.state, np.int32(0), np.int32(0))
        self._advance = lowered.compile(compiler_options(agent))

    def run(self, until: int, interrupted: Callable[[], object]) -> list[Report]:
        began, counters = time.perf_counter(), self.counters
        updates = min(until - counters.step, MOST_UPDATES)
        state, sums = self._advance(self._state, np.int32(counters.updates), np.int32(updates))
        self._state, sums = state._replace(stores=self._state.stores), np.array(sums)
        counters.step = counters.learned = counters.updates = counters.step + updates
        return [Report(sums=sums, learn_seconds=time.perf_counter() - began)]

    def state(self, lane: int, with_rows: bool = False) -> AgentState:
        return self._state

    def snapshot(self, lane: int) -> dict[str, np.ndarray]:
        return {}
