"""Reads one setting's value as its declared type, whether it came from Python, TOML or a flag."""

import math
import numbers
import os
import re
import tomllib
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, Union

import numpy as np
import tomli_w

from trimtab.core.fields import Reference, Rules

MOST_ITEMS = 10_000
MOST_COUNT = 2**31 - 1
"""For a whole number with no limit of its own. Counters on the device have 32 bits."""
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    type(None): "none",
    Reference: "a name",
}


class DecimalComma(ValueError):
    """0,5 may be one number or two."""


def alternatives(kind: Any) -> tuple[Any, ...]:
    """List the members of a union, with None first so that "none" is never read as a name."""
    is_union = typing.get_origin(kind) in (Union, types.UnionType)
    members = typing.get_args(kind) if is_union else [kind]
    return tuple(sorted(members, key=lambda member: member is not type(None)))


def describe(kind: Any) -> str:
    """Say in words which values a type takes."""
    if len(members := alternatives(kind)) > 1:
        return " or ".join(map(describe, reversed(members)))
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return " or ".join(arguments)
    if origin is tuple:
        return f"a list, each item {describe(arguments[0])}"
    return "a table of numbers, text and lists" if origin is dict else _WORDS[kind]


def convert(value: Any, kind: Any, rules: Rules) -> Any:
    """Read a value as `kind`, or raise a ValueError that says what it should have been."""
    for member in alternatives(kind):
        try:
            converted = _as(value, member)
        except DecimalComma:
            raise ValueError("written with a decimal point, or a space between numbers") from None
        except (TypeError, ValueError, OverflowError):
            continue
        if isinstance(converted, tuple) and len(converted) > MOST_ITEMS:
            raise ValueError(f"a list of at most {MOST_ITEMS:,}")
        for item in converted if isinstance(converted, tuple) else [converted]:
            if isinstance(item, int | float):
                _check_range(item, rules)
        return converted
    raise ValueError(describe(kind))


def _as(value: Any, kind: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    word = value.strip().lower() if isinstance(value, str) else None
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple:
        return tuple(_as(item, arguments[0]) for item in _items(value, arguments[0]))
    if origin is dict and isinstance(value, Mapping):
        # Through TOML and back, so that a continued run passes just what the first start did.
        return tomllib.loads(tomli_w.dumps(_plain(value)))
    if origin is Literal and (word or "none" * (value is None)) in arguments:
        return word or "none"
    if kind is type(None) and (value is None or word == "none"):
        return None
    if kind is bool and (isinstance(value, bool) or word in _BOOLEANS):
        return _BOOLEANS[word] if word else value
    if kind in (int, float):
        return _number(value, kind)
    if kind is str:
        return os.fspath(value)
    if kind is Reference and not isinstance(value, numbers.Number | list | dict):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    raise TypeError


def _items(value: Any, kind: Any) -> list[Any]:
    items = list(value) if isinstance(value, list | tuple) else [value]
    if kind not in (int, float):
        return items
    if kind is float and any(re.fullmatch(r"\s*[-+]?\d+,\d+\s*", str(item)) for item in items):
        raise DecimalComma
    split = (re.findall(r"[^\s,\[\]()]+", i) if isinstance(i, str) else [i] for i in items)
    return [part for parts in split for part in parts]


def _number(value: Any, kind: type) -> int | float:
    if isinstance(value, bool) or not math.isfinite(number := float(value)):
        raise ValueError
    if kind is float:
        return number
    if not number.is_integer():
        raise ValueError
    return int(value) if str(value).isdigit() else int(number)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _check_range(number: float, rules: Rules) -> None:
    if rules.least is not None and number < rules.least:
        raise ValueError(f"at least {rules.least}")
    if rules.above is not None and number <= rules.above:
        raise ValueError(f"above {rules.above}")
    most = MOST_COUNT if rules.most is None and isinstance(number, int) else rules.most
    if most is not None and number > most:
        raise ValueError(f"at most {most:,.15g}" if most < 1e15 else f"at most {most:,}")
