"""The agent's state on the device, and the compiled call that learns from a block of the host loop.

Each call sends one buffer and gets one back, with the metric sums and the plan for the next block.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from trimtab.agent.actor_learner import AgentState
from trimtab.agent.team import AnyAgent
from trimtab.assembly.machine.hardware import compiler_options
from trimtab.core.backend import collector_paused, jax
from trimtab.core.errors import RunError
from trimtab.core.types import Array, Clock, Transition, Tree
from trimtab.loops.base import Counters
from trimtab.loops.packing import Bundling, Packing, assign
from trimtab.nets.kernels.calls import allowing
from trimtab.store.programs.cache import prepared
from trimtab.store.programs.identity import digest


class TrainStep:
    """Learns from blocks. With `overlap`, `learn` returns the previous call's results at once.

    The lag is always one block, however long either side takes, so runs still repeat exactly.
    """

    def __init__(
        self,
        agent: AnyAgent,
        state: AgentState,
        counters: Counters,
        horizon: int,
        overlap: bool = False,
    ) -> None:
        self._agent, self._counters, self._horizon = agent, counters, horizon
        self._lag = agent.block * overlap
        self._bundling = Bundling(state)
        self._state = self._bundling.from_host(state)
        clock = counters.clock(horizon)
        self._sent = Packing((agent.empty_block(), clock, clock, np.int32(0)))
        self.block: Transition = self._sent.views[0]
        """The block that the caller fills in before each call to `learn`."""
        self._received = Packing((jax.eval_shape(agent.plan, state, clock), agent.empty_sums()))
        self.plan: Tree = self._received.views[0]
        self._planning, self._compiled = self._compile(clock)
        self.replan(clock)
        self._coming: Array = self._planning(self._state, self._lagged(clock))

    @property
    def state(self) -> AgentState:
        with self._explained():
            state: AgentState = self._bundling.to_host(self._state)
        return state

    @property
    def coming(self) -> Tree:
        """The plan and sums that the next `learn` will deliver, or () without `overlap`."""
        with self._explained():
            return self._received.read(np.array(self._coming)) if self._lag else ()

    @coming.setter
    def coming(self, saved: Tree) -> None:
        self._coming = np.zeros_like(self._received.words)
        assign(self._received.read(self._coming), saved)

    def learn(self) -> np.ndarray:
        """Learn from the block, which ends at the counters' step, and return the metric sums."""
        _, before, after, updates = self._sent.views
        clock = self._counters.clock(self._horizon)
        updates[...] = self._counters.close_block(self._agent)
        clocks = clock + self._lagged(self._counters.clock(self._horizon))
        for view, value in zip(before + after, clocks, strict=True):
            view[...] = value
        with self._explained():
            if self._lag:
                self._received.words[...] = self._coming
                # Pass a copy, since JAX reads it in place while the next block is being written.
                self._state, self._coming = self._compiled(self._state, self._sent.words.copy())
            else:
                self._state, words = self._compiled(self._state, self._sent.words)
                self._received.words[...] = words
        sums: np.ndarray = self._received.views[1]
        return sums

    def replan(self, clock: Clock) -> None:
        """Compute `plan` again, for the block that begins at this clock."""
        self._received.words[...] = self._planning(self._state, clock)

    def _compile(self, clock: Clock) -> tuple[Any, Any]:
        """Compile `_plan` and `_advance`. XLA compiles the first while Python traces the second."""
        with collector_paused(), allowing(self._agent.c_kernels), ThreadPoolExecutor(1) as compiler:
            plan, advance = jax.jit(self._plan), jax.jit(self._advance, donate_argnums=0)
            identity = digest(self._agent)
            planning = compiler.submit(prepared(plan, identity, (self._state, clock), {}))
            arguments, options = (self._state, self._sent.words), compiler_options(self._agent)
            advance = prepared(advance, identity, arguments, options)()
        return planning.result(), advance

    def _lagged(self, clock: Clock) -> Clock:
        return clock._replace(tick=clock.tick + self._lag)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # If the update called a user's function that raised, the last line names the cause.
            cause = str(error).strip().splitlines()[-1]
            raise RunError(f"Learning failed at step {self._counters.step:,}: {cause}") from error

    def _plan(self, bundle: Tree, clock: Clock) -> Array:
        plan = self._agent.plan(self._bundling.unpack(bundle), clock)
        return self._received.pack((plan, jax.numpy.asarray(self._agent.empty_sums())))

    def _advance(self, bundle: Tree, words: Array) -> tuple[Tree, Array]:
        state = self._bundling.unpack(bundle)
        block, before, after, updates = self._sent.unpack(words)
        state, sums = self._agent.learn(state, block, before, updates, self._agent.empty_sums())
        plan = self._agent.plan(state, after)
        return self._bundling.pack(state), self._received.pack((plan, sums))
