"""Several agents behind the methods of one. Each group is an `ActorLearner` with its own view."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trimtab.agent.actor_learner import ActorLearner, AgentState, blank_block
from trimtab.agent.views import View
from trimtab.core.protocols import Learner
from trimtab.core.types import Array, Clock, Metrics, ReplayState, Spec, Transition, Tree, namespace
from trimtab.spaces.roster import Roster


class PolicyGroup(NamedTuple):
    agent: ActorLearner
    view: View


@dataclass(frozen=True)
class Team:
    spec: Spec
    roster: Roster
    groups: tuple[PolicyGroup, ...]

    @property
    def learner(self) -> Learner:
        """All groups have one algorithm, and report the mean of their metrics."""
        return self.groups[0].agent.learner

    @property
    def block(self) -> int:
        return self.groups[0].agent.block

    @property
    def c_kernels(self) -> bool:
        return all(agent.c_kernels for agent, _ in self.groups)

    @property
    def replay_bytes(self) -> int:
        return sum(agent.replay_bytes for agent, _ in self.groups)

    @property
    def multiplications(self) -> int:
        return sum(agent.multiplications for agent, _ in self.groups)

    @property
    def compiler_options(self) -> dict[str, str | bool]:
        return {k: v for agent, _ in self.groups for k, v in agent.compiler_options.items()}

    def updates_between(self, before: int, after: int) -> int:
        agent, view = self.groups[0]
        return agent.updates_between(before * view.columns, after * view.columns)

    def init(self, seed: int) -> AgentState:
        return _joined([agent.init(seed + (n << 64)) for n, (agent, _) in enumerate(self.groups)])

    def empty_block(self) -> Transition:
        return blank_block(self.block, self.spec)

    def empty_sums(self) -> np.ndarray:
        return self.groups[0].agent.empty_sums()

    def start(self) -> Tree:
        """Return each group's carry, and the actions whose transitions have not ended yet."""
        return tuple((agent.start(), agent.empty_block().action[0]) for agent, _ in self.groups)

    def plan(self, state: AgentState, clock: Clock) -> Tree:
        return tuple(agent.plan(own, clock) for (agent, _), own in self.with_states(state))

    def act(
        self, plan: Tree, t: Array, carry: Tree, frames: Array, position: Array
    ) -> tuple[Array, Array, Tree]:
        xp, seats = namespace(frames), self.roster.seats(frames)
        recorded, sent, carried = [], [], []
        for (agent, view), own_plan, (own, held) in zip(self.groups, plan, carry, strict=True):
            observation, places, deciding = view.now(seats, position)
            action, sending, own = agent.act(own_plan, t, own, observation, places)
            held = xp.where(deciding[:, None], action, held)
            recorded.append(held.reshape((len(frames), -1)))
            sent.append(sending.reshape((len(frames), -1)))
            carried.append((own, held))
        return xp.concatenate(recorded, axis=-1), xp.concatenate(sent, axis=-1), tuple(carried)

    def learn(
        self, state: AgentState, block: Transition, clock: Clock, updates: Array, sums: Array
    ) -> tuple[AgentState, Array]:
        before, after = map(self.roster.seats, (block.observation, block.next_observation))
        states, start = [], 0
        for (agent, view), own in self.with_states(state):
            stop = start + view.columns * agent.spec.actions
            actions, start = block.action[..., start:stop], stop
            rows = view.rows(before, after, block._replace(action=actions))
            # A larger group has a larger rollout, and so more minibatches.
            count = agent.updates_between(0, 1) if agent.learner.on_policy else updates
            own, sums = agent.learn(own, rows, clock, count, sums)
            states.append(own)
        return _joined(states), sums

    def gauges(self, state: AgentState) -> Metrics:
        each = [agent.gauges(own) for (agent, _), own in self.with_states(state)]
        return {name: sum(own[name] for own in each) / len(each) for name in each[0]}

    def with_states(self, state: AgentState) -> Iterator[tuple[PolicyGroup, AgentState]]:
        rows, _, changing = state.stores
        for index, group in enumerate(self.groups):
            stores = ReplayState(rows and rows[index], (), changing[index])  # type: ignore[index]
            fields = {k: v[index] for k, v in state._asdict().items() if k != "stores"}
            yield group, AgentState(**fields, stores=stores)


AnyAgent = ActorLearner | Team


def _joined(states: list[AgentState]) -> AgentState:
    """Join states into one whose parts are tuples by group, so it is saved like any other."""
    joined = AgentState(*zip(*states, strict=True))  # type: ignore[arg-type]
    return joined._replace(stores=ReplayState(*zip(*joined.stores, strict=True)))  # type: ignore[arg-type]
