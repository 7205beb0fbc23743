"""Gives the columns of a user's table by name, as numbers or as text."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import SupportsIndex

import numpy as np
import polars as pl

from trimtab.core.errors import UsageError
from trimtab.spaces.stated import name_and_unit
from trimtab.store.tables import names, numerals
from trimtab.store.tables.formats import open_sheet
from trimtab.store.tables.numerals import Decimal
from trimtab.store.tables.sheet import SEPARATORS, Ambiguous, Hints

VOTING_ROWS = 2_000
_UNIT = r"[(\[].+[)\]]|\S*[°%/]\S*|deg ?\w|(?!(?i:low|high|max|zero|span|units?)$)[^\W\d]{1,4}"


class Table:
    def __init__(self, path: Path, hints: Hints) -> None:
        self.path, self._hints = path, hints
        self._sheet = sheet = open_sheet(path, hints)
        self.header = sheet.header
        self.width = sheet.cells.width
        self._numbers: dict[int, np.ndarray] = {}
        self._spellings: dict[Callable[[str], str], dict[str, list[int]]] = {}
        """The columns by their names, in ever looser spellings."""
        for spell in str.strip, names.plain, names.without_unit:
            titles = self._spellings[spell] = {}
            for place, title in enumerate(self.header):
                titles.setdefault(spell(title), []).append(place)

    def __len__(self) -> int:
        return len(self._sheet.cells)

    def find(self, wanted: Sequence[str]) -> int | None:
        """Return the column with the first name that matches. A number is a position from 1."""
        if wanted[0].isdecimal() and not any(map(str.isdecimal, self.header)):
            return int(wanted[0]) - 1 if 0 < int(wanted[0]) <= self.width else None
        for spell, titles in self._spellings.items():
            for name in wanted:
                key = name.strip() if spell is str.strip else names.plain(name)
                if len(found := titles.get(key, [])) > 1:
                    raise UsageError(f"{self.path} has {len(found)} columns that could be {name}.")
                if found:
                    return found[0]
        return None

    def require(self, wanted: Sequence[str], setting: str, other_way: str = "") -> int:
        if (column := self.find(wanted)) is not None:
            return column
        setting = self._hints.group + setting
        if not self.header:
            raise UsageError(
                f"{self.path} has no header, so it has no column {wanted[0]}. Add a line of names, "
                f"or give positions from 1 to {self.width} in {setting}{other_way}."
            )
        raise UsageError(
            f"{self.path} has no column {wanted[0]}, only {names.listed(self.header, 40)}. "
            f"Rename one, or give its name in {setting}{other_way}."
        )

    def matching(self, pattern: str, but: Collection[int] = ()) -> list[int]:
        """Return the columns whose names fit the pattern, as `names.words` spells them."""
        titles = enumerate(map(names.words, self.header))
        return [n for n, title in titles if n not in but and re.fullmatch(pattern, title)]

    def name(self, column: int) -> str:
        return (self.header and self.header[column]) or f"column {column + 1}"

    def name_with_unit(self, column: int) -> str:
        """Return a column's name, with the unit that the header or the line under it gives."""
        name, cell = self.name(column), "".join(self._sheet.under_header[column : column + 1])
        is_unit = re.fullmatch(_UNIT, cell) and cell.casefold() not in numerals.MISSING
        return f"{name} ({cell.strip('()[]')})" if is_unit and not name_and_unit(name)[1] else name

    def readable(self, but: Collection[int] = ()) -> list[int]:
        """Return the columns that hold a number or a text in each row."""
        return [n for n in range(self.width) if n not in but and n not in self._sheet.unread]

    def cells(self, column: int) -> pl.Series:
        """Return a column's cells, which are text unless the file stores their type."""
        if reason := self._sheet.unread.get(column):
            raise UsageError(f"{self.path}: {self.name(column)} cannot be read, as it {reason}.")
        return self._sheet.cells.to_series(column)

    def numbers(self, column: int) -> np.ndarray:
        """Return a column as floats, with NaN for an empty cell. Raise for other non-numbers."""
        if column in self._numbers:
            return self._numbers[column]
        cells, numbers = self.cells(column), self.numbers_if_any(column)
        rows = np.flatnonzero(~(abs(numbers) <= np.finfo(np.float32).max))
        texts = cells.gather(rows).cast(pl.String).fill_null("")
        for place in (~texts.str.to_lowercase().is_in(numerals.MISSING)).arg_true()[:1]:
            problem = f"{self.name(column)} is {texts[place]!r}, not a finite number"
            if numerals.is_number(texts[place]) and np.isnan(numbers[rows[place]]):
                problem += f" with a decimal {self.decimal}, as {self._hints.group}decimal has it"
            raise self.error(rows[place], problem)
        self._numbers[column] = numbers
        return numbers

    def numbers_if_any(self, column: int, rows: np.ndarray | None = None) -> np.ndarray:
        """Return a column as floats, with NaN for any cell that is no number."""
        cells = self.cells(column) if rows is None else self.cells(column).gather(rows)
        if cells.dtype == pl.String:
            cells = numerals.parsed(cells, self.decimal)
        return cells.cast(pl.Float64, strict=False).to_numpy()

    @cached_property
    def decimal(self) -> Decimal:
        """The decimal mark, decided once for the whole file, as 1.250 alone could have either."""
        if self._hints.decimal:
            return self._hints.decimal
        texts = [cells for cells in self._sheet.cells if cells.dtype == pl.String]
        points, commas, doubtful = numerals.votes(cells[:VOTING_ROWS] for cells in texts)
        if points == commas:
            points, commas, doubtful = numerals.votes(texts)
        if points != commas:
            return "point" if points > commas else "comma"
        # A file with points between thousands is separated by tabs or semicolons.
        has_points = self._sheet.separator in (None, ",", " ", "|")
        for cell in (cell for cell in doubtful if "," in cell or not has_points):
            cause = f"In {self.path}, {cell} may have a decimal mark, or one between thousands."
            raise Ambiguous(cause, f"{self._hints.group}decimal", ("point", "comma"))
        return "point"

    @property
    def restarts(self) -> np.ndarray:
        """The rows that come right after a repeat of the header."""
        lines = self._sheet.lines
        rows = np.searchsorted(() if lines is None else lines, self._sheet.restarts)
        return rows[rows < len(self)]

    @property
    def form(self) -> list[str]:
        """Notes for the user on how the file was read."""
        notes = [f"{len(self):,} rows", *self._sheet.notes]
        if self._sheet.separator in SEPARATORS and not any("sheet" in note for note in notes):
            notes.insert(1, f"{SEPARATORS[self._sheet.separator]} between cells")
        return notes + [f"a decimal {self.decimal}"] * bool(self._sheet.separator)

    def error(self, row: SupportsIndex, problem: str) -> UsageError:
        lines = self._sheet.lines
        place = f"row {row} (from 0)" if lines is None else f"line {lines[row]}"
        return UsageError(f"{self.path}, {place}: {problem}.")
