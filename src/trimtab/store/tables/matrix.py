"""Reads a file with one vector in each row: a table, or `.npy`."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from trimtab.core.errors import UsageError
from trimtab.store.tables import names
from trimtab.store.tables.sheet import Ambiguous, Hints
from trimtab.store.tables.table import Table

MOST_ROWS = 2**24
"""Row indices are stored as float32, which is exact up to this."""
MOST_NUMBERS = 2**28
_ID = r"(.* )?id|(item|product|action|movie)id|index|idx|item|unnamed 0|index level 0"
_MAYBE_ID = r"(.* )?(no|nr|num|number|index)|n|action|row|key|sku|code"
"""A column with such a name is an id only if it counts the rows."""

Reading = tuple[np.ndarray, str]
"""A matrix of finite numbers [N, A], and a sentence on how the file was read."""


def read_matrix(path: Path, hints: Hints) -> tuple[list[Reading], str]:
    """Return each way to read the file, likeliest first, and the doubt if none is likelier."""
    if path.suffix.lower() == ".npy" and path.is_file():
        return [(_checked(path, _from_npy(path)), "")], ""
    try:
        return _from_table(Table(path, hints)), ""
    except Ambiguous as doubt:
        readings = []
        for choice in doubt.choices:
            with suppress(UsageError):
                readings += read_matrix(path, replace(hints, **{doubt.setting: choice}))[0]
        if not readings:
            raise
        return readings, str(doubt)


def _checked(path: Path, matrix: np.ndarray) -> np.ndarray:
    if not matrix.size:
        raise UsageError(f"{path} has no rows of numbers.")
    if len(matrix) > MOST_ROWS or matrix.size > MOST_NUMBERS:
        raise UsageError(
            f"{path} is over the limit of {MOST_ROWS:,} rows or {MOST_NUMBERS:,} numbers."
        )
    for row, column in np.argwhere(~np.isfinite(matrix))[:1]:
        raise UsageError(f"{path}, row {row} (from 0): number {column} is {matrix[row, column]}.")
    return np.array(matrix, float)


def _from_npy(path: Path) -> np.ndarray:
    try:
        array: np.ndarray = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise UsageError(
            f"{path} is no array of numbers with rows of one length ({error})."
        ) from None
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise UsageError(f"{path} should hold rows of numbers, not {array.dtype} {array.shape}.")
    return array.reshape(len(array), math.prod(array.shape[1:]))


def _from_table(table: Table) -> list[Reading]:
    columns = {n: table.numbers(n) for n in range(table.width) if not _is_prose(table, n)}
    for column, numbers in columns.items():
        for row in np.flatnonzero(np.isnan(numbers))[:1]:
            cell = table.cells(column)[int(row)]
            raise table.error(row, f"{table.name(column)} is {cell!r}, not a finite number")
    ids = [n for n, numbers in columns.items() if _is_id(table, n, numbers)] * (len(columns) > 1)
    # Of several id columns, use the last. Those before it are row numbers that pandas wrote.
    order = _by_id(table, columns[ids[-1]]) if ids else np.arange(len(table))

    def reading(kept: list[int]) -> Reading:
        matrix = np.array([columns[column][order] for column in kept]).T
        notes = [*table.form, f"{len(kept)} number(s) a row"]
        notes += ["no header"] * (not table.header)
        if left := [table.name(column) for column in range(table.width) if column not in kept]:
            notes.append(f"{', '.join(left)} left out")
        return _checked(table.path, matrix), f"{table.path.name}: {'; '.join(notes)}."

    kept = [column for column in columns if column not in ids]
    return [reading(kept[1:]), reading(kept)] if _has_index(table, columns) else [reading(kept)]


def _is_prose(table: Table, column: int) -> bool:
    """Return whether a column is names or notes. Cells such as 12 kg or 5% do not count."""
    cells = table.cells(column)
    if cells.dtype != pl.String or not np.isnan(table.numbers_if_any(column)).all():
        return False
    return not cells.str.contains(r"^\W*[0-9][0-9.,\s]*\W*[^0-9]{0,4}$").any()


def _counts_rows(numbers: np.ndarray) -> bool:
    return numbers.min() in (0, 1) and bool((np.diff(np.sort(numbers)) == 1).all())


def _is_id(table: Table, column: int, numbers: np.ndarray) -> bool:
    if not (table.header and len(numbers)):
        return False
    title = names.words(table.header[column])
    if re.fullmatch(_ID, title) or not (title or column):
        return True
    return bool(re.fullmatch(_MAYBE_ID, title)) and _counts_rows(numbers)


def _has_index(table: Table, columns: dict[int, np.ndarray]) -> bool:
    """Return whether a table with no header has 0, 1, 2, … before columns of decimals."""
    if table.header or 0 not in columns or len(columns) < 2 or len(table) < 3:
        return False
    first, *others = (table.cells(column).str.contains("[.,]").any() for column in columns)
    return not first and any(others) and _counts_rows(columns[0]) and min(np.diff(columns[0])) > 0


def _by_id(table: Table, ids: np.ndarray) -> np.ndarray:
    order = ids.argsort()
    for row in np.flatnonzero(np.diff(ids[order]) != 1)[:1]:
        before, after = ids[order[row : row + 2]]
        raise UsageError(
            f"{table.path} should have each id once, in a row, but {after:g} follows {before:g}."
        )
    return order
