"""The part of a `trimtab.Agent` that its control thread and a learning thread share."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from trimtab.agent.team import AnyAgent
from trimtab.assembly.machine import hardware
from trimtab.core.trees import assign
from trimtab.core.types import Transition, Tree
from trimtab.loops.base import Counters, Start
from trimtab.loops.train_step import TrainStep

MOST_SPARE_PLANS = 64


class Backlog:
    """Holds the blocks that wait for learning, and the plan that acting follows.

    An update donates the agent's state, so no plan can be made while one runs. The learning thread
    therefore makes spare plans first, and acting takes those in turn and never waits.
    """

    def __init__(self, agent: AnyAgent, start: Start, horizon: int, device: Any) -> None:
        self._agent, self._horizon, self._device = agent, horizon, device
        self.counters = start.counters
        self.train_step = TrainStep(agent, start.state, start.counters, horizon)
        self.train_step.compiling.result()
        self.plan: Tree = copy.deepcopy(self.train_step.plan)
        self.blocks: list[Transition] = []
        self.lock = threading.RLock()
        """Guards `plan` and `blocks`. It is never held during an update."""
        self._state_lock, self._queue = threading.Lock(), threading.Lock()
        self._spares: list[Tree] | None = None
        """The plans for blocks that arrive during an update, or None if no update is running."""
        self._arrived = 0
        """How many blocks were added during the latest update."""
        self._is_stale = False
        """Whether `plan` is still that of the last block."""
        self._learns_at_once = False
        """Whether `learn` came between the last block and the next action, and so will again."""

    @contextmanager
    def between_updates(self) -> Iterator[None]:
        """Wait for any update to end, and give the caller sole use of the state and counters."""
        with self._queue:  # Otherwise a thread that never pauses learning would starve the rest.
            self._state_lock.acquire()
        try:
            with hardware.placed_on(self._device):
                yield
        finally:
            self._state_lock.release()

    def add(self, block: Transition) -> None:
        """Queue a full block, and give the next one fresh random numbers. Hold `lock`."""
        self.blocks.append(block)
        if self._spares is None:
            self._is_stale = True
            if not self._learns_at_once:  # Otherwise that update will bring the plan.
                self.refresh()
            return
        if self._spares:
            assign(self.plan, self._spares[self._arrived % len(self._spares)])
        self._arrived += 1

    def refresh(self) -> None:
        """Make the plan for the next block, unless an update brings it. Hold `lock`."""
        if self._is_stale and self._spares is None:
            assign(self.plan, self._planned(len(self.blocks)))
            self._learns_at_once = self._is_stale = False

    def learn(self, is_concurrent: bool) -> np.ndarray:
        """Learn from the oldest block, and return the metric sums. Call `finish` after it."""
        with self.lock:
            if is_concurrent:
                self.refresh()
            self._learns_at_once = not is_concurrent and len(self.blocks) == 1
            spares: list[Tree] = []
            wanted, ahead = min(2 * self._arrived + 2, MOST_SPARE_PLANS), len(self.blocks)
            self._spares, self._arrived = spares, 0
        for n in range(wanted if is_concurrent and not self._agent.learner.on_policy else 0):
            spares.append(copy.deepcopy(self._planned(ahead + 1 + n)))
        assign(self.train_step.block, self.blocks[0])
        self.counters.step += self._agent.block
        return self.train_step.learn().copy()

    def finish(self) -> None:
        """Drop the block that was learned from, and let acting see the result. Hold `lock`."""
        self._spares, self._is_stale = None, False
        self.blocks.pop(0)
        if not self.blocks:  # Otherwise `add` or a later update brings the new weights.
            assign(self.plan, self.train_step.plan)
        elif self._arrived:
            assign(self.plan, self._planned(len(self.blocks)))

    def _planned(self, blocks: int) -> Tree:
        """Return the plan for that many blocks ahead of learning. The next call overwrites it."""
        ahead, now = blocks * self._agent.block, self.counters
        later = Counters(now.step + ahead, now.learned + ahead, now.tick + ahead, now.updates)
        with hardware.placed_on(self._device):
            self.train_step.replan(later.clock(self._horizon))
        return self.train_step.plan
