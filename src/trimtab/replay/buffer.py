"""Replay for off-policy learners: pick rows, read a window from each, relabel it and fold it.

The stores share one numbering: demonstrations, then elite episodes, then the ring.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from trimtab.core.backend import jax, jnp
from trimtab.core.errors import UsageError
from trimtab.core.fields import setting
from trimtab.core.protocols import Replay, Scaling, unscaled
from trimtab.core.types import Array, Batch, Clock, ReplayState, Spec, Transition, Tree
from trimtab.replay import frames
from trimtab.replay.demonstrations import Demonstrations
from trimtab.replay.elite import Elite
from trimtab.replay.hindsight import CANDIDATES, Hindsight
from trimtab.replay.priorities import Priorities
from trimtab.replay.returns import Returns
from trimtab.replay.rows import Store, below, take, without_gaps
from trimtab.replay.update_schedule import UpdateSchedule

MOST_DRAWS = 2**27
"""The random numbers of a whole block are drawn at once."""


@dataclass(frozen=True)
class Buffer(Replay):
    spec: Spec
    schedule: UpdateSchedule
    returns: Returns
    steps: int | None
    """The most rows that the run can write, beyond which capacity would be wasted."""
    priorities: Priorities | None = None
    hindsight: Hindsight | None = None
    elite: Elite | None = None
    demonstrations: Demonstrations | None = None
    picture_stack: int = 0
    """The frames in a stack of pictures, or 0 if there are none."""
    margin: int = 0
    """The oldest ticks of a full ring, which serve only as the history of later stacks."""
    sequence: int = 1
    """The steps of each sequence in a batch."""
    capacity: int = setting(
        1_000_000, "The most transitions to keep.", least=1, most=5e8, counts_steps=True
    )
    recency: float = setting(
        0.0,
        "Draw a row in proportion to its rank, from the oldest, to this power.",
        least=0,
        most=100,
        idle_if={"priority.kind": ["per", "lap"]},
    )

    def __post_init__(self) -> None:
        if self.counts[0] < 1:
            raise UsageError(
                "elite.share and demonstrations.share leave no row of a batch to replay."
            )
        if self.schedule.most_updates(self.spec.envs) * self.schedule.batch_size > MOST_DRAWS:
            raise UsageError(
                f"A block would draw more than {MOST_DRAWS:,} rows. "
                "Lower block, updates_per_step or batch_size."
            )
        needed = (self.elite.longest + self.block) * self.spec.envs if self.elite else 0
        if self.capacity < needed:
            raise UsageError(
                f"Elite episodes are copied from replay: set replay.capacity to {needed:,} or more."
            )

    @property
    def block(self) -> int:  # type: ignore[override]
        return self.schedule.block

    @property
    def batch_size(self) -> int:  # type: ignore[override]
        return self.schedule.batch_size

    @property
    def ticks(self) -> int:
        return self.ticks_for(min(self.capacity, self.steps or self.capacity))

    @property
    def size(self) -> int:
        return self._ring_start + super().size

    def ticks_for(self, rows: int) -> int:
        blocks = math.ceil(rows / (self.spec.envs * self.block))
        blocks = max(blocks, 2 if self.spec.gaps else 1) + math.ceil(self.margin / self.block)
        return self.block * blocks

    def kept(self, block: Transition) -> Transition:
        return frames.newest(block) if self.picture_stack else block

    @cached_property
    def counts(self) -> tuple[int, int, int]:
        """Split a batch into the rows from replay, from the elite and from demonstrations."""
        shares = [part.share or 0 if part else 0 for part in (self.elite, self.demonstrations)]
        elite, shown = (math.ceil(round(share * self.schedule.batch_size, 6)) for share in shares)
        return self.schedule.batch_size - elite - shown, elite, shown

    def updates_between(self, before: int, after: int) -> int:
        return self.schedule.updates_by(after) - self.schedule.updates_by(before)

    def init(self, block: Transition) -> ReplayState:
        own: dict[str, Tree] = {}
        if self.elite:
            own["elite"] = self.elite.init(jax.eval_shape(self.kept, block))
        if self.priorities:  # At full size, so that the ring can grow when a run is continued.
            rows = self._ring_start + self.ticks_for(self.capacity) * self.spec.envs
            own["priorities"] = self.priorities.init(rows, self._joined)
        shown = self.demonstrations.rows() if self.demonstrations else ()
        return super().init(block)._replace(demonstrations=shown, own=own)

    def record(self, stores: ReplayState, block: Transition, clock: Clock) -> ReplayState:
        stores, own = super().record(stores, block, clock), dict(stores.own)
        numbers = clock.tick % self.ticks * self.spec.envs + np.arange(block.position.size)
        if self.elite:
            own["elite"] = self.elite.admit(own["elite"], self._ring(stores, clock), block, numbers)
        if self.priorities:
            # The rows just ahead are the oldest, and have lost the frames before them.
            real = jnp.pad(block.position.ravel() >= 0, (0, self.margin * self.spec.envs))
            numbers = self._ring_start + (numbers[0] + np.arange(len(real))) % super().size
            own["priorities"] = self.priorities.add(own["priorities"], numbers, real)
        return stores._replace(own=own)

    def draw(self, stores: ReplayState, key: Array, clock: Clock) -> Tree:
        updates, dice = self.schedule.most_updates(self.spec.envs), {}
        if self.priorities or self.hindsight or self.elite or self.demonstrations:
            key, other = jax.random.split(key)
            dice["uniform"] = jax.random.uniform(other, (updates, 3, self.schedule.batch_size))
        if self.is_offline:
            dice["ring"] = jax.random.randint(key, (updates, self.counts[0]), 0, self._elite_start)
        elif not self.priorities:
            shape = updates, self.counts[0]
            if self.hindsight and self.hindsight.moving:
                key, other = jax.random.split(key)
                numbers = self._from_ring(key, (*shape, CANDIDATES), clock)
                numbers = self.hindsight.favoring_moves(self._ring(stores, clock), numbers, other)
            elif self.sequence > 1:
                starts = updates, 1, self.counts[0] // self.sequence
                numbers = self._from_ring(key, starts, clock).reshape(updates, -1)
            else:
                numbers = self._from_ring(key, shape, clock)
            dice["ring"] = without_gaps(stores.rows, numbers) if self.spec.gaps else numbers
        return dice

    def found_rows(self, stores: ReplayState, drawn: Tree) -> Array:
        if self.priorities:
            return stores.own["priorities"].tree[0].sum() > 0
        return take(stores.rows.position, drawn["ring"][0, 0]) >= 0

    def read(
        self, stores: ReplayState, drawn: Tree, clock: Clock, scaled: Scaling = unscaled
    ) -> tuple[Batch, Array]:
        uniform, which_goal, whether = drawn.get("uniform", (None,) * 3)
        numbers, weight = self._pick(stores, drawn.get("ring"), uniform, clock)

        def look_up(store: Store, own: Array) -> Tree:
            goal = self.hindsight.choose(store, own, which_goal) if self.hindsight else ()
            return self.returns.window(store, own), goal

        window, goal = self._from_stores(look_up, stores, numbers, clock)
        if self.hindsight:
            window = self.hindsight.relabel(window, goal, whether)
        batch, last = self.returns.fold(window._replace(rows=scaled(window.rows)))
        if self.sequence > 1:
            links = self._ring(stores, clock).links(numbers.reshape(self.sequence, -1))
            batch = batch._replace(links=links)
        if self.picture_stack:
            read = partial(frames.stacks, last=last, stack=self.picture_stack)
            batch = batch._replace(pictures=self._from_stores(read, stores, numbers, clock))
        return self.priorities.weighted(batch, weight) if self.priorities else batch, numbers

    def update_priorities(self, own: Tree, numbers: Array, errors: Array) -> Tree:
        if not self.priorities:
            return own
        count = self.counts[0]
        numbers, errors = numbers[:count], errors[:count]
        rated = self.priorities.update_priorities(own["priorities"], numbers, errors)
        return own | {"priorities": rated}

    def variants(self, block: Transition) -> list[Transition]:
        # Without these, a goal or a reward that is always the same would be standardized away.
        return [block, *([self.hindsight.as_achieved(block)] if self.hindsight else [])]

    @property
    def given(self) -> list[Transition]:
        return [each for part in (self.demonstrations, self.elite) if part for each in part.loaded]

    @property
    def is_offline(self) -> bool:
        return self.schedule.offline and not self.schedule.model_based

    def _from_ring(self, key: Array, shape: tuple[int, ...], clock: Clock) -> Array:
        filled = self._filled(clock)
        if self.recency:
            ranks = below(jax.random.uniform(key, shape) ** (1 / (1 + self.recency)), filled)
        else:
            ranks = jax.random.randint(key, shape, 0, filled)
        if self.sequence > 1:  # One that reaches the newest row goes on at the oldest.
            ranks = (ranks + self.spec.envs * np.arange(self.sequence)[:, None]) % filled
        elif not (self.margin or self.recency):
            return ranks  # Any order will do.
        newest = (clock.tick + self.block) % self.ticks * self.spec.envs
        return (newest - filled + ranks) % super().size

    def _pick(self, stores: ReplayState, ring: Array, uniform: Array, clock: Clock) -> Tree:
        """Choose row numbers [B], and give their importance weights."""
        ordinary, elite, shown = self.counts
        if self.is_offline:
            return ring, jnp.ones(ordinary)
        if self.priorities:
            state, progress = stores.own["priorities"], clock.progress
            numbers, weight = self.priorities.pick(state, uniform[:ordinary], progress)
        else:
            numbers, weight = self._ring_start + ring, jnp.ones(ordinary)
            if self._joined:
                anywhere = below(uniform[:ordinary], self._joined + self._filled(clock))
                numbers = jnp.where(anywhere < self._joined, anywhere, numbers)
        parts = [(numbers, weight)]
        if self.elite and elite:
            state, own = stores.own["elite"], uniform[ordinary : ordinary + elite]
            best = self._elite_start + self.elite.pick(state, own), jnp.ones(elite)
            stand_ins = below(own, ordinary)  # Until the first episode has ended.
            parts.append(_where(state.lengths.any(), best, (numbers[stand_ins], weight[stand_ins])))
        if shown:
            parts.append((below(uniform[-shown:], self._elite_start), jnp.ones(shown)))
        return tuple(map(jnp.concatenate, zip(*parts, strict=True)))

    def _from_stores(
        self,
        read: Callable[[Store, Array], Tree],
        stores: ReplayState,
        numbers: Array,
        clock: Clock,
    ) -> Tree:
        """Call `read` for each row, on the store that its number belongs to."""

        def within(store: Store, start: int) -> Tree:
            return read(store, jnp.clip(numbers - start, 0, store.rows.position.size - 1))

        if self.is_offline:
            return within(Store.full(stores.demonstrations), 0)
        found = within(self._ring(stores, clock), self._ring_start)
        if self.elite:
            elite = within(Store.full(stores.own["elite"].rows), self._elite_start)
            found = _where(numbers < self._ring_start, elite, found)
        if self.demonstrations:
            shown = within(Store.full(stores.demonstrations), 0)
            found = _where(numbers < self._elite_start, shown, found)
        return found

    def _ring(self, stores: ReplayState, clock: Clock) -> Store:
        return Store(stores.rows, clock.tick + self.block)

    def _filled(self, clock: Clock) -> Array:
        return jnp.minimum(clock.tick + self.block, self.ticks - self.margin) * self.spec.envs

    @cached_property
    def _elite_start(self) -> int:
        episodes = self.demonstrations.loaded if self.demonstrations else ()
        return sum(len(episode.reward) for episode in episodes)

    @property
    def _ring_start(self) -> int:
        return self._elite_start + (self.elite.longest * self.elite.episodes if self.elite else 0)

    @property
    def _joined(self) -> int:
        """The demonstrated rows that are drawn as if they were in the ring."""
        return 0 if self.counts[2] else self._elite_start


def _where(condition: Array, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a.T, b.T).T, chosen, otherwise)
