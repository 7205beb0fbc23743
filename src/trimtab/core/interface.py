"""How an environment's observations and actions map to the flat arrays that learners see.

The policy file carries this mapping, so it needs nothing but NumPy.
"""

import math
import reprlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trimtab.core.errors import RunError, UsageError
from trimtab.core.types import Array, clip, namespace


def show(value: Any) -> str:
    """A short account of a value for an error message."""
    if isinstance(value, np.ndarray) and value.size > 1:
        return f"a {value.dtype} array of shape {value.shape}"
    return reprlib.repr(value)


@dataclass(frozen=True)
class Field:
    """One array inside an observation."""

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    choices: tuple[int, ...] = ()
    """For a discrete field, how many values each element can take. They become one-hot."""
    starts: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    @property
    def size(self) -> int:
        return sum(self.choices) or math.prod(self.shape)

    def find(self, observation: Any) -> Any:
        value = observation
        try:
            for key in self.path:
                value = value[key]
        except (LookupError, TypeError):
            raise UsageError(f"{self.name} is missing from {show(observation)}") from None
        return value

    def encode(self, observation: Any, lead: tuple[int, ...], axis: str) -> np.ndarray:
        """A fresh, finite float32 array [*lead, size]. `axis` names the leading one in errors."""
        array = self._as_array(self.find(observation), lead + self.shape).reshape((*lead, -1))
        if self.choices:
            array = self.one_hot(array)
            if array.sum() != len(self.choices) * math.prod(lead):
                allowed = [range(s, s + n) for s, n in zip(self.starts, self.choices, strict=True)]
                raise UsageError(
                    f"{self.name} should be in {', '.join(map(str, allowed))}, "
                    f"got {show(self.find(observation))}"
                )
        array = array.astype(np.float32)
        finite = np.isfinite(array)
        if not finite.all():
            *row, element = np.argwhere(~finite)[0]
            where = f" of {axis} {row[0]}" if row else ""
            raise RunError(f"{self.name}[{element}]{where} is {array[*row, element]}")
        return array

    def one_hot(self, values: Array) -> Array:
        """[..., elements] -> [..., size]"""
        element = np.repeat(np.arange(len(self.choices)), self.choices)
        meaning = [s + np.arange(n) for s, n in zip(self.starts, self.choices, strict=True)]
        return values[..., element] == np.concatenate(meaning)

    def _as_array(self, value: Any, shape: tuple[int, ...]) -> np.ndarray:
        try:
            array = np.asarray(value)
        except (ValueError, TypeError):
            array = np.asarray(None)
        # Axes of length 1 cannot change the meaning; any other difference could be a transpose.
        fits = array.shape == shape or array.squeeze().shape == tuple(n for n in shape if n != 1)
        if array.dtype.kind not in "biuf" or not fits:
            raise UsageError(f"{self.name} should be numbers of shape {shape}, got {show(value)}")
        return array


@dataclass(frozen=True)
class Bounds:
    """The box of allowed actions. `low` and `high` are flat."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: str

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        low, high = np.array(self.low), np.array(self.high)
        return low, high, (high + low) / 2, (high - low) / 2

    def decode(self, unit: Array) -> Array:
        """[..., A] in [-1, 1] units -> [..., *shape] in the environment's units and dtype."""
        xp = namespace(unit)
        low, high, center, radius = self._arrays
        action = xp.minimum(xp.maximum(center + radius * unit, low), high)
        dtype = self.dtype if xp is np else action.dtype  # JAX keeps to 32 bits.
        return action.reshape(unit.shape[:-1] + self.shape).astype(dtype)

    def encode(self, action: np.ndarray) -> np.ndarray:
        """The inverse of `decode`, for flat actions [..., A]."""
        _, _, center, radius = self._arrays
        return clip((action - center) / np.where(radius > 0, radius, 1), 1).astype(np.float32)

    def allows(self, action: np.ndarray) -> np.ndarray:
        """Which numbers of flat actions [..., A] are in bounds, but for a log's rounding."""
        _, _, center, radius = self._arrays
        return abs(action - center) <= 1.001 * radius + 1e-6 * abs(center)


@dataclass(frozen=True)
class Interface:
    """What a policy takes and gives."""

    fields: tuple[Field, ...]
    bounds: Bounds
    stack: int = 1
    action_repeat: int = 1

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Interface":
        """The inverse of `asdict`, after a trip through JSON."""

        def with_tuples(values: dict[str, Any]) -> dict[str, Any]:
            return {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}

        fields = tuple(Field(**with_tuples(field)) for field in stored["fields"])
        bounds = Bounds(**with_tuples(stored["bounds"]))
        return cls(fields, bounds, stored["stack"], stored["action_repeat"])

    @property
    def frame_size(self) -> int:
        return sum(field.size for field in self.fields)

    @property
    def observation_size(self) -> int:
        return self.frame_size * self.stack

    @property
    def action_size(self) -> int:
        return len(self.bounds.low)

    def encode(
        self, observation: Any, lead: tuple[int, ...] = (), axis: str = "environment"
    ) -> np.ndarray:
        """An observation, or a batch with the leading axes `lead`, as frames [*lead, size]."""
        if len(self.fields) == 1:
            return self.fields[0].encode(observation, lead, axis)
        return np.concatenate(
            [field.encode(observation, lead, axis) for field in self.fields], axis=-1
        )

    def first(self, frame: Array) -> Array:
        """The stack [..., D] at an episode's start: its first frame, repeated."""
        return namespace(frame).concatenate([frame] * self.stack, axis=-1)

    def push(self, stacked: Array, frame: Array) -> Array:
        """The stack [..., D] after a new frame, oldest first."""
        if self.stack == 1:
            return frame
        return namespace(frame).concatenate([stacked[..., frame.shape[-1] :], frame], axis=-1)

    def require_same_spaces(self, other: "Interface", mine: str, theirs: str) -> None:
        if self.fields != other.fields:
            raise UsageError(
                f"{mine} takes {self._describe_fields()}, "
                f"but {theirs} has {other._describe_fields()}."
            )
        if self.bounds != other.bounds:
            raise UsageError(
                f"{mine} gives actions in {self.bounds}, but {theirs} has {other.bounds}."
            )

    def _describe_fields(self) -> str:
        return ", ".join(
            f"{f.name} with {f.choices} choices" if f.choices else f"{f.name} of shape {f.shape}"
            for f in self.fields
        )
