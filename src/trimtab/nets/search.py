"""Ways to find the k valid actions nearest to a point. All run on NumPy arrays and on JAX's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from trimtab.core.backend import jax
from trimtab.core.errors import RunError, TrimtabError
from trimtab.core.references import blame
from trimtab.core.types import Array, namespace
from trimtab.spaces.actions import Choices
from trimtab.spaces.interface import Interface
from trimtab.spaces.observations import show

MOST_RATED = 2**22
"""The most candidates that the critic may rate in one update."""
MOST_ON_AN_AXIS = 2**22
"""The most grid points on one axis. float32 cannot tell more apart."""
COMPILED_ROWS = 20_000
"""The largest set that exact search keeps inside the compiled program."""
MOST_SORTED = 128
"""Among more values, selecting the smallest is faster than sorting all."""


class Query(NamedTuple):
    point: Array
    """[B, A]"""
    observation: Array
    """[B, D] the flat observation, not normalized."""
    needed: Array
    """[B] false where the answer does not matter."""


class Candidates(NamedTuple):
    units: Array
    """[B, k, A] the actions in [-1, 1] units, which the critic rates."""
    sent: Array
    """[B, k, 1 or A] the actions in the form that the interface decodes for the simulator."""


class Search(Protocol):
    @property
    def k(self) -> int: ...

    def __call__(self, query: Query) -> Candidates: ...


@dataclass(frozen=True)
class GridSearch:
    """Exact search on a regular grid, at a cost that does not depend on the grid's size."""

    counts: tuple[int, ...]
    k: int

    def __call__(self, query: Query) -> Candidates:
        xp = namespace(query.point)
        values, costs = self._along(query.point[:, 0], self.counts[0])
        units = values[..., None]
        for axis, count in list(enumerate(self.counts))[1:]:
            values, own = self._along(query.point[:, axis], count)
            old, new = pairs_of_ranks(costs.shape[1], own.shape[1], self.k)
            sums = costs[:, old] + own[:, new]
            order = smallest(sums, min(self.k, len(old)))
            earlier = taken(units, taken(old[None], order)[..., None])
            latest = taken(values, taken(new[None], order))[..., None]
            units, costs = xp.concatenate([earlier, latest], axis=-1), taken(sums, order)
        return Candidates(units, units)

    def _along(self, point: Array, count: int) -> tuple[Array, Array]:
        """Return one axis's nearest values [B, m], nearest first, and their squared distances."""
        xp, sizes = namespace(point), np.arange(1, min(self.k, count) + 1, dtype=np.float32)
        place = (point[:, None] + 1) * np.float32((count - 1) / 2)
        # The m nearest values form a window, which grows by one to the left or right as m does.
        starts = xp.clip(xp.ceil(place - sizes / 2), 0, count - sizes)
        grew_left = starts < xp.concatenate([starts[:, :1], starts[:, :-1]], axis=1)
        index = xp.where(grew_left, starts, starts + (sizes - 1))
        values = (2 * index - (count - 1)) / max(count - 1, 1)
        return values, (values - point[:, None]) ** 2


@cache
def pairs_of_ranks(first: int, second: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs (i, j) into two sorted lists that can have one of the k smallest sums.

    At least (i + 1)(j + 1) - 1 other pairs have a sum that is no larger.
    """
    lengths = np.minimum(k // np.arange(1, first + 1), second)
    return np.repeat(np.arange(first), lengths), np.concatenate(list(map(np.arange, lengths)))


def grid_counts(actions: int, free: list[bool]) -> tuple[int, ...]:
    """Return the points per axis, as equal as possible with a product of at most `actions`."""
    base = math.floor(actions ** (1 / max(sum(free), 1)) + 1e-9)
    counts = [base if is_free else 1 for is_free in free]
    for axis in np.flatnonzero(free):
        counts[axis] += math.prod(counts) // base * (base + 1) <= actions
    return tuple(counts)


@dataclass(frozen=True)
class ExactSearch:
    choices: Choices
    k: int

    def __call__(self, query: Query) -> Candidates:
        point, units = query.point, self.choices.units
        is_bulky = len(units) * len(point) > 2**24
        if (is_bulky or len(units) > COMPILED_ROWS) and namespace(point) is not np:
            return on_host(self, query, 1)
        if is_bulky:
            parts = [self(query._replace(point=row[None])) for row in point]
            return Candidates(*map(np.concatenate, zip(*parts, strict=True)))
        if units.shape[1] <= 4:  # Neighbors lie too close here for the rounding of the form below.
            distances = sum((point[:, [axis]] - row) ** 2 for axis, row in enumerate(self._columns))
        else:
            distances = self._squares - (2 * point) @ self._columns
        return by_number(self.choices, smallest(distances, self.k))

    @cached_property
    def _columns(self) -> np.ndarray:
        return np.ascontiguousarray(self.choices.units.T)

    @cached_property
    def _squares(self) -> Array:
        return (self.choices.units**2).sum(1)


@dataclass(frozen=True)
class OwnSearch:
    """Search by the user's `candidates(observation, point, k)`, which works in the user's units."""

    function: Callable[[Any, np.ndarray, int], Any]
    interface: Interface
    k: int

    def __call__(self, query: Query) -> Candidates:
        actions = self.interface.bounds
        if namespace(query.point) is not np:
            return on_host(self, query, actions.sent_size)
        units = np.zeros((len(query.point), self.k, actions.size), np.float32)
        sent = np.zeros((*units.shape[:2], actions.sent_size), np.float32)
        points = actions.box.decode(query.point)
        for row in np.flatnonzero(query.needed):
            offered = self._ask(query.observation[row], points[row])
            # Pad to k by repeating the last action, which cannot change the choice.
            filled = offered[np.minimum(np.arange(self.k), len(offered) - 1)]
            units[row] = actions.encode(filled)
            sent[row] = (
                actions.numbers(filled)[:, None] if isinstance(actions, Choices) else units[row]
            )
        return Candidates(units, sent)

    def _ask(self, stacked: np.ndarray, point: np.ndarray) -> np.ndarray:
        """Call the user's function, check its answer, and return it as flat actions [1 to k, M]."""
        actions = self.interface.bounds
        try:
            answer = list(self.function(self.interface.decode(stacked), point, self.k))
            offered = np.array(answer, float).reshape(len(answer), math.prod(actions.shape))
        except TrimtabError:
            raise
        except (Exception, SystemExit) as error:
            raise RunError(f"candidates should list actions, but led to {blame(error)}") from error
        if not 1 <= len(offered) <= self.k:
            raise RunError(f"candidates should give 1 to k = {self.k} actions, got {len(offered)}")
        for row, index in np.argwhere(~actions.allows(offered)):
            wanted = actions.describe_range(index)
            raise RunError(f"candidates gave {show(answer[row])}, which is not {wanted}")
        return offered


def smallest(values: Array, k: int) -> Array:
    """Return the indices [B, k] of each row's smallest values, ascending. Earlier ones win ties."""
    if namespace(values) is not np:
        return jax.lax.top_k(-values, k)[1]
    if values.shape[1] <= MOST_SORTED:
        return values.argsort(stable=True)[:, :k]
    limits = np.partition(values, k - 1, axis=1)[:, k - 1]
    places = [np.flatnonzero(row <= limit) for row, limit in zip(values, limits, strict=True)]
    pairs = zip(values, places, strict=True)
    return np.array([at[row[at].argsort(stable=True)[:k]] for row, at in pairs])


def taken(rows: Array, indices: Array) -> Array:
    """Pick along the second axis. The other axes broadcast."""
    return namespace(indices).take_along_axis(rows, indices, axis=1)


def by_number(choices: Choices, numbers: Array) -> Candidates:
    units = taken(choices.units[None], numbers[..., None])
    return Candidates(units, numbers[..., None].astype(np.float32))


def on_host(search: Search, query: Query, sent_size: int) -> Candidates:
    """Call a search that needs NumPy from inside a compiled program."""
    lead, size = (len(query.point), search.k), query.point.shape[1]
    shapes = Candidates(*(jax.ShapeDtypeStruct((*lead, n), np.float32) for n in (size, sent_size)))

    def call(query: Query) -> Candidates:
        # Replace NaNs in a diverged point. The check of the loss will name the cause.
        point, observation, needed = map(np.asarray, query)
        return search(Query(np.nan_to_num(point), observation, needed))

    return jax.pure_callback(call, shapes, query, vmap_method="sequential")
