"""The loop for simulators that run in Python. It acts in NumPy for a block, and then learns."""

import math
import operator
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from trimtab.agent.actor_learner import AgentState
from trimtab.agent.team import AnyAgent
from trimtab.core.errors import EpisodeFailure, RunError, TrimtabError
from trimtab.core.types import Transition
from trimtab.loops.base import Report, Start
from trimtab.loops.episode_runner import EpisodeRunner
from trimtab.loops.failures import FailureBudget
from trimtab.loops.packing import assign
from trimtab.loops.train_step import TrainStep
from trimtab.store.trees import fill, flatten

REPORT_SECONDS = 0.25


class HostLoop:
    def __init__(
        self,
        agent: AnyAgent,
        pool: EpisodeRunner,
        horizon: int,
        start: Start,
        on_step: Callable[[int, Transition, np.ndarray], None] | None = None,
        overlap: bool = False,
        outside: Callable[..., Any] = operator.call,
    ) -> None:
        self.counters = start.counters
        self.pool = pool
        self._agent, self._on_step = agent, on_step
        # Acting may call the user's own candidates.
        self._act = partial(outside, agent.act) if agent.learner.chooser else agent.act
        self._train_step = TrainStep(agent, start.state, start.counters, horizon, overlap)
        self._rows = self._train_step.rows
        self._carry = agent.start()
        self._filled = 0
        self._budget, self._failed = FailureBudget(), list[TrimtabError]()
        self.episodes_cut = 0 if start.saved is None else self._restore(start.saved)

    def run(self, until: int, interrupted: Callable[[], object]) -> list[Report]:
        began = now = time.perf_counter()
        episodes = sums = None
        try:
            while self._filled < len(self._rows) and episodes is None and not interrupted():
                episodes = self._step()
                now = time.perf_counter()
                if self._on_step or self.counters.step >= until or now - began > REPORT_SECONDS:
                    break
        except TrimtabError as error:
            raise type(error)(f"At step {self.counters.step + 1:,}, {error}") from error
        if self._filled == len(self._rows):
            sums, self._filled = self._train_step.learn(), 0
        failed, self._failed = self._failed, []
        return [Report(episodes, sums, now - began, time.perf_counter() - now, None, failed)]

    def state(self, lane: int, with_rows: bool = False) -> AgentState:
        return self._train_step.state

    def snapshot(self, lane: int) -> dict[str, np.ndarray]:
        # The block in hand is saved as it is, so that a run can stop at any step.
        pool = {f"pool/{name}": array for name, array in self.pool.snapshot().items()}
        return pool | flatten(self._in_hand())

    def _step(self) -> np.ndarray | None:
        pool, row, plan = self.pool, self._rows[self._filled], self._train_step.plan
        while True:
            try:
                observation = pool.observe()
                action, sent, carry = self._act(
                    plan, self._filled, self._carry, observation, pool.position
                )
                if not math.isfinite(np.vdot(action, action)):
                    raise RunError(
                        "the policy's action is not finite. Resume with a lower --learning-rate"
                    )
                episodes = pool.step(sent, row)
                break
            except EpisodeFailure as failure:
                self._budget.spend(failure, self.counters.step)
                self._failed += failure.causes.values()
                pool.abandon(failure)
        if episodes is not None:
            self._budget.add_good(len(episodes))
        row.action[...] = action
        self._carry = carry
        self._filled += 1
        gaps = int(np.count_nonzero(row.position < 0)) if self._agent.spec.gaps else 0
        self.counters.step += len(action) - gaps
        if self._on_step is not None:
            self._on_step(self.counters.step, row, sent if self._agent.learner.chooser else action)
        return episodes

    def _in_hand(self) -> dict[str, Any]:
        return {
            "block": self._train_step.block,
            "filled": np.int32(self._filled),
            "plan": self._train_step.plan,
            "coming": self._train_step.coming,
            "carry": self._carry,
        }

    def _restore(self, saved: dict[str, np.ndarray]) -> int:
        in_hand = fill(self._in_hand(), saved)
        assign((self._train_step.block, self._train_step.plan), (in_hand["block"], in_hand["plan"]))
        if in_hand["coming"]:
            self._train_step.coming = in_hand["coming"]
        self._filled, self._carry = int(in_hand["filled"]), in_hand["carry"]
        pool = {k.removeprefix("pool/"): v for k, v in saved.items() if k.startswith("pool/")}
        return self.pool.restore(pool)
