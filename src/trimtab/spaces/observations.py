"""One array of an observation, and how it becomes part of a flat frame."""

import math
import numbers
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from trimtab.core.errors import NotFinite, UsageError
from trimtab.core.types import Array, namespace
from trimtab.spaces.camera import Camera

LARGEST = 1e26
"""A placeholder such as 1e300 is cut to this, so that standardizing it cannot overflow."""
ABSENT = ()
"""Stands for an action mask that was not given, as may happen when an episode ends."""


def show(value: Any) -> str:
    """Describe a value briefly, for an error message."""
    if isinstance(value, np.ndarray) and value.size > 1:
        return f"an array of {value.dtype} with shape {value.shape}"
    return reprlib.repr(value)


def figure(value: float, digits: int = 2) -> str:
    """Format a return with that many decimals, unless they would hide its value."""
    is_legible = not value or 10 ** (1 - digits) <= abs(value) < 1e12
    return f"{value:,.{digits}f}" if is_legible else f"{value:.3g}"


def as_numbers(value: Any) -> np.ndarray:
    """Return an array, whose dtype is object only if it holds something other than numbers."""
    array = np.asarray(value)
    if array.dtype == object and all(map(_is_number, array.flat)):
        floats = [np.asarray(each, float).item() for each in array.flat]
        return np.array(floats).reshape(array.shape)
    return array


def _is_number(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Number) or (is_array and value.size == 1)


def flat_mask(mask: Any, lead: tuple[int, ...] = ()) -> Array:
    """Join the parts of an action mask into [*lead, N]. With a `lead`, a list holds rows."""
    if isinstance(mask, Mapping):  # A vector environment adds a key with an underscore for each.
        mask = tuple(mask[key] for key in sorted(mask, key=str) if not str(key).startswith("_"))
    is_nested = isinstance(mask, tuple | list) or getattr(mask, "dtype", None) == np.dtype(object)
    if not is_nested or all(map(np.isscalar, mask)):
        xp = namespace(mask) if hasattr(mask, "__array_namespace__") else np
        return xp.asarray(mask).reshape((*lead, -1))
    if lead and not isinstance(mask, tuple):
        rows = [flat_mask(ABSENT if row is None else row) for row in mask]
        return np.stack([row if row.size else 0 * max(rows, key=len) for row in rows])
    parts = [flat_mask(part, lead) for part in mask if part is not None]  # A Box has None.
    xp = next((namespace(part) for part in parts if type(part) is not np.ndarray), np)
    return xp.concatenate(parts, axis=-1)


@dataclass(frozen=True)
class Field:
    """One array inside an observation."""

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    choices: tuple[int, ...] = ()
    """For a discrete field, how many values each element can take. They become one-hot."""
    starts: tuple[int, ...] = ()
    camera: Camera | None = None
    """For a picture."""
    privileged: bool = False
    """Whether only the critic sees it."""
    constant: int | None = None
    """The value of a field that is not in the observation: an agent's identity."""
    origin: tuple[float, ...] = field(default=(), compare=False)
    """Taken off in float64, where float32 could not hold a number such as 1.7e9 ± 50."""
    mask: Literal["", "inside", "beside"] = ""
    """For an action mask, whether it comes inside the observation or beside it."""

    @property
    def name(self) -> str:
        place = "".join(f"[{key!r}]" for key in self.path)
        return "action_mask" if self.mask == "beside" else f"observation{place}"

    @property
    def form(self) -> str:
        """What the field holds, for messages."""
        if self.mask:
            return f"a 0 or 1 for each of the {self.size} options"
        return f"with {self.choices} choices" if self.choices else f"of shape {self.shape}"

    @property
    def size(self) -> int:
        if self.camera:
            return math.prod(self.camera.output)
        return sum(self.choices) or math.prod(self.shape)

    def is_under(self, key: str) -> bool:
        """Return whether the key, with dots between nested ones, leads to this field."""
        keys = key.split(".")
        return list(map(str, self.path[: len(keys)])) == keys or key in self.path[:1]

    def find(self, observation: Any) -> Any:
        value: Any = observation if self.constant is None else self.constant
        try:
            for key in self.path:
                value = value[key]
        except (LookupError, TypeError):
            if self.mask:
                return ABSENT
            raise UsageError(f"{self.name} is missing from {show(observation)}") from None
        return value

    def encode(self, observation: Any, lead: tuple[int, ...], axis: str) -> np.ndarray:
        """Return a fresh, finite float32 array [*lead, size]. Errors call a row an `axis`."""
        return self.encode_array(self.find(observation), lead, axis)

    def encode_array(self, value: Any, lead: tuple[int, ...], axis: str = "row") -> np.ndarray:
        if self.mask:
            return self._encode_mask(value, lead)
        is_usual = type(value) is np.ndarray and value.shape == self.shape and not lead
        if (
            is_usual
            and value.dtype.kind == "f"
            and not (self.camera or self.choices or self.origin)
        ):
            flat = value.ravel()  # One product shows that most need no closer look.
            is_tame = float(np.vdot(flat, flat)) <= LARGEST
            return flat.astype(np.float32) if is_tame else self._bounded(flat, axis)
        array = self._as_array(value, lead + self.shape)
        if self.camera:
            self._check_levels(array, *self.camera.levels)
            array = self.camera(array.reshape(lead + self.shape))
        array = array.reshape((*lead, -1))
        if self.choices:
            array = self.one_hot(array)
            if array.sum() != len(self.choices) * math.prod(lead):
                ranges = (range(s, s + n) for s, n in zip(self.starts, self.choices, strict=True))
                allowed = ", ".join(map(str, ranges))
                raise UsageError(f"{self.name} should be in {allowed}, got {show(value)}")
        return self._bounded(self.from_origin(array), axis)

    def from_origin(self, values: Array) -> Array:
        """Take the origin off values [..., size] in the user's units."""
        return values - self._origin if self.origin else values

    def raw(self, values: np.ndarray) -> np.ndarray:
        """Invert `from_origin`, in float64."""
        return values.astype(float) + (self._origin if self.origin else 0)

    def decode(self, flat: np.ndarray) -> Any:
        """Invert `encode` for [..., size]. A picture cannot be decoded."""
        shape = flat.shape[:-1] + self.shape
        if not self.choices:
            return (self.raw(flat) if self.origin else flat.copy()).reshape(shape)
        meanings = np.broadcast_to(self.one_hot_plan[1], flat.shape)
        return meanings[flat != 0].reshape(shape)[()]

    def one_hot(self, values: Array) -> Array:
        """[..., elements] -> [..., size]"""
        elements, meanings = self.one_hot_plan
        return values[..., elements] == meanings

    @cached_property
    def one_hot_plan(self) -> tuple[np.ndarray, np.ndarray]:
        """For each column, its element and the value that it stands for."""
        meanings = [s + np.arange(n) for s, n in zip(self.starts, self.choices, strict=True)]
        return np.repeat(np.arange(len(self.choices)), self.choices), np.concatenate(meanings)

    def __str__(self) -> str:
        if self.constant is not None:
            return "the agent's identity"
        if self.camera:
            return f"{self.name} as {self.camera}"
        form = "as an action mask, with " * bool(self.mask) + self.form
        form += " in float64" * bool(self.origin)
        return f"{self.name} {form}" + ", for the critic only" * self.privileged

    def _encode_mask(self, value: Any, lead: tuple[int, ...]) -> np.ndarray:
        """Check and flatten a mask. An absent one allows nothing."""
        try:
            flat = np.asarray(flat_mask(ABSENT if value is None else value, lead))
        except (ValueError, TypeError):
            flat = np.asarray(None)
        if not flat.size:
            return np.zeros((*lead, self.size), np.float32)
        fits = flat.shape == (*lead, self.size) and flat.dtype.kind in "biuf"
        if not fits or np.count_nonzero((flat != 0) & (flat != 1)):
            got = show(flat.tolist() if fits else value)
            raise UsageError(f"{self.name} should have {self.form}, got {got}")
        return flat.astype(np.float32)

    def _bounded(self, array: np.ndarray, axis: str) -> np.ndarray:
        if not float(np.maximum.reduce(np.abs(array), None)) <= LARGEST:
            for *row, element in np.argwhere(~np.isfinite(array)):
                where = f" of {axis} {row[0]}" if row else ""
                raise NotFinite(f"{self.name}[{element}]{where} is {array[*row, element]}")
            array = array.clip(-LARGEST, LARGEST)
        return array.astype(np.float32)

    @cached_property
    def _origin(self) -> np.ndarray:
        return np.array(self.origin, float)

    def _check_levels(self, array: np.ndarray, black: float, white: float) -> None:
        """Refuse a picture in other units, which would silently become a blank."""
        if array.dtype == np.uint8 and (black, white) == (0, 255):
            return
        least, most, slack = array.min(), array.max(), 0.5 * (white - black)
        faint = white >= 255 and 0 < most <= 1 and np.count_nonzero(array % 1)
        if faint or least < black - slack or most > white + slack:
            raise UsageError(
                f"{self.name} should range from {black:g} to {white:g}, got {least:g} to {most:g}"
            )

    def _as_array(self, value: Any, shape: tuple[int, ...]) -> np.ndarray:
        try:
            array = as_numbers(value)
        except (ValueError, TypeError, OverflowError):
            array = np.asarray(None)
        # Axes of length 1 cannot change the meaning; any other difference could be a transpose.
        fits = array.shape == shape or array.squeeze().shape == tuple(n for n in shape if n != 1)
        if array.dtype.kind not in "biuf" or not fits:
            raise UsageError(f"{self.name} should be numbers of shape {shape}, got {show(value)}")
        return array


def nested(parts: dict[tuple[str | int, ...], Any]) -> Any:
    """Nest arrays in dicts and tuples, by their paths."""
    if () in parts:
        return parts[()]
    keys = list(dict.fromkeys(path[0] for path in parts))
    inner = {k: nested({p[1:]: part for p, part in parts.items() if p[0] == k}) for k in keys}
    return tuple(inner.values()) if keys == list(range(len(keys))) else inner
