"""Actions that are discrete, or a Dict or Tuple of discrete and continuous parts."""

from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate
from operator import getitem
from typing import Any

import numpy as np

from trimtab.core.types import Array, clip, namespace
from trimtab.spaces.actions import Bounds
from trimtab.spaces.groups import Groups
from trimtab.spaces.observations import nested

MOST_OPTIONS = 256
"""The most options of all choices together. An off-policy actor asks its critic about each."""


@dataclass(frozen=True)
class Part:
    """One array of an action. If it is discrete, it takes the whole numbers within its bounds."""

    path: tuple[str | int, ...]
    bounds: Bounds
    is_discrete: bool

    @property
    def name(self) -> str:
        return ".".join(map(str, ("action", *self.path)))


@dataclass(frozen=True)
class Mixed:
    """A flat action [M] has the parts' values in order. A learner's [A] has the C continuous
    numbers in [-1, 1] units, and then the N scores of `groups`."""

    parts: tuple[Part, ...]

    @cached_property
    def box(self) -> Bounds:
        """The bounds of flat actions."""
        low = tuple(end for part in self.parts for end in part.bounds.low)
        high = tuple(end for part in self.parts for end in part.bounds.high)
        return Bounds(low, high, (len(low),), "float64")

    @cached_property
    def is_discrete(self) -> np.ndarray:
        """[M] which values are discrete."""
        return np.concatenate([np.full(part.bounds.size, part.is_discrete) for part in self.parts])

    @cached_property
    def is_rounded(self) -> np.ndarray:
        """[M] which values are from a Box of integers."""
        is_whole = [np.full(part.bounds.size, part.bounds.is_whole) for part in self.parts]
        return np.asarray(np.concatenate(is_whole) & ~self.is_discrete)

    @cached_property
    def groups(self) -> Groups:
        low, high, *_ = self.box.arrays
        return Groups(tuple(int(span) + 1 for span in (high - low)[self.is_discrete]))

    @cached_property
    def numbers(self) -> int:
        """C: how many values are continuous."""
        return int((~self.is_discrete).sum())

    @cached_property
    def order(self) -> np.ndarray:
        """[M] where each value is among the continuous numbers, followed by the picks."""
        return self.is_discrete.argsort(kind="stable").argsort()

    @cached_property
    def scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """[M] an offset and a factor, from a number in [-1, 1] units or a pick to its value."""
        low, _, center, radius = self.box.arrays
        return np.where(self.is_discrete, low, center), np.where(self.is_discrete, 1, radius)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.box.shape

    @property
    def size(self) -> int:
        return self.numbers + self.groups.size

    sent_size = size

    @property
    def spans(self) -> list[tuple[Part, slice]]:
        """Each part, and its place in a flat action."""
        stops = accumulate(part.bounds.size for part in self.parts)
        return [(p, slice(n - p.bounds.size, n)) for p, n in zip(self.parts, stops, strict=True)]

    def matches(self, other: object) -> bool:
        return self == other

    def describe_range(self, index: int) -> str:
        if not (self.is_discrete[index] or self.is_rounded[index]):
            return self.box.describe_range(index)
        return f"a whole number from {self.box.low[index]:.0f} to {self.box.high[index]:.0f}"

    def values(self, sent: Array) -> Array:
        """[..., A] -> flat actions [..., M]"""
        xp, (offset, factor), (low, high, *_) = namespace(sent), self.scaling, self.box.arrays
        both = sent[..., : self.numbers], self.groups.picks(sent[..., self.numbers :])
        values = offset + factor * xp.concatenate(both, axis=-1)[..., self.order]
        if self.is_rounded.any():
            values = xp.where(self.is_rounded, xp.rint(values), values)
        return xp.minimum(xp.maximum(values, low), high)

    def decode(self, sent: Array) -> Any:
        """[..., A] -> actions in the environment's form, whose arrays have those leading axes."""
        values, arrays = self.values(sent), {}
        for part, span in self.spans:
            dtype = part.bounds.dtype
            if namespace(sent) is not np:  # JAX keeps to 32 bits.
                dtype = dtype.replace("64", "32")
            array = values[..., span].reshape(sent.shape[:-1] + part.bounds.shape).astype(dtype)
            arrays[part.path] = array[()] if part.is_discrete else array
        return nested(arrays)

    def as_learned(self, sent: np.ndarray) -> np.ndarray:
        return clip(self.groups.hardened(sent), 1)

    from_learned = decode

    def flat(self, action: Any, lead: tuple[int, ...] = ()) -> np.ndarray:
        """Flatten actions in the environment's form to [*lead, M]."""
        arrays = [part.bounds.flat(reduce(getitem, part.path, action), lead) for part in self.parts]
        return np.concatenate(arrays, -1)

    def encode(self, action: np.ndarray) -> np.ndarray:
        """Flat actions [..., M] -> [..., A]"""
        picks = (action - self.box.arrays[0])[..., self.is_discrete]
        numbers = self.box.encode(action)[..., ~self.is_discrete]
        return np.concatenate([numbers, self.groups.one_hot(picks)], -1)

    def allows(self, action: np.ndarray) -> np.ndarray:
        return self.box.allows(action) & (~self.is_discrete | (action == np.floor(action)))

    def __str__(self) -> str:
        return "; ".join(
            f"{part.name} of shape {part.bounds.shape}, {self.describe_range(span.start)}"
            for part, span in self.spans
        )
