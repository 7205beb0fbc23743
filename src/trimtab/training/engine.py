"""An agent's state on the device, and the one compiled call that learns from a block on the host.

One buffer goes to the device and one comes back, which holds the plan for the next block.
"""

from operator import itemgetter

import numpy as np

from trimtab.agent.agent import AgentState
from trimtab.agent.team import AnyAgent
from trimtab.core.backend import jax
from trimtab.core.errors import RunError
from trimtab.core.types import Array, Clock, Transition, Tree
from trimtab.training.loop import Counters
from trimtab.training.packing import Bundling, Packing


class Engine:
    def __init__(
        self, agent: AnyAgent, state: AgentState, counters: Counters, horizon: int
    ) -> None:
        self._agent, self._counters, self._horizon = agent, counters, horizon
        self._bundling = Bundling(state)
        self._state = self._bundling.from_host(state)
        clock = counters.clock(horizon)
        self._sent = Packing((agent.empty_block(), clock, clock, np.int32(0)))
        self.block: Transition = self._sent.views[0]
        self.rows: list[Transition] = [
            jax.tree.map(itemgetter(t), self.block) for t in range(agent.block)
        ]
        """Views of the block, to be filled in before `learn`."""
        self._received = Packing((jax.eval_shape(agent.plan, state, clock), agent.empty_tally()))
        self.plan: Tree = self._received.views[0]
        self._planning = jax.jit(self._plan)
        self.replan(clock)
        lowered = jax.jit(self._advance, donate_argnums=0).lower(self._state, self._sent.words)
        self._compiled = lowered.compile(agent.compiler_options)

    @property
    def state(self) -> AgentState:
        state: AgentState = self._bundling.to_host(self._state)
        return state

    def learn(self) -> np.ndarray:
        """Stores the block, which ends at the counters' step, and returns the updates' tally."""
        _, before, after, updates = self._sent.views
        clock = self._counters.clock(self._horizon)
        updates[...] = self._counters.close_block(self._agent)
        clocks = clock + self._counters.clock(self._horizon)
        for view, value in zip(before + after, clocks, strict=True):
            view[...] = value
        try:
            self._state, words = self._compiled(self._state, self._sent.words)
            self._received.words[...] = words
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # The last line is the cause, if it was a function of the user's that the update called.
            cause = str(error).strip().splitlines()[-1]
            raise RunError(f"Learning failed at step {self._counters.step:,}: {cause}") from error
        tally: np.ndarray = self._received.views[1]
        return tally

    def replan(self, clock: Clock) -> None:
        """Makes `plan` that of the block which begins at this clock."""
        self._received.words[...] = self._planning(self._state, clock)

    def _plan(self, bundle: Tree, clock: Clock) -> Array:
        plan = self._agent.plan(self._bundling.unpack(bundle), clock)
        return self._received.pack((plan, jax.numpy.asarray(self._agent.empty_tally())))

    def _advance(self, bundle: Tree, words: Array) -> tuple[Tree, Array]:
        state = self._bundling.unpack(bundle)
        block, before, after, updates = self._sent.unpack(words)
        state, tally = self._agent.learn(state, block, before, updates, self._agent.empty_tally())
        plan = self._agent.plan(state, after)
        return self._bundling.pack(state), self._received.pack((plan, tally))
