"""The stages of a policy as one pure function with a state, on either side of its network.

A step is `observe`, the network, `act` and `track`. Training explores between the second and third.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trimtab.core.backend import jax
from trimtab.core.trees import assign
from trimtab.core.types import Array, Weights, clip, namespace
from trimtab.policy.ranges import TrainedRanges
from trimtab.policy.stages.handover import Handover
from trimtab.policy.stages.integral import Integral
from trimtab.policy.stages.rate_limit import RateLimit
from trimtab.policy.stages.recurrent import Recurrent
from trimtab.policy.stages.screen import Screen
from trimtab.policy.stages.stack import Stack
from trimtab.spaces.actions import Bounds
from trimtab.spaces.interface import Interface
from trimtab.spaces.stage import Stage, State

LOG_CHUNK = 512
"""The steps of a log in one compiled call, so that one program serves every length."""


@dataclass(frozen=True)
class Chain:
    """A policy's stages. Methods take any leading axes, and run on NumPy and JAX arrays alike."""

    interface: Interface
    ranges: TrainedRanges | None = None
    """Readings are screened against these. A simulator in training shows what is possible."""
    integral: Integral | None = None
    hands_over: bool = False
    """Whether another controller may be in charge at times."""
    weights: Weights | None = field(default=None, compare=False)
    """The policy's weights, for a stage that has learned."""

    @property
    def has_state(self) -> bool:
        """Whether an action depends on earlier readings."""
        return self.interface.has_state or self.integral is not None

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        """The stages that work on the public numbers, which are all but the stack."""
        bounds = self.interface.bounds
        stages = [
            replace(stage, weights=self.weights) if isinstance(stage, Recurrent) else stage
            for stage in self.interface.stages
        ]
        if self.hands_over and isinstance(bounds, Bounds) and not bounds.is_whole:
            # A rate limit must hold for the sum, so it stays nearer to the plant.
            limits = (n + 1 for n, stage in enumerate(stages) if isinstance(stage, RateLimit))
            stages.insert(next(limits, 0), Handover(bounds=bounds))
        stages[:0] = filter(None, [self.integral])
        if self.ranges and (size := len(self.ranges.owners)):
            stages.insert(0, Screen(self.ranges, self.has_state, signals=size))
        return tuple(stages)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The length of each array of the state."""
        own = {k: n for stage in (*self.stages, *self._stack) for k, n in stage.sizes.items()}
        return {"started": 1, **own} | ({"tracking": 1} if self.hands_over else {}) if own else {}

    @property
    def flags(self) -> list[str]:
        return [name for stage in self.stages for name in stage.flags]

    def start(self, *lead: int) -> State:
        """Return the state before an episode's first reading."""
        return {name: np.zeros((*lead, size), np.float32) for name, size in self.sizes.items()}

    def start_with_flags(self, *lead: int) -> State:
        return self.start(*lead) | {name: np.zeros((*lead, 1), np.float32) for name in self.flags}

    def observe(self, state: State, reading: Array) -> tuple[Array, State]:
        """Turn a reading [..., reading_size] into the observation [..., D] that networks get."""
        frame = reading
        if self.stages:
            privileged, signals, pixels, baseline = (reading[..., part] for part in self._parts)
            state = state | ({"baseline": baseline.copy()} if baseline.shape[-1] else {})
            for stage in self.stages:
                signals, changes = stage.observe(state, signals)
                state |= changes
            parts = [part for part in (privileged, signals, pixels) if part.shape[-1]]
            frame = namespace(frame).concatenate(parts, axis=-1) if parts[1:] else parts[0]
        for stage in self._stack:
            frame, changes = stage.observe(state, frame)
            state = state | changes
        return frame, state

    def act(self, state: State, output: Array) -> Array:
        """Turn the network's output [..., A] into the action to apply."""
        return self.decide(state, output)[0]

    def decide(self, state: State, output: Array) -> tuple[Array, State]:
        """Return what `act` does, and the state with all that stages have noted on the way."""
        if not self._shapes_actions:
            return output, state
        action = clip(output, 1)
        for stage in reversed(self.stages):
            state = state | stage.note(state, action)
            action = stage.act(state, action)
        return clip(action, 1), state

    def undo(self, state: State, applied: Array) -> Array:
        """Return the output [..., A] that stands for an action which was applied from outside."""
        for stage in self.interface.stages:
            applied = stage.undo(state, applied)
        return applied

    def track(self, state: State, applied: Array) -> State:
        """Return the state once this action [..., A] has reached the plant."""
        if not self.sizes:
            return state
        changes = {k: v for stage in self.stages for k, v in stage.track(state, applied).items()}
        changes |= {"tracking": 0 * state["started"]} if self.hands_over else {}
        return state | changes | {"started": 0 * state["started"] + 1}

    def overridden(self, state: State, reading: Array, applied: Array) -> State:
        """Return the state once another controller has applied its action [..., A] on a reading.

        If the policy has just acted on the same reading, only that action is replaced.
        """
        if not self.sizes:
            return self.observe(state, reading)[1]
        xp, on = namespace(applied), 0 * state["started"] + 1
        observed = self.observe(state | {"tracking": on}, reading)[1]
        after = self.track(observed, applied) | {"tracking": on}
        is_again = (state["started"] > 0) & (state["tracking"] == 0)
        if "held" in state:
            moved = abs(observed["held"] - state["held"]).max(axis=-1, keepdims=True)
            is_again = is_again & (moved == 0)
        elif self.has_state:  # Pictures alone are not compared.
            return after
        again = state | {name: applied for name in ("last", "applied") if name in state}
        # A limiter that has let the policy's action pass is not in charge.
        change = abs(applied - state.get("applied", applied)).max(axis=-1, keepdims=True)
        again["tracking"] = xp.where(change > state.get("slack", 0), on, -on)
        return after | {name: xp.where(is_again, again[name], after[name]) for name in self.sizes}

    def along(self, readings: np.ndarray, applied: np.ndarray) -> np.ndarray:
        """Return the frames [T + 1, F] of a logged episode with these T actions."""
        state, frames = self.start(), []
        for first in range(0, len(readings), LOG_CHUNK):
            steps = first + np.arange(LOG_CHUNK)
            rows = [x.take(steps, 0, mode="clip").astype(np.float32) for x in (readings, applied)]
            state, chunk = self._scan(state, rows)
            frames.append(chunk)
        return np.concatenate(frames)[: len(readings)]

    @cached_property
    def _scan(self) -> Any:
        def step(state: State, row: list[Array]) -> tuple[State, Array]:
            stacked, state = self.observe(state, row[0])
            return self.track(state, row[1]), stacked[-self.interface.frame_size :]

        return jax.jit(lambda state, rows: jax.lax.scan(step, state, rows))

    @cached_property
    def _shapes_actions(self) -> bool:
        return bool(self.interface.stages) or "gap" in self.sizes

    @cached_property
    def _stack(self) -> tuple[Stack, ...]:
        depth = self.interface.stack
        return (Stack(depth, signals=self.interface.frame_size),) * (depth > 1)

    @cached_property
    def _parts(self) -> list[slice]:
        """Where a reading has its privileged numbers, public ones, pixels and baseline's action."""
        layout, end = self.interface.layout, self.interface.fields_size
        edges = 0, layout.privileged, end - layout.pixels, end, None
        return [slice(*edges[n : n + 2]) for n in range(4)]


class RunningChain(NamedTuple):
    """A chain's state and latest observations [E, D] for E episodes. They change in place."""

    chain: Chain
    state: State
    tracked: State
    """The state before the latest reading."""
    observation: np.ndarray

    @classmethod
    def of(cls, chain: Chain, count: int) -> "RunningChain":
        observation = np.zeros((count, chain.interface.observation_size), np.float32)
        return cls(chain, chain.start_with_flags(count), chain.start(count), observation)

    def begin(self, rows: Any, readings: np.ndarray) -> None:
        """Start these episodes anew, each on its reading."""
        start = self.chain.start(len(readings))
        self.observation[rows], fresh = self.chain.observe(start, readings)
        for name, array in self.state.items():
            array[rows] = fresh[name]

    def recall(self, observation: np.ndarray) -> None:
        """Take a GRU's state from saved observations, as the weights that made it are gone."""
        if "hidden" in self.state:
            own = np.s_[:, -self.chain.sizes["hidden"] :]
            self.state["hidden"][...] = self.observation[own] = observation[own]

    def act(self, output: np.ndarray) -> np.ndarray:
        """Return the actions [E, A] to apply. Nothing changes, so a failed step can be retried."""
        return self.chain.act(self.state, output)

    def advance(self, applied: Array, readings: Array, running: Array = None) -> None:
        """Take in the readings that followed these actions, for the `running` [E] episodes."""
        assign(self.tracked, self.chain.track(self.state, applied))
        self.observe(self.tracked, readings, running)

    def observe(self, before: State, readings: Array, running: Array = None) -> None:
        observation, state = self.chain.observe(before, readings)
        pairs = [(array, state[name]) for name, array in self.state.items()]
        for array, new in (self.observation, observation), *pairs:
            array[...] = new if running is None else np.where(running[:, None], new, array)
