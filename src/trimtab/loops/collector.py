"""Acts without JAX and writes each step into a block, for the host loop and for `trimtab.Agent`."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trimtab.agent.team import AnyAgent
from trimtab.core.errors import RunError
from trimtab.core.trees import assign
from trimtab.core.types import Array, Transition, Tree, Weights
from trimtab.envs.simulators.base import Outcome
from trimtab.nets.kernels.routine import NEVER, Routine, is_traceable
from trimtab.policy.chain import Chain, RunningChain
from trimtab.spaces.interface import Interface


class Decision(NamedTuple):
    action: np.ndarray
    """[E, A] what the learner is told."""
    output: np.ndarray
    """[E, A] what the policy's stages get."""
    applied: np.ndarray
    """[E, A] what the stages send to the plant."""
    carry: Tree


class Collector:
    """Its arrays are only ever written in place, as its routines hold their addresses."""

    def __init__(
        self,
        agent: AnyAgent,
        interface: Interface,
        outcome: Outcome,
        outside: Callable[..., Any] = operator.call,
    ) -> None:
        chooser, self._has_kernels = agent.learner.chooser, agent.c_kernels
        self._act = agent.act if not chooser or chooser.is_pure else partial(outside, agent.act)
        self._is_traceable = agent.c_kernels and is_traceable(agent.learner, chooser)
        self._weights: Weights = {}
        self.stages = RunningChain.of(Chain(interface, weights=self._weights), agent.spec.envs)
        self.observation, self.outcome = self.stages.observation, outcome
        self.position = np.zeros(agent.spec.envs, np.int32)
        self.carry: Tree = agent.start()
        self.filled = 0
        """How many rows of the current block have been written."""

    def connect(self, plan: Tree, block: Transition) -> None:
        """Give the arrays that will hold each block and its plan."""
        self._weights.update(getattr(plan, "weights", {}))  # A team has a plan for each group.
        self._block, self._now = block, (self.stages, self.position, self.carry)
        after = 0 if self._is_traceable else NEVER
        self._deciding = Routine(self._decided, plan, *self._now, after=after)
        self._deciding.prepare()  # Now, so that a control loop's first step is as quick as any.
        self._recording = self._recorder() if self._deciding.results else None

    def decide(self) -> Decision:
        """Choose the actions. Nothing changes, so a step that fails can be made again."""
        decision: Decision
        decision, square = self._deciding(self.filled)
        if not math.isfinite(square):
            raise RunError("the policy's action is not finite. Go on with a lower learning_rate")
        return decision

    def record(self, decision: Decision, outcome: Outcome) -> None:
        assign(self._deciding.results[0], decision)
        assign(self.outcome, outcome)
        self._recording = self._recording or self._recorder()
        self._recording(self.filled)
        self.filled += 1

    def _recorder(self) -> Routine:
        step = self._block, self._deciding.results[0], self.outcome
        recording = Routine(_record, *step, *self._now, after=0 if self._has_kernels else NEVER)
        recording.prepare()
        return recording

    def _decided(
        self, t: int, plan: Tree, stages: RunningChain, position: Array, carry: Tree
    ) -> tuple[Decision, Array]:
        action, output, carry = self._act(plan, t, carry, stages.observation, position)
        return Decision(action, output, stages.act(output), carry), (action * action).sum()


def _record(
    t: int,
    block: Transition,
    decision: Decision,
    outcome: Outcome,
    stages: RunningChain,
    position: Array,
    carry: Tree,
) -> tuple[()]:
    block.observation[t], block.position[t] = stages.observation, position
    stages.advance(decision.applied, outcome.frame)
    block.action[t], block.next_observation[t] = decision.action, stages.observation
    block.reward[t], block.terminated[t], block.truncated[t] = outcome[1:4]
    if block.info.size:
        block.info[t] = outcome.info[:, 1:]
    position += 1
    assign(carry, decision.carry)
    return ()
