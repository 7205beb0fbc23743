"""The loop for simulators that run in Python.

It acts in NumPy for a block of steps. One compiled call then stores the block, makes its updates
and plans the next, with one buffer going to the device and one coming back.
"""

import math
import time
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np

from trimtab.agent.agent import AgentState
from trimtab.agent.team import AnyAgent
from trimtab.core.backend import jax
from trimtab.core.errors import RunError, TrimtabError
from trimtab.core.types import Array, Transition, Tree
from trimtab.envs.pool import Pool
from trimtab.store.trees import fill, flatten
from trimtab.training.loop import Report, Start
from trimtab.training.packing import Bundling, Packing

REPORT_SECONDS = 0.25


class HostLoop:
    def __init__(
        self,
        agent: AnyAgent,
        pool: Pool,
        horizon: int,
        start: Start,
        on_step: Callable[[int, Transition, np.ndarray], None] | None = None,
    ) -> None:
        self.counters = start.counters
        self.pool = pool
        self._agent, self._horizon, self._on_step = agent, horizon, on_step
        self._bundling = Bundling(start.state)
        self._state = self._bundling.from_host(start.state)
        self._carry = agent.start()
        self._filled = 0

        clock = self.counters.clock(horizon)
        self._sent = Packing((agent.empty_block(), clock, clock, np.int32(0)))
        block = self._sent.views[0]
        self._rows = [jax.tree.map(itemgetter(t), block) for t in range(agent.block)]
        first = jax.jit(agent.plan)(start.state, clock), agent.empty_tally()
        self._received = Packing(first)
        self._received.assign(first)
        lowered = jax.jit(self._advance, donate_argnums=0).lower(self._state, self._sent.words)
        self._compiled = lowered.compile(agent.compiler_options)
        self.episodes_cut = 0 if start.saved is None else self._restore(start.saved)

    def run(self, until: int, interrupted: Callable[[], object]) -> list[Report]:
        began = now = time.perf_counter()
        episodes = tally = None
        try:
            while self._filled < len(self._rows) and episodes is None and not interrupted():
                episodes = self._step()
                now = time.perf_counter()
                if self.counters.step >= until or now - began > REPORT_SECONDS:
                    break
        except TrimtabError as error:
            raise type(error)(f"At step {self.counters.step + 1:,}, {error}") from error
        if self._filled == len(self._rows):
            tally = self._learn()
        return [Report(episodes, tally, now - began, time.perf_counter() - now)]

    def state(self, lane: int, with_rows: bool = False) -> AgentState:
        state: AgentState = self._bundling.to_host(self._state)
        return state

    def snapshot(self, lane: int) -> dict[str, np.ndarray]:
        # The block in hand is saved as it is, so that a run can stop at any step.
        pool = {f"pool/{name}": array for name, array in self.pool.snapshot().items()}
        return pool | flatten(self._in_hand())

    def _step(self) -> np.ndarray | None:
        pool, row, plan = self.pool, self._rows[self._filled], self._received.views[0]
        observation = pool.observe()
        action, sent, carry = self._agent.act(
            plan, self._filled, self._carry, observation, pool.position
        )
        if not math.isfinite(np.vdot(action, action)):
            raise RunError("the policy's action is not finite. Try a lower learning_rate")
        episodes = pool.step(sent, row)
        row.action[...] = action
        self._carry = carry
        self._filled += 1
        gaps = int(np.count_nonzero(row.position < 0)) if self._agent.spec.gaps else 0
        self.counters.step += len(action) - gaps
        if self._on_step is not None:
            self._on_step(self.counters.step, row, sent if self._agent.learner.chooser else action)
        return episodes

    def _learn(self) -> np.ndarray:
        _, before, after, updates = self._sent.views
        clock = self.counters.clock(self._horizon)
        updates[...] = self.counters.close_block(self._agent)
        for view, value in zip(
            before + after, clock + self.counters.clock(self._horizon), strict=True
        ):
            view[...] = value
        try:
            self._state, words = self._compiled(self._state, self._sent.words)
            self._received.words[...] = words
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # The last line is the cause, if it was a reward function that the update called.
            cause = str(error).strip().splitlines()[-1]
            raise RunError(f"Learning failed at step {self.counters.step:,}: {cause}") from error
        self._filled = 0
        tally: np.ndarray = self._received.views[1]
        return tally

    def _advance(self, bundle: Tree, words: Array) -> tuple[Tree, Array]:
        state = self._bundling.unpack(bundle)
        block, before, after, updates = self._sent.unpack(words)
        state, tally = self._agent.learn(state, block, before, updates, self._agent.empty_tally())
        plan = self._agent.plan(state, after)
        return self._bundling.pack(state), self._received.pack((plan, tally))

    def _in_hand(self) -> dict[str, Any]:
        return {
            "block": self._sent.views[0],
            "filled": np.int32(self._filled),
            "plan": self._received.views[0],
            "carry": self._carry,
        }

    def _restore(self, saved: dict[str, np.ndarray]) -> int:
        in_hand = fill(self._in_hand(), saved)
        self._sent.assign((in_hand["block"], *self._sent.views[1:]))
        self._received.assign((in_hand["plan"], self._agent.empty_tally()))
        self._filled, self._carry = int(in_hand["filled"]), in_hand["carry"]
        pool = {k.removeprefix("pool/"): v for k, v in saved.items() if k.startswith("pool/")}
        return self.pool.restore(pool)
