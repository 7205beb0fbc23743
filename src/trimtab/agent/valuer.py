"""What a learner's critic expects of raw observations, in the rewards' own units."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trimtab.agent.preprocessor import Preprocessor, PreprocessorState
from trimtab.agent.rewards import RewardScaler
from trimtab.core.backend import jax
from trimtab.core.errors import UsageError
from trimtab.core.protocols import Learner
from trimtab.core.types import Array, Transition, Tree

ROWS = 256
"""The rows in each compiled call, so that one program serves any number of them."""


class Learned(NamedTuple):
    """The fields of an agent's state that a value depends on."""

    learner: Tree
    moments: Tree
    rewards: Tree
    encoder: Tree


@dataclass(frozen=True)
class Valuer:
    learner: Learner
    preprocessor: Preprocessor
    scaler: RewardScaler

    def blank(self) -> Learned:
        rng = np.random.default_rng(0)
        moments, encoder = self.preprocessor.init(rng, self.learner)
        return Learned(self.learner.init(rng), moments, self.scaler.init(), encoder)

    def __call__(self, state: Any, stacked: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return the values [N] of observations [N, D] and actions [N, A] in [-1, 1] units."""
        learned, values = Learned._make(getattr(state, name) for name in Learned._fields), []
        for first in range(0, len(stacked), ROWS):
            rows = np.minimum(first + np.arange(ROWS), len(stacked) - 1)
            values.append(self._compiled(learned, stacked[rows], actions[rows]))
        return np.concatenate(values, dtype=float)[: len(stacked)]

    @cached_property
    def _compiled(self) -> Any:
        def value(state: Learned, stacked: Array, action: Array) -> Array:
            rows = Transition(stacked, action, (), stacked, (), (), (), ())
            rows = self.preprocessor.layout.set_apart(rows)
            seen = self.preprocessor.prepared(PreprocessorState(state.moments, state.encoder), rows)
            values = self.learner.predict(state.learner, seen.observation, seen.action)
            if values is None:
                raise UsageError(f"{type(self.learner).__name__} has no predict method.")
            return self.scaler.value(state.rewards, values)

        return jax.jit(value)
