"""What an environment accepts as an action."""

import hashlib
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from trimtab.core.types import Array, clip, namespace


def one_of(actions: Any, index: int) -> Any:
    """Return one action of a batch: an array for a Box, and a hashable number for Discrete."""
    if isinstance(actions, np.ndarray):
        return (actions[index, ...] if actions.dtype.kind == "f" else actions[index]).copy()
    if isinstance(actions, dict):
        return {key: one_of(part, index) for key, part in actions.items()}
    return tuple(one_of(part, index) for part in actions)


class _OneArray:
    shape: tuple[int, ...]

    def flat(self, action: Any, lead: tuple[int, ...] = ()) -> np.ndarray:
        """Flatten actions in the environment's form to [*lead, M]."""
        return np.asarray(action, float).reshape(*lead, math.prod(self.shape))


@dataclass(frozen=True)
class Bounds(_OneArray):
    """The box of allowed actions. `low` and `high` are flat.

    A box of integers is learned as a continuous one, and each action is rounded as it is sent.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        """A: the numbers in an action as a learner sees it."""
        return len(self.low)

    sent_size = size
    """The numbers that `decode` takes."""

    @property
    def box(self) -> "Bounds":
        return self

    @cached_property
    def is_whole(self) -> bool:
        return np.dtype(self.dtype).kind in "iu"

    def matches(self, other: object) -> bool:
        """Compare bounds loosely, so that typed ones match an environment's at any precision."""
        if not isinstance(other, Bounds) or self.shape != other.shape:
            return False
        is_close = np.allclose(self.low + self.high, other.low + other.high, 1e-6, 0)
        return is_close and self.is_whole == other.is_whole

    def describe_range(self, index: int) -> str:
        if self.is_whole:
            return f"a whole number from {self.low[index]:.0f} to {self.high[index]:.0f}"
        return f"within [{self.low[index]:g}, {self.high[index]:g}]"

    @cached_property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """Low, high, center and radius."""
        low, high = np.array(self.low), np.array(self.high)
        return low, high, (high + low) / 2, (high - low) / 2

    def decode(self, unit: Array) -> Array:
        """[..., A] in [-1, 1] units -> [..., *shape] in the environment's units and dtype."""
        xp = namespace(unit)
        if self._is_unit:
            action = clip(unit, 1.0)
        else:
            low, high, center, radius = self.arrays
            action = xp.minimum(xp.maximum(center + radius * unit, low), high)
        dtype = self.dtype if xp is np else action.dtype  # JAX keeps to 32 bits.
        if self.is_whole:
            action, dtype = xp.rint(action), dtype if xp is np else self.dtype.replace("64", "32")
        return action.reshape(unit.shape[:-1] + self.shape).astype(dtype)

    @cached_property
    def _is_unit(self) -> bool:
        return set(self.low) == {-1} and set(self.high) == {1}

    def as_learned(self, sent: np.ndarray) -> np.ndarray:
        """Return the action [..., A] that a critic is shown for one that `decode` takes."""
        return clip(sent, 1)

    from_learned = decode
    """Turns actions from replay into the environment's form."""

    def encode(self, action: np.ndarray) -> np.ndarray:
        """Invert `decode`, for flat actions [..., A]."""
        _, _, center, radius = self.arrays
        return clip((action - center) / np.where(radius > 0, radius, 1), 1).astype(np.float32)

    def center(self, kind: str) -> np.ndarray:
        """Return the "middle" action [A], or else the one nearest to 0, in [-1, 1] units."""
        low, high, middle, _ = self.arrays
        return self.encode(middle if kind == "middle" else np.clip(0, low, high))

    def allows(self, action: np.ndarray) -> np.ndarray:
        """Return which numbers of flat actions [..., A] are in bounds, but for rounding."""
        _, _, center, radius = self.arrays
        return abs(action - center) <= 1.001 * radius + 1e-6 * abs(center)


@dataclass(frozen=True)
class Choices(_OneArray):
    """A finite set of actions. One is sent by its number, and learned from by its embedding."""

    count: int
    first: int | None
    """The action of number 0 in a Discrete space. None if the table's rows are the actions."""
    shape: tuple[int, ...]
    dtype: str
    digest: str
    table: np.ndarray = field(compare=False, repr=False)
    """[N, A] the embeddings, in the user's units."""

    sent_size = 1

    @classmethod
    def of(
        cls, table: np.ndarray, first: int | None, shape: tuple[int, ...], dtype: str
    ) -> "Choices":
        table = np.ascontiguousarray(table, float)
        digest = hashlib.sha256(table.data).hexdigest()[:16]
        return cls(len(table), first, shape, dtype, digest, table)

    @cached_property
    def box(self) -> Bounds:
        """The smallest box around the embeddings. Scaling to it makes their units irrelevant."""
        low, high = (tuple(bound.tolist()) for bound in (self.table.min(0), self.table.max(0)))
        return Bounds(low, high, (len(low),), "float64")

    @cached_property
    def units(self) -> np.ndarray:
        """[N, A] the embeddings in [-1, 1] units."""
        return self.box.encode(self.table)

    @property
    def size(self) -> int:
        return self.table.shape[1]

    def matches(self, other: object) -> bool:
        return self == other

    def decode(self, sent: Array) -> Array:
        """Numbers [..., 1] -> actions [..., *shape]"""
        xp, numbers = namespace(sent), sent[..., 0].astype(np.int32)
        action = xp.asarray(self.table)[numbers] if self.first is None else self.first + numbers
        dtype = self.dtype if xp is np else action.dtype
        return action.reshape(numbers.shape + self.shape).astype(dtype)[()]

    def as_learned(self, sent: np.ndarray) -> np.ndarray:
        return self.units[sent[..., 0].astype(int)]

    def from_learned(self, learned: np.ndarray) -> Any:
        return self.decode(self._tree.query(learned)[1][..., None])

    def encode(self, action: np.ndarray) -> np.ndarray:
        """Flat actions [..., M] -> their embeddings [..., A]"""
        return self.units[self.numbers(action)]

    def allows(self, action: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.numbers(action)[..., None] >= 0, action.shape)

    def numbers(self, action: np.ndarray) -> np.ndarray:
        """Return the number of each flat action [..., M], or -1 if it is not near any listed."""
        if self.first is not None:
            number = action[..., 0] - self.first
            valid = (number >= 0) & (number < self.count) & (number == np.floor(number))
            return np.where(valid, number, -1).astype(int)
        inside = self.box.allows(action).all(-1)
        distance, number = self._tree.query(self.box.encode(np.nan_to_num(action)), p=np.inf)
        return np.where(inside & (distance < 1e-3), number, -1)

    def describe_range(self, index: int) -> str:
        return f"one of the {self.count:,} actions"

    @cached_property
    def _tree(self) -> Any:
        from scipy.spatial import KDTree

        return KDTree(self.units)
