"""Parses numbers as people and spreadsheets spell them."""

import re
from collections.abc import Iterable
from typing import Literal

import polars as pl

Decimal = Literal["point", "comma"]

MISSING = ("", "-", "nan", "na", "n/a", "#n/a", "#nv", "null", "none")
_TRUE = ("true", "yes", "on", "wahr", "ja", "vrai", "oui", "verdadero", "vero", "waar")
_FALSE = ("false", "no", "off", "falsch", "nein", "faux", "non", "falso", "onwaar")
FLAGS = dict.fromkeys(_TRUE, 1.0) | dict.fromkeys(_FALSE, 0.0)

_MARKS = {"point": (".", ","), "comma": (",", ".")}
"""For each style, the decimal mark and the thousands separator."""
_GAPS = " \u00a0\u202f\u2009'’"


def _pattern(decimal: str) -> str:
    mark, group = f"[{_MARKS[decimal][0]}]", f"[{_MARKS[decimal][1]}{_GAPS}]"
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{2,3}})*{group}[0-9]{{3}})"
    size = f"(?:{whole}(?:{mark}[0-9]*)?|{mark}[0-9]+)(?:[eE][-+−]?[0-9]+)?"
    return f"^(?:'?[-+−–]?{size}|[(]{size}[)])$"


_PATTERNS = {decimal: _pattern(decimal) for decimal in _MARKS}
_EITHER = re.compile("|".join(_PATTERNS.values()))


def is_number(cell: str) -> bool:
    """Return whether a cell is a number, with either a decimal point or a decimal comma."""
    return bool(_EITHER.match(cell))


def votes(columns: Iterable[pl.Series]) -> tuple[int, int, list[str]]:
    """Count the cells that need a decimal point and a comma, and list a few that fit both."""
    points, commas, doubtful = 0, 0, list[str]()
    for cells in columns:
        cells = cells.filter(cells.str.contains("[.,]"))
        point, comma = (cells.str.contains(pattern) for pattern in _PATTERNS.values())
        points += int((point & ~comma).sum())
        commas += int((comma & ~point).sum())
        doubtful += cells.filter(point & comma).head(1).to_list()
    return points, commas, doubtful


def parsed(cells: pl.Series, decimal: Decimal) -> pl.Series:
    """Parse cells as floats, with null for what is no number. A word such as true gives 1."""
    mark, group = _MARKS[decimal]
    # Try a plain cast first. It reads most cells, ten times as fast as the pattern.
    plain = cells if mark == "." else cells.str.replace_many([".", ","], ["?", "."])
    numbers = plain.cast(pl.Float64, strict=False)
    if not len(places := (numbers.is_null() & (cells != "")).arg_true()):
        return numbers
    rest, cell = cells.gather(places).to_frame("cell"), pl.col("cell")
    spelling = dict.fromkeys(_GAPS + group + ")", "") | dict.fromkeys("−–(", "-") | {mark: "."}
    number = cell.str.replace_many(spelling).cast(pl.Float64, strict=False)
    flag = cell.str.to_lowercase().replace_strict(FLAGS, default=None, return_dtype=pl.Float64)
    either = pl.when(cell.str.contains(_PATTERNS[decimal])).then(number).otherwise(flag)
    return numbers.scatter(places, rest.select(either).to_series())
