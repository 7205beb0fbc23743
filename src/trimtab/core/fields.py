"""Declares a dataclass field as a setting. Flags, help and TOML keys all come from these."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")

Reference: TypeAlias = Any
"""Code of the user's: `file.py:name`, `module:name` or, from Python, the object itself."""


@dataclass(frozen=True)
class Rules:
    help: str
    least: float | None
    above: float | None
    most: float | None
    adjustable: bool
    tunable: bool
    is_program: bool


def setting(
    default: T,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    adjustable: bool = False,
    tunable: bool = False,
    is_program: bool = False,
) -> T:
    """A field that users can set, between inclusive (`least`, `most`) or strict (`above`) bounds.

    An `adjustable` setting may be changed when a run is continued. A `tunable` one changes what
    is learned, so only `resume` may change it. `is_program` marks the path of one that is run.
    """
    rules = Rules(help, least, above, most, adjustable, tunable, is_program)
    return field(default_factory=lambda: default, metadata={"rules": rules, "default": default})
