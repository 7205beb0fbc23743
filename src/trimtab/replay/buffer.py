"""Replay for off-policy learners: the latest transitions, sampled again and again."""

import math
from dataclasses import dataclass

from trimtab.core.backend import jax, jnp
from trimtab.core.fields import setting
from trimtab.core.types import Array, Batch, Clock, Spec, Transition
from trimtab.replay.cadence import Cadence
from trimtab.replay.rows import one_step_batch, take, without_gaps


@dataclass(frozen=True)
class Buffer:
    spec: Spec
    cadence: Cadence
    discount: float
    steps: int | None
    """The run's length, beyond which capacity would be wasted."""
    capacity: int = setting(1_000_000, "The most transitions to keep.", least=1, most=2**30)

    @property
    def block(self) -> int:
        return self.cadence.block

    @property
    def ticks(self) -> int:
        rows = self.capacity
        if self.steps is not None:  # At worst, every other row is a gap.
            rows = min(rows, self.steps * (2 if self.spec.gaps else 1))
        blocks = math.ceil(rows / (self.spec.envs * self.block))
        return self.block * max(blocks, 2 if self.spec.gaps else 1)

    def updates_between(self, before: int, after: int) -> int:
        return self.cadence.updates_by(after) - self.cadence.updates_by(before)

    def draw(self, rows: Transition, key: Array, clock: Clock) -> Array:
        filled = jnp.minimum(clock.tick + self.block, self.ticks) * self.spec.envs
        shape = (self.cadence.most_updates(self.spec.envs), self.cadence.batch_size)
        numbers = jax.random.randint(key, shape, 0, filled)
        return without_gaps(rows, numbers) if self.spec.gaps else numbers

    def read(self, rows: Transition, drawn: Array) -> Batch:
        return one_step_batch(take(rows, drawn), self.discount)
