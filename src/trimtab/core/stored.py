"""Builds a dataclass from a file's JSON, checking types since the file cannot be trusted."""

import dataclasses
import math
import types
import typing
from functools import cache
from typing import Any, Literal, TypeVar

T = TypeVar("T")
_hints: Any = cache(typing.get_type_hints)


def from_json(kind: type[T], values: Any, **others: Any) -> T:
    """Build `kind`, raising TypeError if a value lacks its field's type. `others` go unchecked."""
    if not isinstance(values, dict):
        raise TypeError(f"{kind.__name__} should be a table")
    hints = _hints(kind)
    return kind(**{name: typed(hints[name], value) for name, value in values.items()}, **others)


def typed(kind: Any, value: Any) -> Any:
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        fitting = (each for each in members if type(value) is each)
        return typed(next(fitting, members[0]), value)
    if origin is tuple and isinstance(value, list):
        kinds = members[:1] * len(value) if members[-1] is ... else members
        return tuple(typed(*pair) for pair in zip(kinds, value, strict=True))
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        return from_json(kind, value)
    is_number = kind in (int, float) and type(value) in (int, kind)
    if is_number and (abs(value) < 2**63 if type(value) is int else math.isfinite(value)):
        return kind(value)
    if isinstance(value, str):
        value.encode()  # Refuse a lone surrogate, which JSON can hold but no export can.
    is_plain = kind in (str, bool, type(None)) and type(value) is kind
    if is_plain or (origin is Literal and value in members):
        return value
    wanted = getattr(kind, "__name__", kind)
    raise TypeError(f"a {type(value).__name__} stands where {wanted} belongs")
