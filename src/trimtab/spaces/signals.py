"""Single numbers of the observation or of `info` by name, and the limits that are set on them."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.core.types import Array
from trimtab.spaces.interface import Interface

MOST_NAMED = 10_000


@dataclass(frozen=True)
class Signal:
    name: str
    """The name to show, with any unit."""
    column: int
    """The signal's place in a frame, or among the numbers that are read from `info`."""
    in_info: bool = False
    origin: float = 0.0
    choices: tuple[int, ...] = ()
    """The values that the signal's columns stand for, if it is one-hot."""
    spellings: tuple[str, ...] = ()
    sensor: str = ""
    """The observed number that measures this one of `info`, if any."""

    def offset(self, frames: Array, info: Array) -> Array:
        """Read the signal [...], less its origin, from frames [..., F] or info [..., K]."""
        source = info if self.in_info else frames
        if not self.choices:
            return source[..., self.column]
        return source[..., self.column : self.column + len(self.choices)] @ np.array(self.choices)

    def values(self, frames: np.ndarray, info: np.ndarray) -> np.ndarray:
        return self.offset(frames, info).astype(float) + self.origin


@dataclass(frozen=True)
class Limit:
    signal: Signal
    is_upper: bool
    bound: float

    def excess(self, frames: Array, info: Array) -> Array:
        """Return a number [...] that is above 0 at a breach, and NaN where `info` lacks it."""
        beyond = self.signal.offset(frames, info) - (self.bound - self.signal.origin)
        return beyond if self.is_upper else -beyond


class Signals:
    """Looks names up in the observation, and else takes them for keys of `info`."""

    def __init__(
        self,
        interface: Interface,
        names: Sequence[str],
        info_keys: Sequence[str] = (),
        true_values: Mapping[int, str] | None = None,
        is_in_info: Callable[[str], bool] = lambda key: False,
    ) -> None:
        """Name the numbers. `true_values` maps a noisy one's place to its key in `info`."""
        self._is_in_info = is_in_info
        self.observed = _observed(interface, names)
        self.info_keys = list(info_keys)
        self._true_values = true_values or {}

    def find(self, name: str) -> Signal:
        """Look a name up. An exact one wins, even in `info`: `v` and `V` may be two signals."""
        name = name.strip()
        key, sensor = name.removeprefix("info."), ""
        if (place := self._place(name)) is not None:
            if place not in self._true_values:
                return self.observed[place]
            key, sensor = self._true_values[place], self.observed[place].name
        elif re.match(r"obs(ervation)?\[", name):
            known = ", ".join(signal.name for signal in self.observed[:20])
            raise UsageError(f"The observation has no number {name}, only {known}.")
        if key not in self.info_keys:
            self.info_keys.append(key)
        return Signal(f"info.{key}", self.info_keys.index(key), in_info=True, sensor=sensor)

    def _place(self, name: str) -> int | None:
        """Find an observed number by its full name, or else by ever looser spellings."""
        rules: list[Callable[[Signal], bool]] = [
            lambda signal: name == signal.name,
            lambda signal: name in signal.spellings,
            lambda signal: _plain(name) in map(_plain, signal.spellings),
            lambda signal: (
                _loose(name) in map(_loose, signal.spellings) and not self._is_in_info(name)
            ),
        ]
        for fits in rules:
            places = [n for n, signal in enumerate(self.observed) if fits(signal)]
            if len(places) > 1:
                names = " or ".join(self.observed[n].name for n in places[:20])
                raise UsageError(f"{name} may mean {names}. Write the one that you mean in full.")
            if places:
                return places[0]
        return None

    def limits(self, text: str) -> list[Limit]:
        """Parse the limits in a text such as `x < 3`, `x >= 1` or `1 < x < 3`."""
        parts = re.split(r"([<>])=?", text.replace("≤", "<").replace("≥", ">"))
        found = []
        for left, sign, right in zip(parts[::2], parts[1::2], parts[2::2], strict=False):
            first, second = number_in(left), number_in(right)
            name, bound = (left, second) if first is None else (right, first)
            if bound is None or None not in (first, second) or not name.strip():
                break
            found.append(Limit(self.find(name), (sign == "<") == (first is None), bound))
        if not found or len(found) != len(parts) // 2:
            raise UsageError(f"A limit should read like 'temperature < 333.5', got {text!r}.")
        return found


def number_in(text: object) -> float | None:
    try:
        number = float(str(text).replace("−", "-"))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def without_unit(name: str) -> str:
    return re.sub(r"\s*\([^()]*\)\s*$|\s+\[[^\[\]]*\]\s*$", "", name)


def action_names(interface: Interface, names: Sequence[str]) -> list[str]:
    count = math.prod(interface.bounds.shape)
    _require_count("action_names", names, count)
    return list(names) or [f"action[{index}]" for index in range(count)]


def _observed(interface: Interface, names: Sequence[str]) -> list[Signal]:
    spans = [(f, span) for f, span in interface.spans if not (f.camera or f.mask == "beside")]
    if (count := sum(math.prod(field.shape) for field, _ in spans)) > MOST_NAMED:
        raise UsageError(f"Names, limits and traces are for at most {MOST_NAMED:,} numbers.")
    _require_count("observation_names", names, count)
    signals: list[Signal] = []
    for field, span in spans:
        column, key = span.start, ".".join(map(str, field.path))
        for element, index in enumerate(np.ndindex(field.shape)):
            place = "".join(f"[{n}]" for n in index)
            name = names[len(signals)] if names else field.name + place
            spellings = [name, without_unit(name), field.name + place, (key or "obs") + place]
            spellings += [key] * (math.prod(field.shape) == 1)
            first = field.starts[element] if field.choices else 0
            choices = range(first, first + field.choices[element]) if field.choices else ()
            origin = field.origin[element] if field.origin else 0.0
            signals.append(Signal(name, column, False, origin, tuple(choices), tuple(spellings)))
            column += len(choices) or 1
    return signals


def _require_count(setting: str, names: Sequence[str], count: int) -> None:
    if names and len(names) != count:
        raise UsageError(f"{setting} needs {count} names, got {len(names)}.")
    if len(set(names)) < len(names):
        raise UsageError(f"{setting} has a name twice.")


def _plain(name: str) -> str:
    """Replace spaces in a name by underscores, and drop quotes and spaces at brackets."""
    return re.sub(r"\s+", "_", re.sub(r"\s*([\[(])[\s'\"]*|[\s'\"]*([\])])", r"\1\2", name))


def _loose(name: str) -> str:
    return _plain(name).casefold().replace("_", "")
