"""Declares a dataclass field as a setting. Flags, help and TOML keys all come from these."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, TypeAlias, TypeVar

from trimtab.core.types import Job

T = TypeVar("T")

Reference: TypeAlias = Any
"""Code of the user's: `file.py:name`, `module:name` or, from Python, the object itself."""


class Needs(Flag):
    """What a job must have for a setting to apply."""

    NOTHING = 0
    SIMULATOR = auto()
    ONE_AGENT = auto()
    TEAM = auto()
    PICTURES = auto()
    UNITY = auto()
    CONTINUOUS = auto()


@dataclass(frozen=True)
class Rules:
    """All that is known of a setting, beside its type and default."""

    help: str
    least: float | None = None
    above: float | None = None
    most: float | None = None
    common: bool = False
    """The short help shows it."""
    adjustable: bool = False
    """It may be changed when a run is continued."""
    tunable: bool = False
    """Only `resume` may change it, since it changes what is learned."""
    needs: Needs | None = None
    """What the job must have. If None, the attribute `needs` of the setting's class says."""
    idle_if: Mapping[str, list[Any]] = field(default_factory=dict)
    """Other settings, and those of their values under which this one has no effect."""
    is_switch: bool = False
    """The rest of its group is off until this is set."""
    is_path: bool = False
    is_program: bool = False
    """It is the path of a program that is run."""
    is_bookkeeping: bool = False
    """Runs that differ in it are still the same experiment, so by default it is adjustable."""
    defines_task: bool = False
    """Returns can be compared only where it is the same."""
    shapes_weights: bool = False
    """It decides what a weight means, so `init_from` needs the same."""
    counts_steps: bool = False
    """A policy that n agents share gets n times as much of it."""


def setting(default: T, help: str, **rules: Any) -> T:
    """Declare a field that users can set. `least` and `most` are inclusive, `above` strict."""
    rules.setdefault("adjustable", rules.get("is_bookkeeping", False))
    metadata = {"rules": Rules(help, **rules), "default": default}
    return field(default_factory=lambda: default, metadata=metadata)


@dataclass(eq=False)
class Settings(dict[str, Any]):
    """A run's settings by full name, as hooks see them. One that the algorithm lacks is None.

    Any class that declares settings may have two static hooks, which the resolver calls in the
    order of the schema. `implied(settings)` returns values that beat the preset, but not the
    request. `refusals(settings)` yields a message for each reason why the final values cannot work.
    """

    job: Job
    requested: Mapping[str, Any]
    """The values that come from the user, a stored run or a policy file."""
    typed: set[str]
    """The names of those that come from the user."""
    on_policy: bool
    defaults: int
    """The format whose defaults apply, which is an earlier one for the runs of a stored sweep."""

    def __missing__(self, name: str) -> None:
        return None

    @property
    def is_fast(self) -> bool:
        """Whether this run gathers experience, if only in a model, under the preset `fast`."""
        return self["preset"].lower() == "fast" and (self["model_based"] or not self["offline"])
