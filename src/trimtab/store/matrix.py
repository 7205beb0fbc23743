"""A file with one vector in each row: `.npy`, or text as spreadsheets and scripts save it."""

import csv
import math
from pathlib import Path

import numpy as np

from trimtab.core.errors import UsageError
from trimtab.store.table import HEADER_WITHIN, read_lines, read_number

MOST_ROWS = 2**24
"""A row's number travels as a float32."""
MOST_NUMBERS = 2**28
_ID_NAMES = ("", "id", "index", "item", "item id", "item_id", "action id", "action_id")


def read_matrix(path: Path) -> np.ndarray:
    """[N, A] of finite numbers."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    matrix = _from_npy(path) if path.suffix.lower() == ".npy" else _from_text(path)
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


def _from_text(path: Path) -> np.ndarray:
    numbered = enumerate(read_lines(path), 1)
    lines = {n: text.strip("\r\n ") for n, text in numbered if text.strip(',;|" \t\r\n')}
    lines = {n: text for n, text in lines.items() if not text.startswith("#")}
    last = next(reversed(lines.values()), "")
    separator = next((mark for mark in ";\t|," if mark in last), " ")
    reader = csv.reader(lines.values(), delimiter=separator, skipinitialspace=True)
    header: list[str] = []
    rows: list[list[float]] = []
    for line, cells in zip(lines, reader, strict=False):
        while len(cells) > 1 and not cells[-1].strip():
            cells.pop()
        numbers = [read_number(cell.strip(), separator) for cell in cells]
        if not rows and line <= HEADER_WITHIN and _is_heading(cells, numbers):
            header = cells if len(cells) >= len(header) else header
            continue
        place = f"{path}, line {line} (row {len(rows)}, from 0)"
        if rows and len(cells) != len(rows[0]):
            raise UsageError(
                f"{place}: it has {len(cells)} cells, and the first row {len(rows[0])}."
            )
        if not math.isfinite(sum(numbers)):
            cell = next(c for c, n in zip(cells, numbers, strict=True) if not math.isfinite(n))
            raise UsageError(f"{place}: {cell!r} is not a finite number.")
        rows.append(numbers)
    matrix = np.array(rows).reshape(len(rows), len(rows[0]) if rows else 0)
    has_ids = matrix.shape[1] == len(header) > 1 and header[0].strip().casefold() in _ID_NAMES
    return _by_id(path, matrix) if has_ids else matrix


def _is_heading(cells: list[str], numbers: list[float]) -> bool:
    """A title, names or units. pandas names columns 0, 1, … after a blank for its index."""
    if cells == ["", *map(str, range(len(cells) - 1))]:
        return True
    return all(map(math.isnan, numbers)) and "nan" not in map(str.casefold, cells)


def _by_id(path: Path, matrix: np.ndarray) -> np.ndarray:
    ordered: np.ndarray = matrix[matrix[:, 0].argsort()]
    for row in np.flatnonzero(np.diff(ordered[:, 0]) != 1)[:1]:
        before, after = ordered[row : row + 2, 0]
        raise UsageError(f"{path} should have each id once, but after {before:g} comes {after:g}.")
    return ordered[:, 1:]
