"""The agent's state on the device, and the compiled call that learns from a block of the host loop.

Each call sends one buffer and gets one back, with the metric sums and the plan for the next block.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from trimtab.agent.actor_learner import AgentState
from trimtab.agent.team import AnyAgent
from trimtab.assembly.machine.hardware import compiler_options
from trimtab.core.backend import collector_paused, jax, jnp
from trimtab.core.errors import RunError
from trimtab.core.trees import assign
from trimtab.core.types import Array, Clock, Transition, Tree
from trimtab.loops.base import Counters
from trimtab.loops.packing import Bundling, Packing
from trimtab.nets.kernels.calls import allowing, can_run
from trimtab.nets.kernels.mailbox import NO_TICKET, Mailbox, repeated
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
        self._lag, self._explained = agent.block * overlap, _Explained(counters)
        self._bundling = Bundling(state)
        self._state = self._bundling.from_host(state)
        clock = counters.clock(horizon)
        self._sent = Packing((agent.empty_block(), clock, clock, np.int32(0)))
        self.block: Transition = self._sent.views[0]
        """The block that the caller fills in before each call to `learn`."""
        self._received = Packing((jax.eval_shape(agent.plan, state, clock), agent.empty_sums()))
        self.plan: Tree = self._received.views[0]
        self._planning, self.compiling = self._compile(clock)
        """The program that learns, which the first `learn` waits for."""
        may_stay = agent.c_kernels and can_run()
        self._mailbox = Mailbox(self._sent.words, self._received.words, may_stay)
        self.replan(clock)
        self._mailbox.result = self._planning(self._state, self._lagged(clock))

    @property
    def state(self) -> AgentState:
        with self._explained:
            self._mailbox.dismiss()
            state: AgentState = self._bundling.to_host(self._state)
        return state

    @property
    def coming(self) -> Tree:
        """The plan and sums that the next `learn` will deliver, or () without `overlap`."""
        with self._explained:
            return self._received.read(np.array(self._mailbox.receive())) if self._lag else ()

    @coming.setter
    def coming(self, saved: Tree) -> None:
        self._mailbox.result = np.zeros_like(self._received.words)
        assign(self._received.read(self._mailbox.result), saved)

    def learn(self) -> np.ndarray:
        """Learn from the block, which ends at the counters' step, and return the metric sums."""
        _, before, after, updates = self._sent.views
        clock = self._counters.clock(self._horizon)
        updates[...] = self._counters.close_block(self._agent)
        clocks = clock + self._lagged(self._counters.clock(self._horizon))
        for view, value in zip(before + after, clocks, strict=True):
            view[...] = value
        with self._explained:
            if self._lag:
                self._received.words[...] = self._mailbox.receive()
            self._mailbox.send(self._sent.words, self._launch)
            if not self._lag:
                self._received.words[...] = self._mailbox.receive()
        sums: np.ndarray = self._received.views[1]
        return sums

    def replan(self, clock: Clock) -> None:
        """Compute `plan` again, for the block that begins at this clock."""
        self._mailbox.dismiss()
        self._received.words[...] = self._planning(self._state, clock)

    def _compile(self, clock: Clock) -> tuple[Any, Future[Any]]:
        """Compile `_plan`, and begin on `_advance`. XLA works while Python traces and evaluates."""
        compiler = ThreadPoolExecutor(2)
        with collector_paused(), allowing(self._agent.c_kernels):
            plan, advance = jax.jit(self._plan), jax.jit(self._advance, donate_argnums=0)
            identity, options = digest(self._agent), compiler_options(self._agent)
            planning = compiler.submit(prepared(plan, identity, (self._state, clock), {}))
            arguments = self._state, self._sent.words, NO_TICKET
            advancing = compiler.submit(prepared(advance, identity, arguments, options))
        compiler.shutdown(wait=False)
        return planning.result(), advancing

    def _launch(self, words: np.ndarray, ticket: np.int32) -> Array:
        self._state, answer = self.compiling.result()(self._state, words, ticket)
        return answer

    def _lagged(self, clock: Clock) -> Clock:
        return clock._replace(tick=clock.tick + self._lag)

    def _plan(self, bundle: Tree, clock: Clock) -> Array:
        plan = self._agent.plan(self._bundling.unpack(bundle), clock)
        return self._received.pack((plan, jnp.asarray(self._agent.empty_sums())))

    def _advance(self, bundle: Tree, words: Array, ticket: Array) -> tuple[Tree, Array]:
        state, blank = self._bundling.unpack(bundle), jnp.zeros(self._received.words.shape)
        state, answer = repeated(self._learn, state, words, ticket, blank)
        return self._bundling.pack(state), answer

    def _learn(self, state: AgentState, words: Array) -> tuple[AgentState, Array]:
        block, before, after, updates = self._sent.unpack(words)
        state, sums = self._agent.learn(state, block, before, updates, self._agent.empty_sums())
        return state, self._received.pack((self._agent.plan(state, after), sums))


@dataclass
class _Explained:
    """A context that turns an error from the compiled program into one that names its step."""

    counters: Counters

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error and isinstance(error, jax.errors.JaxRuntimeError | ValueError):
            # If the update called a user's function that raised, the last line names the cause.
            cause = str(error).strip().splitlines()[-1]
            raise RunError(f"Learning failed at step {self.counters.step:,}: {cause}") from error
