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


def setting(
    default: T,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    adjustable: bool = False,
) -> T:
    """A field that users can set, between inclusive (`least`, `most`) or strict (`above`) bounds.

    An `adjustable` setting may be changed when a run is continued.
    """
    rules = Rules(help, least, above, most, adjustable)
    return field(default_factory=lambda: default, metadata={"rules": rules, "default": default})
