"""Replay for on-policy learners: one block, gone through in a few shuffled epochs."""

from dataclasses import dataclass

import numpy as np

from trimtab.core.backend import jax
from trimtab.core.fields import setting
from trimtab.core.protocols import Replay, Scaling, unscaled
from trimtab.core.types import Array, Batch, Clock, ReplayState, Spec
from trimtab.replay.returns import Returns
from trimtab.replay.rows import Store, take, without_gaps


@dataclass(frozen=True)
class Rollout(Replay):
    spec: Spec
    discount: float
    sequence: int = 1
    """About how many steps a sequence in a batch has."""
    block: int = setting(2048, "Steps of each environment in a rollout.", least=2, most=2**20)
    epochs: int = setting(10, "Passes over each rollout.", least=1, most=1_000)
    batch_size: int = setting(
        64, "Rows in each update, at most the rollout's.", least=1, most=2**24, common=True
    )

    @property
    def ticks(self) -> int:
        return self.block

    @property
    def _minibatches(self) -> int:
        return max(self.block * self.spec.envs // self.batch_size, 1)

    @property
    def _length(self) -> int:
        """The length nearest to `sequence` whose sequences fill the rollout."""
        lengths = (n for n in range(1, min(self.block, self.batch_size) + 1) if self.block % n == 0)
        return min(lengths, key=lambda length: abs(np.log(length / self.sequence)))

    def updates_between(self, before: int, after: int) -> int:
        return self.epochs * self._minibatches

    def draw(self, stores: ReplayState, key: Array, clock: Clock) -> Array:
        length, envs = self._length, self.spec.envs
        size = self.block * envs // length
        # Shuffle by sorting row numbers that carry random high bits. On a CPU, this is ten times as
        # fast as `jax.random.permutation`.
        low = np.uint32(2 ** (size - 1).bit_length() - 1)
        random = jax.random.bits(key, (self.epochs, size))
        tickets = random & ~low | np.arange(size, dtype=np.uint32)
        orders = (jax.lax.sort(tickets, is_stable=False) & low).astype(np.int32)
        # Drop the leftover rows, which differ by epoch: a tiny minibatch would give a wild update.
        used = orders[:, : self._minibatches * (self.batch_size // length)]
        numbers = used.reshape(self.epochs * self._minibatches, -1)
        if length > 1:
            ticks = numbers[:, None] // envs * length + np.arange(length)[:, None]
            numbers = (ticks * envs + numbers[:, None] % envs).reshape(len(numbers), -1)
        return without_gaps(stores.rows, numbers) if self.spec.gaps else numbers

    def found_rows(self, stores: ReplayState, drawn: Array) -> Array:
        return take(stores.rows.position, drawn[0, 0]) >= 0

    def read(
        self, stores: ReplayState, drawn: Array, clock: Clock, scaled: Scaling = unscaled
    ) -> tuple[Batch, Array]:
        returns = Returns(self.discount)
        window = returns.window(Store.full(stores.rows), drawn)
        batch, _ = returns.fold(window._replace(rows=scaled(window.rows)))
        if self.sequence > 1:
            links = Store.full(stores.rows).links(drawn.reshape(self._length, -1))
            batch = batch._replace(links=links)
        return batch._replace(pictures=take(stores.rows.pictures, drawn)), drawn
