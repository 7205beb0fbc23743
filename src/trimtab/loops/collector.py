"""Acts without JAX and writes each step into a block, for the host loop and for `trimtab.Agent`."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trimtab.agent.team import AnyAgent
from trimtab.core.errors import RunError
from trimtab.core.protocols import rewriting
from trimtab.core.types import Transition, Tree
from trimtab.envs.simulators.base import Outcome
from trimtab.nets.kernels import loading
from trimtab.nets.kernels.acting import Acting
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
    def __init__(
        self, agent: AnyAgent, interface: Interface, outside: Callable[..., Any] = operator.call
    ) -> None:
        # Acting may call the user's own candidates.
        self._act = partial(outside, agent.act) if agent.learner.chooser else agent.act
        is_native = agent.c_kernels and loading.are_ready("cpu")
        self._rewriting: Callable[..., Any] = tuple
        if is_native and not agent.learner.chooser:
            self._rewriting = Acting()
        self.stages = RunningChain(Chain(interface), agent.spec.envs)
        self.observation = self.stages.observation
        self.position = np.zeros(agent.spec.envs, np.int32)
        self.carry: Tree = agent.start()
        self.filled = 0
        """How many rows of the current block have been written."""

    def decide(self, plan: Tree) -> Decision:
        """Choose the actions. Nothing changes, so a step that fails can be made again."""
        token = rewriting.set(self._rewriting)
        try:
            now = self.filled, self.carry, self.observation, self.position
            action, output, carry = self._act(plan, *now)
        finally:
            rewriting.reset(token)
        if not math.isfinite(np.vdot(action, action)):
            raise RunError("the policy's action is not finite. Go on with a lower learning_rate")
        return Decision(action, output, self.stages.act(output), carry)

    def record(self, block: Transition, decision: Decision, outcome: Outcome) -> None:
        t = self.filled
        block.observation[t], block.position[t] = self.observation, self.position
        self.stages.advance(decision.applied, outcome.frame)
        block.action[t], block.next_observation[t] = decision.action, self.observation
        block.reward[t], block.terminated[t], block.truncated[t] = outcome[1:4]
        if block.info.size:
            block.info[t] = outcome.info[:, 1:]
        self.position += 1
        self.carry, self.filled = decision.carry, t + 1
