"""Has one agent learn from the rows that another has collected."""

import numpy as np

from trimtab.agent.actor_learner import ActorLearner, AgentState
from trimtab.core.backend import jax
from trimtab.core.trees import assign
from trimtab.core.types import Transition
from trimtab.loops.base import Counters
from trimtab.loops.train_step import TrainStep
from trimtab.policy.chain import Chain, RunningChain
from trimtab.spaces.interface import Interface


def latest(ring: Transition, written: int, ticks: int) -> Transition:
    """Copy up to that many of the last ticks [T, E, ...] from a ring, oldest first."""
    size = len(ring.position)
    slots = np.arange(written - min(ticks, written, size), written) % size
    rows: Transition = jax.tree.map(lambda field: np.asarray(field)[slots], ring)
    return rows


def restaged(rows: Transition, theirs: Interface, ours: Interface) -> Transition:
    """Return rows [T, E, ...] as a policy with other stages would have seen them.

    An episode that began before the first row is seen as if it began there.
    """
    if theirs.stages == ours.stages:
        return rows
    applied = rows.next_observation[..., theirs.last_action] if theirs.added else rows.action
    readings = rows.observation, rows.next_observation
    before, after = (np.delete(each, theirs.features, -1) for each in readings)
    stages = RunningChain.of(Chain(ours), rows.position.shape[1])
    seen = np.empty((2, len(before), *stages.observation.shape), np.float32)
    for t, position in enumerate(rows.position):
        if (begins := (position == 0) | (t == 0)).any():
            stages.begin(begins, before[t, begins])
        seen[0, t] = stages.observation
        stages.advance(applied[t], after[t])
        seen[1, t] = stages.observation
    return rows._replace(observation=seen[0], next_observation=seen[1])


def taught(
    agent: ActorLearner, state: AgentState, counters: Counters, horizon: int, rows: Transition
) -> AgentState:
    """Learn from rows [T, E, ...] as if the agent had just collected them, up to `counters.step`.

    T is a multiple of the agent's block. The counters' ticks and updates move on.
    """
    if not rows.position.size:
        return state
    counters.step = counters.learned = counters.step - rows.position.size
    learning = TrainStep(agent, state, counters, horizon)
    for first in range(0, len(rows.position), agent.block):
        assign(learning.block, Transition._make(x[first : first + agent.block] for x in rows))
        counters.step += learning.block.position.size
        learning.learn()
    return learning.state
