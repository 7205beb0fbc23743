"""The names, units and sampling period that a log, a simulator or a policy states."""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from trimtab.core.errors import UsageError
from trimtab.core.stored import from_json
from trimtab.spaces.interface import Interface

TOLERANCE = 0.05
"""The share by which two periods may differ, since a real loop runs a little late."""

_NAME_AND_UNIT = re.compile(r"(.+?)\s*[(\[](?!\d+[)\]])((?:[^()\[\]]|\([^()]*\))*)[)\]]\s*")
_SPELLINGS = {
    r"[\s^*·.()]|deg(rees?)?(?= ?(c|f|k|celsius|fahrenheit)$)|°(?=[cfk])": "",
    "celsius": "c",
    "fahrenheit": "f",
    "kelvin": "k",
    "percent|pct": "%",
    "deg(rees?)?": "°",
    "sec(onds?)?": "s",
    "hr|hours?": "h",
    "μ": "u",
    "met(er|re)s?": "m",
    "radians?": "rad",
    "minutes?": "min",
    "lit(er|re)s?": "l",
    "volts?": "v",
    "amp(ere)?s?": "a",
    "watts?": "w",
    "ohms?": "ω",
}


@dataclass(frozen=True)
class Stated:
    """Names and period, each empty if it was not stated. A name may end with a unit in brackets."""

    observation_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()
    period: float | None = None
    """The seconds from one decision to the next."""

    @classmethod
    def of_env(cls, env: Any, action_repeat: int) -> "Stated":
        metadata, inner = getattr(env, "metadata", None) or {}, getattr(env, "unwrapped", None)
        # Trust `dt` only in Gymnasium's tasks. Elsewhere it may be a solver's step, or in hours.
        homes = "gymnasium.envs.", "gymnasium_robotics."
        is_known = any(kind.__module__.startswith(homes) for kind in type(inner).__mro__)
        step: Any = metadata.get("dt", getattr(inner, "dt", None) if is_known else None)
        try:
            period = float(step) * action_repeat
        except (TypeError, ValueError):
            period = math.nan
        observed, acted = (metadata.get(f"{k}_names", ()) for k in ("observation", "action"))
        known = period if 0 < period < math.inf else None
        return cls(tuple(map(str, observed)), tuple(map(str, acted)), known)

    @classmethod
    def from_about(cls, about: Mapping[str, Any]) -> "Stated":
        """Read the entries that `as_about` wrote into a policy or an archive."""
        try:
            return from_json(cls, {key: about[key] for key in asdict(cls()) if key in about})
        except TypeError as error:
            raise UsageError(f"The stored names or period are damaged: {error}.") from None

    def as_about(self) -> dict[str, Any]:
        stated = {key: value for key, value in asdict(self).items() if value}
        return {k: list(v) if isinstance(v, tuple) else v for k, v in stated.items()}

    def public(self, interface: Interface) -> "Stated":
        """Leave out the names of privileged numbers, which a policy does not take."""
        hidden = sum(math.prod(field.shape) for field in interface.fields if field.privileged)
        return replace(self, observation_names=self.observation_names[hidden:])

    def completed(self, other: "Stated") -> "Stated":
        """Fill in the names, units and period that only `other` states."""
        return Stated(
            _completed(self.observation_names, other.observation_names),
            _completed(self.action_names, other.action_names),
            self.period or other.period,
        )

    def disagreement(self, other: "Stated", mine: str, theirs: str) -> str:
        """Describe the first conflict in the order of names, in units or in period, if any.

        Names that merely differ are paired by position.
        """
        for ours, others, fix in self._differences(other):
            return f"{mine} has {ours}, but {theirs} has {others}. {fix}"
        return ""

    def require_same(self, other: "Stated", mine: str, theirs: str, way_out: str = "") -> None:
        if text := self.disagreement(other, mine, theirs):
            raise UsageError(f"{text} {way_out}".strip())

    def _differences(self, other: "Stated") -> Iterator[tuple[str, str, str]]:
        for kind in "observation", "action":
            ours, theirs = (getattr(side, f"{kind}_names") for side in (self, other))
            # Align the ends, since a policy lacks the privileged numbers, which come first.
            count = min(len(ours), len(theirs))
            ours, theirs = ours[len(ours) - count :], theirs[len(theirs) - count :]
            if _are_reordered(ours, theirs):
                shown = f"the {kind} {', '.join(ours)}"
                yield shown, ", ".join(theirs), "Put them in the same order."
            for first, second in zip(ours, theirs, strict=True):
                if len({_unit_key(first), _unit_key(second)} - {""}) > 1:
                    yield first, second, "Convert one, or spell the units alike."
        if self.period and other.period and not same_period(self.period, other.period):
            periods = f"a sampling period of {self.period:g}", f"{other.period:g}"
            yield *periods, "A policy holds only for the period that it was learned at."


def same_period(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=TOLERANCE)


def name_and_unit(name: str) -> tuple[str, str]:
    """Split `flow (kg/s)` or `flow [kg/s]` into name and unit. The index in `x[0]` is no unit."""
    match = _NAME_AND_UNIT.fullmatch(name)
    return (match[1], match[2].strip()) if match else (name, "")


def _are_reordered(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    exact = [[name_and_unit(name)[0] for name in side] for side in (ours, theirs)]
    loose = [[re.sub(r"[\W_]", "", name.casefold()) for name in side] for side in exact]
    return any(
        not {a for a, b in zip(first, second, strict=True) if a != b}.isdisjoint(second)
        for first, second in (exact, loose)
    )


def _unit_key(name: str) -> str:
    """Return a name's unit in one spelling, so that °C equals degC. Case only tells mW from MW."""
    unit = unicodedata.normalize("NFKC", name_and_unit(name)[1].replace("º", "°"))
    unit = re.sub(r"^M(?=(W|Wh|J|N|V|Pa|Hz|Ω|[Oo]hm)$)", "mega", unit).casefold()
    for pattern, spelling in _SPELLINGS.items():
        unit = re.sub(pattern, spelling, unit)
    return unit


def _completed(ours: tuple[str, ...], theirs: tuple[str, ...]) -> tuple[str, ...]:
    if len(ours) != len(theirs):
        return ours or theirs
    units = (name_and_unit(name)[1] for name in theirs)
    pairs = zip(ours, units, strict=True)
    return tuple(f"{n} ({unit})" if unit and not name_and_unit(n)[1] else n for n, unit in pairs)
