"""How a `trimtab.Agent` acts and learns when it has no model: from replay, block by block."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from trimtab.agent.actor_learner import ActorLearner, AgentState
from trimtab.assembly.setup import Setup
from trimtab.core.backend import jax
from trimtab.core.trees import assign, mapped
from trimtab.core.types import Tree, Weights
from trimtab.envs.simulators.base import Description, Outcome
from trimtab.loops.base import Start
from trimtab.loops.collector import Collector, Decision
from trimtab.policy.team import AnyPolicy
from trimtab.spaces.interface import Interface
from trimtab.store.trees import fill, flatten
from trimtab.training.backlog import Backlog
from trimtab.training.checkpointing import CheckpointManager, RunState
from trimtab.training.exported_policy import policy_of


class ReplayEngine:
    """The control thread holds `lock` for each call of `decide`, `record` and `restart`."""

    def __init__(self, setup: Setup, description: Description, start: Start, device: Any) -> None:
        self._agent, self.steps = setup.agent, 0
        self._backlog = Backlog(self._agent, start, setup.config["horizon"], device)
        self.lock, self.counters = self._backlog.lock, self._backlog.counters
        outcome = Outcome.empty(1, description)
        self._collector = Collector(self._agent, description.interface, outcome)
        self._block = self._agent.empty_block()
        self._collector.connect(self._backlog.plan, self._block)
        self._decision: Decision
        self._acting_thread: int | None = None
        self._is_outdated = False
        """Whether an on-policy learner has learned since the last decision."""
        if start.saved is not None:
            self._restore(start.saved)

    @property
    def position(self) -> int:
        return int(self._collector.position[0])

    @property
    def baseline_action(self) -> np.ndarray:
        """[1, A] what a residual's baseline asked for at the last step that was observed."""
        return np.asarray(self._collector.stages.tracked["baseline"])

    def decide(self, reading: np.ndarray) -> np.ndarray:
        stages, self._acting_thread = self._collector.stages, threading.get_ident()
        stages.observe(stages.tracked if self.position else stages.chain.start(1), reading)
        self._backlog.refresh()
        self._decision, self._is_outdated = self._collector.decide(), False
        return np.asarray(self._decision.applied[0])

    def reread(self, reading: np.ndarray) -> None:
        """Take the first reading [1, R] of all again, as it is encoded in another way."""
        self._collector.stages.begin([0], reading)

    def record(self, outcome: Outcome, applied: np.ndarray | None) -> None:
        collector, decision, learner = self._collector, self._decision, self._agent.learner
        if applied is not None:
            decision = decision._replace(applied=applied)
            # A policy gradient needs the action that was drawn, whatever changed it later.
            if not learner.on_policy:
                undone = collector.stages.chain.undo(collector.stages.state, applied)
                decision = decision._replace(action=undone)
        collector.record(decision, outcome)
        self.steps += 1
        if self._is_outdated:
            collector.filled = 0
        elif collector.filled == self._agent.block:
            collector.filled = 0
            if not (self._backlog.blocks and learner.on_policy):
                self._backlog.add(mapped(np.copy, self._block))

    def restart(self) -> None:
        self._collector.position[0] = 0

    def work(self) -> Iterator[np.ndarray | None]:
        """Learn from each block that waits now, and yield its metric sums."""
        backlog = self._backlog
        for _ in range(len(backlog.blocks)):
            with backlog.between_updates():
                if not backlog.blocks:  # Another thread has taken it.
                    return
                try:
                    sums = backlog.learn(self._acting_thread != threading.get_ident())
                finally:
                    with self.lock:
                        backlog.finish()
                        if self._agent.learner.on_policy:  # Later rows are from a lost policy.
                            self._collector.filled, self._is_outdated = 0, True
            yield sums

    @contextmanager
    def at_rest(self) -> Iterator[AgentState]:
        """Wait for any update to end, and lend the state."""
        with self._backlog.between_updates():
            yield self._backlog.train_step.state

    def policy_weights(self) -> Weights | None:
        assert isinstance(self._agent, ActorLearner)
        with self.at_rest() as state:
            return self._agent.policy_weights(state)

    def policy(self, interface: Interface, about: dict[str, Any]) -> AnyPolicy:
        with self.at_rest() as state:
            return policy_of(self._agent, interface, state, about | {"step": self.counters.step})

    def snapshot(self) -> Weights:
        """Return what a save holds beside the state. Call it at rest, and hold `lock`."""
        self._backlog.refresh()
        return flatten(self._in_hand(len(self._backlog.blocks)))

    def save(self, manager: CheckpointManager, state: AgentState, snapshot: Weights) -> None:
        manager.save(state, self.counters, snapshot, RunState())

    def _restore(self, arrays: Weights) -> None:
        collector = self._collector
        saved = fill(self._in_hand(len(arrays["waiting/reward"]) - 1), arrays)
        *self._backlog.blocks, unfinished = (
            jax.tree.map(lambda field, n=n: field[n].copy(), saved["waiting"])
            for n in range(len(saved["waiting"].reward))
        )
        own = self._block, collector.stages.tracked, collector.carry
        assign(own, (unfinished, saved["stages"], saved["carry"]))
        self.steps, collector.filled, collector.position[0] = saved["counts"].tolist()
        assign(self._backlog.plan, saved["plan"])

    def _in_hand(self, waiting: int) -> Tree:
        blocks = (self._backlog.blocks + [self._block] * (waiting + 1))[: waiting + 1]
        return {
            "waiting": jax.tree.map(lambda *fields: np.stack(fields), *blocks),
            "counts": np.array([self.steps, self._collector.filled, self.position]),
            "stages": self._collector.stages.tracked,
            "carry": self._collector.carry,
            "plan": self._backlog.plan,
        }
