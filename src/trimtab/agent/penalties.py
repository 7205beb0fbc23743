"""What a learner pays beside the task's own reward: for moves, corrections and breaches.

All are in the units of standardized rewards. Each is taken relative to its mean over the rows at
hand, so that ending an episode saves none of it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trimtab.core.backend import jnp
from trimtab.core.types import Array, Transition, Tree, clip
from trimtab.spaces.signals import Limit

TRAVEL_COST = 2.0
"""The cost of moving an action by half its range, at a smoothness of 1."""
CORRECTION_COST = 0.5
"""The cost of the largest correction, which leaves the baseline alone where gains are unclear."""
TOLERATED = 0.003
"""The share of exploring steps that may breach a limit. Noise-free ones breach less often."""
LEAST, FIRST, MOST = 0.5, 3.0, 30.0
"""The lowest, first and highest cost of a breach."""


class Multipliers(NamedTuple):
    """A Lagrange multiplier for each of L limits."""

    share: Array
    """[L] the share of recent steps that breached each limit."""
    log_cost: Array


@dataclass(frozen=True)
class Penalties:
    smoothness: float
    last_action: slice
    """The columns of a frame that hold the last action."""
    limits: tuple[Limit, ...]
    numbers: int
    """How many numbers a frame has."""
    is_residual: bool
    patience: float
    """The transitions in which a multiplier can grow by a factor of e."""

    def init(self) -> Tree:
        ones = np.ones(len(self.limits), np.float32)
        return Multipliers(TOLERATED * ones, math.log(FIRST) * ones) if self.limits else ()

    def observe(self, state: Tree, block: Transition) -> Tree:
        if not self.limits:
            return state
        rate = min(block.position.size / self.patience, 0.25)
        breached = (self._excess(block) > 0).reshape((len(self.limits), -1)).mean(1)
        share = state.share + 4 * rate * (breached - state.share)
        # Breaches come in bursts, so the cost must outlast the calm between them.
        log_cost = state.log_cost + rate * jnp.clip(share / TOLERATED - 1, -0.1, 1)
        return Multipliers(share, jnp.clip(log_cost, math.log(LEAST), math.log(MOST)))

    def charged(self, state: Tree, rows: Transition, is_standardized: bool) -> Transition:
        """Subtract each single step's costs from its reward."""
        cost = jnp.zeros_like(rows.reward)
        unit = 1 if is_standardized else abs(rows.reward - rows.reward.mean()).mean()
        if self.smoothness:
            changes = self._newest(abs(rows.next_observation - rows.observation))
            moves = changes[..., self.last_action]
            cost += TRAVEL_COST * self.smoothness * moves.mean(-1) * (rows.position > 0)
        if self.is_residual:
            cost += CORRECTION_COST * abs(clip(rows.action, 1)).mean(-1)
        for index, excess in enumerate(self._excess(rows) if self.limits else ()):
            # Half of the cost grows with the excess, which shows the way back.
            typical = excess.sum() / jnp.maximum((excess > 0).sum(), 1)
            depth = jnp.minimum(excess / jnp.where(typical > 0, typical, 1), 3)
            cost += jnp.exp(state.log_cost[index]) * ((excess > 0) + depth) / 2
        return rows._replace(reward=rows.reward - unit * (cost - cost.mean()))

    def _newest(self, stacked: Array) -> Array:
        return stacked[..., stacked.shape[-1] - self.numbers :]

    def _excess(self, rows: Transition) -> Array:
        """Return how far [L, ...] each row is beyond each limit, or 0 where it keeps it."""
        frames = self._newest(rows.next_observation)
        beyond = jnp.stack([limit.excess(frames, rows.info) for limit in self.limits])
        return jnp.where((beyond > 0) & (rows.position >= 0), beyond, 0)
