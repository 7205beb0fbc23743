"""The loop for simulators that run in Python. It acts for a block, and then learns."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from trimtab.agent.actor_learner import AgentState
from trimtab.agent.team import AnyAgent
from trimtab.core.errors import EpisodeFailure, TrimtabError
from trimtab.core.trees import assign
from trimtab.core.types import Transition
from trimtab.loops.base import Report, Start
from trimtab.loops.episode_runner import EpisodeRunner
from trimtab.loops.failures import FailureBudget
from trimtab.loops.train_step import TrainStep
from trimtab.store.trees import fill, flatten

REPORT_SECONDS = 0.25


class HostLoop:
    def __init__(
        self,
        agent: AnyAgent,
        runner: EpisodeRunner,
        horizon: int,
        start: Start,
        on_step: Callable[[int, Transition, np.ndarray], None] | None = None,
        overlap: bool = False,
        short_episodes: int | None = None,
    ) -> None:
        self.counters, self._short_episodes = start.counters, short_episodes or 0
        self._short_until = horizon // 10 if short_episodes and runner.simulators.independent else 0
        self._runner, self._collector = runner, runner.collector
        self._agent, self._on_step = agent, on_step
        self._train_step = TrainStep(agent, start.state, start.counters, horizon, overlap)
        self._collector.connect(self._train_step.plan, self._train_step.block)
        self._budget, self._failed = FailureBudget(), list[TrimtabError]()
        self.episodes_cut = 0 if start.saved is None else self._restore(start.saved)

    def run(self, until: int, interrupted: Callable[[], object]) -> list[Report]:
        began = now = time.perf_counter()
        collector, episodes, sums = self._collector, None, None
        try:
            while collector.filled < self._agent.block and episodes is None and not interrupted():
                episodes = self._step()
                now = time.perf_counter()
                if self._on_step or self.counters.step >= until or now - began > REPORT_SECONDS:
                    break
        except TrimtabError as error:
            raise type(error)(f"At step {self.counters.step + 1:,}, {error}") from error
        if collector.filled == self._agent.block:
            sums, collector.filled = self._train_step.learn(), 0
        failed, self._failed = self._failed, []
        return [Report(episodes, sums, now - began, time.perf_counter() - now, None, failed)]

    def state(self, lane: int, with_rows: bool = False) -> AgentState:
        return self._train_step.state

    def snapshot(self, lane: int) -> dict[str, np.ndarray]:
        # The block in hand is saved as it is, so that a run can stop at any step.
        episodes = {f"pool/{name}": array for name, array in self._runner.snapshot().items()}
        return episodes | flatten(self._in_hand())

    def _step(self) -> np.ndarray | None:
        runner, collector = self._runner, self._collector
        block, t = self._train_step.block, collector.filled
        while True:
            try:
                runner.start_episodes()
                decision = collector.decide()
                episodes = runner.step(decision)
                break
            except EpisodeFailure as failure:
                self._budget.spend(failure, self.counters.step)
                self._failed += failure.causes.values()
                runner.abandon(failure)
        if episodes is not None:
            self._budget.add_good(len(episodes))
        gaps = int(np.count_nonzero(block.position[t] < 0)) if self._agent.spec.gaps else 0
        self.counters.step += len(decision.action) - gaps
        if self._on_step is not None:
            row = Transition(*(field[t] for field in block[:8]))
            is_changed = self._agent.learner.chooser or collector.stages.chain.interface.stages
            told = decision.applied if is_changed else decision.action
            self._on_step(self.counters.step, row, told)
        return self._cut_short(episodes) if self.counters.step < self._short_until else episodes

    def _cut_short(self, ended: np.ndarray | None) -> np.ndarray | None:
        """Cut the episodes that are due. Return those of the `ended` table that may be reported."""
        position = self._runner.position
        is_due = position >= self._short_episodes
        is_due[0] = False  # Whole episodes show late rewards, and give returns to report.
        if is_due.any():
            self._budget.add_good(int(is_due.sum()))
            self._runner.cut(is_due)
        # In the other simulators only early ends remain, which would bias the returns.
        return ended[:1] if ended is not None and position[0] == 0 else None

    def _in_hand(self) -> dict[str, Any]:
        return {
            "block": self._train_step.block,
            "filled": np.int32(self._collector.filled),
            "plan": self._train_step.plan,
            "coming": self._train_step.coming,
            "carry": self._collector.carry,
        }

    def _restore(self, saved: dict[str, np.ndarray]) -> int:
        in_hand = fill(self._in_hand(), saved)
        assign((self._train_step.block, self._train_step.plan), (in_hand["block"], in_hand["plan"]))
        if in_hand["coming"]:
            self._train_step.coming = in_hand["coming"]
        assign(self._collector.carry, in_hand["carry"])
        self._collector.filled = int(in_hand["filled"])
        return self._runner.restore({k.removeprefix("pool/"): v for k, v in saved.items()})
