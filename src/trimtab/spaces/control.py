"""What surrounds a policy's network: a memory before it, and a baseline and a rate limit after it.

Training and a loaded policy run these same two functions, and the exports follow them step by step.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trimtab.core.types import clip

FILTERS = (1.0, 1.0, 0.4, 0.15, 0.04)
"""Each follows the one before it at this rate, so they lag by 1, 2, 4.5, 11 and 36 steps."""


@dataclass(frozen=True)
class Control:
    """Actions are in [-1, 1] units. Its Z signals are the observation's F numbers, the last action
    and, for a residual, the baseline's action.

    A state [..., state_size] has a 1 once the episode has an action, that action, and the filters'
    outputs [K, Z]. It begins as zeros.
    """

    numbers: int
    actions: int
    filters: tuple[float, ...] = ()
    residual: float = 0.0
    """The largest correction, or 0 if there is no baseline."""
    rate_limit: tuple[float, ...] = ()

    @property
    def signals(self) -> int:
        return self.numbers + self.actions * (2 if self.residual else 1)

    @property
    def size(self) -> int:
        """The features that it adds to a frame."""
        return self.signals * (1 + len(self.filters)) - self.numbers

    @property
    def state_size(self) -> int:
        return 1 + self.actions + self.signals * len(self.filters)

    def observe(
        self, state: np.ndarray, numbers: np.ndarray, baseline: np.ndarray | None
    ) -> np.ndarray:
        """For one plant. Moves the state on, and gives the features [size]: the last action, the
        baseline's, and how far each filter's output is from its input."""
        last, taps = state[1 : 1 + self.actions], state[1 + self.actions :]
        if baseline is not None and not state[0]:
            last[:] = baseline
        signals = np.concatenate([numbers, last] + [baseline] * (baseline is not None))
        if not state[0]:
            taps[:] = np.tile(signals, len(self.filters))
        changes = np.concatenate([signals, taps])[: len(taps)] - taps
        taps += self.rates * changes
        return np.concatenate([signals[self.numbers :], changes])

    def act(self, state: np.ndarray, features: np.ndarray, output: np.ndarray) -> np.ndarray:
        """The action [A] for the network's output. The state notes it."""
        action, last = clip(output, 1), state[1 : 1 + self.actions]
        if self.residual:
            action = features[self.actions : 2 * self.actions] + self.residual * action
        if self.rate_limit and state[0]:
            action = last + clip(action - last, self._most_change)
        state[0], last[:] = 1, clip(action, 1)
        return last.copy()

    def unrolled(self, numbers: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The features [T + 1, size] of an episode that another controller has played."""
        from scipy.signal import lfilter

        last = np.vstack([np.zeros(self.actions), actions])
        inputs = np.hstack([numbers, last])
        inputs, features = inputs - inputs[0], [last]  # Every filter starts at the first signals.
        for rate in self.filters:
            taps = lfilter([0, rate], [1, rate - 1], inputs, axis=0)
            features.append(inputs - taps)
            inputs = taps
        return np.hstack(features).astype(np.float32)

    def start(self, *lead: int) -> np.ndarray:
        return np.zeros((*lead, self.state_size), np.float32)

    @cached_property
    def rates(self) -> np.ndarray:
        """[K·Z]"""
        return np.repeat(np.array(self.filters, np.float32), self.signals)

    @cached_property
    def _most_change(self) -> np.ndarray:
        return np.array(self.rate_limit, np.float32)

    def __str__(self) -> str:
        parts = ["the last action"] + ["memory"] * bool(self.filters)
        parts += [f"a residual of {self.residual / 2:g}"] * bool(self.residual)
        shares = " ".join(f"{limit / 2:.3g}" for limit in self.rate_limit)
        return ", ".join(parts + [f"a rate limit of {shares} of the range"] * bool(shares))
